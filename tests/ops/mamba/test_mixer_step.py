"""The two launches that a decoding step takes between a mixer's large projections."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline.bench.untimed import mamba_step_call
from ridgeline.ops.mamba import reference
from ridgeline.ops.mamba.mixer_step import MIXER_STEP, has_kernels, mixer_step
from ridgeline.runtime.dispatch import unchecked
from tests.common import assert_accurate, is_emulated, skip_if_emulated


def check(call):
    exact, plain = reference.mixer_step(*call), reference.mixer_step(*call, call.x.dtype)
    expected = [each.clone() for each in (*exact, *plain)]
    found = mixer_step(call), call.conv_state, call.state
    for i, result in enumerate(found):
        assert_accurate(result, expected[i], expected[3 + i], f"result {i}")
    assert torch.equal(call.conv_state, expected[4])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(512, 16), (1536, 48), (2048, 64), (3072, 96), (4096, 128), (5120, 160)], ids=str)
def test_every_released_size_over_several_tokens(device, dtype, sizes):
    if (sizes[0], dtype) not in ((512, torch.bfloat16), (5120, torch.float16)):
        skip_if_emulated(device)
    call = mamba_step_call(device, 1 if is_emulated(device) else 3, *sizes, dtype)
    for _ in range(2):
        check(call._replace(x=torch.randn_like(call.x)))


@given(
    rows=st.integers(1, 4), varied=st.sampled_from(range(11)), scale=st.sampled_from([0, 0.01, 4]), biased=st.booleans()
)
def test_each_operand_on_its_own(device, rows, varied, scale, biased):
    torch.manual_seed(0)
    call = mamba_step_call(device, rows, 512, 16)
    call[varied].mul_(scale)
    check(call if biased else call._replace(conv_bias=None))


def test_new_states_leave_the_old_ones_alone(device):
    call = mamba_step_call(device, 2, 512, 16)
    before = [each.clone() for each in call]
    found = MIXER_STEP(call, unchecked)
    assert all(map(torch.equal, call, before))
    assert all(map(torch.equal, found, (mixer_step(call), call.conv_state, call.state)))


def test_an_infinite_rate_forgets_the_state(device):
    call = mamba_step_call(device, 1, 512, 16)
    call.A.fill_(-math.inf)
    empty = call._replace(conv_state=call.conv_state.clone(), state=torch.zeros_like(call.state))
    assert torch.equal(mixer_step(call), mixer_step(empty))


@pytest.mark.parametrize(
    "change",
    [
        lambda call: {"x_weight": call.x_weight.mT.contiguous().mT},
        lambda call: {"dt_weight": call.dt_weight.new_empty(512 * 16 + 1)[1:].view(512, 16)},
        lambda call: {"dt_weight": call.dt_weight.half()},
        lambda call: {"state": call.state.bfloat16()},
        lambda call: {"conv_state": call.conv_state[..., 1:]},
        lambda call: {"conv_weight": call.conv_weight[:, 1:]},
        lambda call: mamba_step_call(call.x.device, 5, 512, 16)._asdict(),
        lambda call: mamba_step_call(call.x.device, 1, 640, 16)._asdict(),
        lambda call: mamba_step_call(call.x.device, 1, 512, 24)._asdict(),
        lambda call: mamba_step_call(call.x.device, 1, 512, 16, torch.float32)._asdict(),
    ],
)
def test_what_the_kernels_do_not_take(kernel_device, change):
    call = mamba_step_call(kernel_device, 1, 512, 16)
    assert has_kernels(call)
    assert not has_kernels(call._replace(**change(call)))
