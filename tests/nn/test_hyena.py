"""The fused block, through nn.HyenaMixer."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline.nn import HyenaMixer
from ridgeline.runtime.launch import Kernel
from tests.common import DTYPES, assert_accurate
from tests.ops.hyena.common import make_mixer, mixer_reference

kinds = pytest.mark.parametrize("kind", ["fir7", "fir128", "modal16"])


def projection(batch, length, channels, device, dtype=torch.float32):
    return torch.randn(batch, length, 3 * channels).to(device, dtype)


@kinds
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("channels", "groups"), [(64, 4), (120, 8), (15, 1)])
def test_accuracy(device, kind, dtype, channels, groups):
    mixer, z = make_mixer(kind, channels, device, dtype, groups=groups), projection(1, 777, channels, device, dtype)
    y = mixer(z)
    assert y.is_contiguous()
    assert y.dtype == dtype
    assert_accurate(y, mixer_reference(mixer, z), mixer_reference(mixer, z, dtype))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("fir7", {"short_bias": True, "skip": False}),
        ("modal16", {"short_bias": True, "interleaved": False}),
        ("fir7", {"short_taps": 1}),
        ("fir7", {"short_taps": 4, "interleaved": False}),
        ("fir7", {"short_taps": 5, "short_bias": True}),
        ("fir400", {}),
        ("modal40", {}),
        ("modal64", {"short_bias": True}),
    ],
    ids=str,
)
def test_options_in_chunks_and_steps(device, kind, options):
    mixer, z = make_mixer(kind, 24, device, **options), projection(2, 600, 24, device)
    first, state = mixer(z[:, :300], return_final_state=True)
    steps = [mixer.step(z[:, t], state)[:, None] for t in range(300, 306)]
    y = torch.cat([first, *steps, mixer(z[:, 306:], initial_state=state)], 1)
    assert_accurate(y, mixer_reference(mixer, z))


@kinds
@given(channels=st.integers(1, 20), lengths=st.lists(st.sampled_from([0, 1, 2, 5, 127, 300]), min_size=1, max_size=4))
def test_any_split_equals_one_pass(device, kind, channels, lengths):
    torch.manual_seed(0)
    mixer, z = make_mixer(kind, channels, device), projection(2, sum(lengths) + 8, channels, device)
    state, parts = mixer.zero_state(2), []
    for part in z.split([*lengths, 8], 1):
        y, state = mixer(part, initial_state=state, return_final_state=True)
        parts.append(y)
    assert_accurate(torch.cat(parts, 1), mixer_reference(mixer, z))
    assert torch.equal(state.short, z[:, -2:].transpose(1, 2))
    assert_accurate(state.inner, mixer(z, return_final_state=True)[1].inner.double())


@kinds
def test_packing(device, kind):
    bounds = [0, 300, 300, 301, 900]
    mixer, z = make_mixer(kind, 8, device), projection(1, 900, 8, device)
    y, state = mixer(z, cu_seqlens=torch.tensor(bounds, device=device), return_final_state=True)
    assert_accurate(y, torch.cat([mixer_reference(mixer, z[:, a:b]) for a, b in pairwise(bounds)], 1))
    alone = [mixer(z[:, a:b], return_final_state=True)[1] for a, b in pairwise(bounds)]
    for packed, parts in zip(state, zip(*alone, strict=True), strict=True):
        assert_accurate(packed, torch.cat(parts).double())


@kinds
def test_left_padding_changes_nothing(device, kind):
    mixer, z = make_mixer(kind, 8, device, short_bias=True), projection(2, 400, 8, device)
    mask = torch.ones(2, 400, dtype=torch.bool, device=device)
    mask[0, :399], mask[1, :130] = False, False
    y, state = mixer(z.masked_fill(~mask[..., None], math.nan), padding_mask=mask, return_final_state=True)
    assert not y[~mask].any()
    assert_accurate(y[1:, 130:], mixer_reference(mixer, z[1:, 130:]))
    assert torch.equal(state.short, (z * mask[..., None])[:, -2:].transpose(1, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strided_projections_equal_contiguous_ones(device, dtype):
    mixer, wide = make_mixer("fir7", 16, device, dtype), projection(2, 300, 40, device, dtype)
    for z in (wide[..., 1:49], wide[..., 8:56], wide[:, ::2, :96:2], wide[..., :48].mT.contiguous().mT):
        assert torch.equal(mixer(z), mixer(z.contiguous()))


@kinds
def test_a_step_is_one_launch(kernel_device, kind, monkeypatch):
    mixer = make_mixer(kind, 8, kernel_device)
    z, state = projection(2, 1, 8, kernel_device), mixer.zero_state(2)
    launches, on = [], Kernel.on
    monkeypatch.setattr(Kernel, "on", lambda *place: lambda *arguments: launches.append(on(*place)(*arguments)))
    y = mixer.step(z[:, 0], state)
    assert len(launches) == 1
    assert_accurate(y, mixer_reference(mixer, z)[:, 0])


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("fir7", torch.bfloat16, {"skip": False, "groups": 8}),
        ("fir128", torch.bfloat16, {"groups": 4}),
        ("fir2", torch.float32, {}),
        ("modal16", torch.bfloat16, {}),
        ("modal4", torch.float16, {"groups": 2}),
    ],
)
@pytest.mark.parametrize("offset", [0, 1])
def test_steps_of_a_batch(kernel_device, monkeypatch, kind, dtype, options, offset):
    """A state that is not aligned takes the general kernel."""
    mixer, z = make_mixer(kind, 128, kernel_device, dtype, **options), projection(9, 140, 128, kernel_device, dtype)
    state, names, on = mixer.zero_state(9), set(), Kernel.on
    inner = state.inner.new_zeros(state.inner.numel() + offset)[offset:].view_as(state.inner)
    for own, found in zip(state := (state.short, inner), mixer(z[:, :130], return_final_state=True)[1], strict=True):
        own.copy_(found)
    monkeypatch.setattr(Kernel, "on", lambda kernel, place: names.add(kernel.variant.source.stem) or on(kernel, place))
    steps = [mixer.step(z[:, t], state)[:, None] for t in range(130, 134)]
    assert names == {"step" if offset else "batched_step"}
    y = torch.cat([*steps, mixer(z[:, 134:], initial_state=state)], 1)
    assert_accurate(y, mixer_reference(mixer, z)[:, 130:], mixer_reference(mixer, z, dtype)[:, 130:])


def test_state_dict_keys_and_shapes():
    def shapes(module):
        return {key: tuple(value.shape) for key, value in module.state_dict().items()}

    common = {"short_weight": (24, 3), "skip": (8,)}
    assert shapes(HyenaMixer(8, taps=7, groups=2, short_bias=True)) == {**common, "short_bias": (24,), "taps": (2, 7)}
    assert shapes(HyenaMixer(8, modes=4)) == {**common, "residues": (8, 4), "log_poles": (8, 4)}


def test_fresh_poles_are_stable_and_fp32():
    mixer = HyenaMixer(8, modes=16, dtype=torch.bfloat16)
    assert mixer.log_poles.dtype == torch.float32
    assert (mixer.log_poles < 0).all()
    assert repr(mixer) == "HyenaMixer(8, modes=16, groups=8, short_taps=3)"
