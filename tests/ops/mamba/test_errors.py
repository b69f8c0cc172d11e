"""Bad input is named before any launch, and fallbacks are visible."""

import pytest
import torch

import ridgeline
from ridgeline.nn import MambaMixer
from tests.ops.mamba.common import check, conv_inputs, scan_inputs, without

SCAN, CONV = scan_inputs((2, 6, 5), "cpu", states=3), conv_inputs((2, 6, 5), "cpu")
SCAN_TOKEN = {
    name: x[..., 0] if name in ("u", "delta", "z", "B", "C") else x
    for name, x in without(SCAN, "initial_state").items()
}
CONV_TOKEN = without(CONV, "initial_state") | {"x": CONV["x"][..., 0]}
ones = torch.ones


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"A": ones(6, 3, dtype=torch.complex64)}, TypeError, "A has dtype torch.complex64.*complex state spaces"),
        ({"A": ones(5, 3)}, ValueError, r"A has shape \(5, 3\), expected \(channels, N\) = \(6, N\)"),
        ({"A": ones(6, 0)}, ValueError, "N at least 1"),
        ({"A": None}, TypeError, "A must be a tensor"),
        ({"u": ones(2, 6)}, ValueError, r"u has shape \(2, 6\), expected \(batch, channels, length\)"),
        ({"u": ones(2, 6, 5).long()}, TypeError, "u has dtype torch.int64"),
        ({"delta": ones(2, 6, 5).half()}, TypeError, "delta has dtype torch.float16, expected torch.float32"),
        ({"z": ones(2, 6, 4)}, ValueError, "z has shape"),
        ({"B": ones(2, 5, 3)}, ValueError, r"B has shape \(2, 5, 3\), expected \(batch, N, length\) = \(2, 3, 5\)"),
        ({"B": ones(2, 4, 3, 5)}, ValueError, "B has 4 groups, expected a divisor of the 6 channels"),
        ({"C": ones(3, 6)}, ValueError, r"C has shape \(3, 6\), expected \(channels, N\)"),
        ({"C": ones(2, 3, 5, device="meta")}, ValueError, "C is on meta"),
        ({"D": ones(6).double()}, TypeError, "D has dtype torch.float64"),
        ({"delta_bias": ones(5)}, ValueError, "delta_bias has shape"),
        ({"initial_state": ones(2, 3, 6)}, ValueError, r"initial_state has shape.*\(sequences, channels, N\)"),
        ({"cu_seqlens": torch.tensor([0, 5])}, ValueError, "the batch must be 1"),
    ],
)
def test_bad_scan_arguments(changes, kind, message):
    with pytest.raises(kind, match=message):
        ridgeline.selective_scan(**SCAN | changes)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: ridgeline.causal_conv1d(**CONV | {"activation": "relu"}), ValueError, "activation is 'relu'"),
        (lambda: ridgeline.causal_conv1d(**CONV | {"weight": ones(6, 1, 4)}), ValueError, r"\(channels, K\)"),
        (lambda: ridgeline.causal_conv1d(**CONV | {"bias": ones(1)}), ValueError, "bias has shape"),
        (lambda: ridgeline.causal_conv1d(**CONV | {"initial_state": ones(2, 6, 4)}), ValueError, "K - 1"),
        (lambda: ridgeline.causal_conv1d_step(**CONV_TOKEN, state=ones(2, 6, 2)), ValueError, "K - 1 or more"),
        (lambda: ridgeline.causal_conv1d_step(**CONV_TOKEN, state=ones(3).expand(2, 6, 3)), ValueError, "overlap"),
        (lambda: ridgeline.selective_scan_step(**SCAN_TOKEN, state=None), TypeError, "state must be a tensor"),
        (lambda: ridgeline.selective_scan_step(**SCAN_TOKEN, state=ones(2, 6, 3).half()), TypeError, "state has dtype"),
        (lambda: MambaMixer(8, d_state=0), ValueError, "d_state is 0"),
        (lambda: MambaMixer(8, dt_rank="full"), TypeError, "dt_rank must be an integer"),
        (lambda: MambaMixer(8, dt_min=1.0), ValueError, "dt_min is 1.0"),
        (lambda: MambaMixer(8)(ones(2, 5, 7)), ValueError, "7 columns, expected d_model = 8"),
        (lambda: MambaMixer(8)(ones(2, 5, 8), initial_state=ones(2)), TypeError, "must be a MambaState"),
        (lambda: MambaMixer(8)(ones(2, 5, 8), padding_mask=ones(2, 4)), ValueError, "padding_mask has shape"),
    ],
)
def test_other_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_more_than_256_states_fall_back(kernel_device, monkeypatch):
    inputs = scan_inputs((1, 2, 70), kernel_device, states=257)
    with pytest.raises(ridgeline.FallbackError, match="up to 256 states, got 257"):
        ridgeline.selective_scan(**inputs)
    monkeypatch.delenv("RIDGELINE_STRICT")
    monkeypatch.setattr("ridgeline.runtime.dispatch._warned", set())
    with pytest.warns(ridgeline.FallbackWarning):
        check(inputs)
