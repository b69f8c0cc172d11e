"""Bad input is refused by name, and fallbacks are visible."""

import warnings

import pytest
import torch

import ridgeline
from ridgeline.nn import HyenaMixer
from ridgeline.runtime import dispatch
from tests.common import assert_accurate
from tests.ops.hyena.common import Filter, streams

X, TAPS = torch.ones(1, 4, 5), torch.ones(2, 3)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"x1": [1.0]}, TypeError, "x1 must be a tensor, got list"),
        ({"x1": X[0]}, ValueError, r"x1 has shape \(4, 5\), expected \(batch, channels, length\)"),
        ({"x1": X.long()}, TypeError, "x1 has dtype torch.int64"),
        ({"x1": X.to_sparse()}, TypeError, "x1 has layout"),
        ({"x2": None}, TypeError, "x2 must be a tensor, got NoneType"),
        ({"x2": X.half()}, TypeError, "x2 has dtype torch.float16, expected torch.float32"),
        ({"v": X[..., :4]}, ValueError, r"v has shape \(1, 4, 4\), expected .* \(1, 4, 5\)"),
        ({"v": X.to("meta")}, ValueError, "v is on meta, expected cpu"),
        ({"taps": torch.ones(3, 3)}, ValueError, "taps has 3 groups, expected a divisor of the 4 channels"),
        ({"taps": torch.ones(0, 3)}, ValueError, "taps has 0 groups"),
        ({"taps": torch.ones(2, 0)}, ValueError, "K at least 1"),
        ({"taps": TAPS[:, None]}, ValueError, r"taps has shape \(2, 1, 3\)"),
        ({"taps": TAPS.double()}, TypeError, "taps has dtype torch.float64"),
        ({"skip": torch.ones(2)}, ValueError, r"skip has shape \(2,\), expected \(channels,\) = \(4,\)"),
        ({"initial_state": torch.ones(1, 4, 3)}, ValueError, r"initial_state .* K - 1\) = \(1, 4, 2\)"),
        ({"padding_mask": torch.ones(5)}, ValueError, r"padding_mask has shape \(5,\)"),
        ({"cu_seqlens": [0, 5]}, TypeError, "cu_seqlens must be a tensor"),
        ({"cu_seqlens": torch.tensor([0.0, 5])}, TypeError, "cu_seqlens has dtype torch.float32"),
        ({"cu_seqlens": torch.tensor([5])}, ValueError, r"cu_seqlens has shape \(1,\)"),
        ({"cu_seqlens": torch.tensor([0, 4])}, ValueError, "cu_seqlens runs from 0 to 4"),
        ({"cu_seqlens": torch.tensor([0, 3, 2, 5])}, ValueError, "cu_seqlens falls from 3 to 2"),
    ],
)
@pytest.mark.parametrize("device", ["portable", "emulated"], indirect=True)
def test_bad_filter_arguments(device, changes, kind, message):
    arguments = {"x1": X, "x2": X, "v": X, "taps": TAPS}
    ridgeline.hyena_fir(**arguments)  # its plan must not serve the bad call
    with pytest.raises(kind, match=message):
        ridgeline.hyena_fir(**arguments | changes)


TOKEN, TWO = X[..., 0], X.expand(2, -1, -1)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ridgeline.hyena_fir(TWO, TWO, TWO, TAPS, cu_seqlens=torch.tensor([0, 5])), ValueError, "batch must"),
        (lambda: ridgeline.hyena_modal(X, X, X, TAPS, None), TypeError, "log_poles must be a tensor"),
        (lambda: ridgeline.hyena_modal(X, X, X, TAPS, TAPS[..., None]), ValueError, "log_poles has shape"),
        (lambda: ridgeline.hyena_modal(X, X, X, TAPS, TAPS.cfloat()), TypeError, "log_poles has dtype torch.complex"),
        (lambda: ridgeline.hyena_fir_step(X, X, X, TAPS, state=X), ValueError, r"expected \(batch, channels\)"),
        (lambda: ridgeline.hyena_fir_step(*[TOKEN] * 3, TAPS, state=None), TypeError, "state must be a tensor"),
        (lambda: ridgeline.hyena_fir_step(*[TOKEN] * 3, TAPS, state=X[..., :1].expand(1, 4, 2)), ValueError, "overlap"),
        (lambda: ridgeline.hyena_modal_step(*[TOKEN] * 3, TAPS, TAPS, state=X[..., :3].half()), TypeError, "state has"),
        (lambda: ridgeline.modal_filter(TAPS, TAPS, -1), ValueError, "length is -1"),
        (lambda: ridgeline.modal_filter(TAPS, TAPS, 2.0), TypeError, "length must be an integer"),
        (lambda: ridgeline.modal_filter(TAPS, TAPS[:1], 2), ValueError, "log_poles has shape"),
        (lambda: ridgeline.fft_conv(X, torch.ones(3, 2)), ValueError, "h has 3 groups"),
        (lambda: ridgeline.fft_conv(X, TAPS, gate=TWO), ValueError, "gate has shape"),
        (lambda: HyenaMixer(4), ValueError, "either taps or modes"),
        (lambda: HyenaMixer(4, taps=0), ValueError, "taps is 0"),
        (lambda: HyenaMixer(4, taps=3, groups=3), ValueError, "groups is 3"),
        (lambda: HyenaMixer(4, taps=3)(X), ValueError, r"z has 5 columns, expected 3 \* channels = 12"),
        (lambda: HyenaMixer(4, taps=3)(X, initial_state=X), TypeError, "initial_state must be a HyenaState"),
    ],
)
def test_other_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("fir7", torch.Tensor.double, "no float64 kernel"),
        ("modal65", torch.Tensor.requires_grad_, "up to 64 modes, got 65"),
        ("modal65", torch.Tensor.clone, "up to 64 modes, got 65"),
    ],
)
def test_a_fallback_warns_once_or_raises(kernel_device, monkeypatch, kind, change, reason):
    inner, inputs = Filter.make(kind, 4, 2, kernel_device), list(map(change, streams((1, 4, 50), kernel_device)))
    with pytest.raises(ridgeline.FallbackError, match=reason):
        inner(*inputs)
    monkeypatch.setenv("RIDGELINE_STRICT", "0")
    monkeypatch.setattr(dispatch, "_warned", set())
    with pytest.warns(ridgeline.FallbackWarning, match=reason):
        y = inner(*inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ridgeline.FallbackWarning)
        inner(*inputs)
    assert_accurate(y, inner.reference(*inputs)[0])
