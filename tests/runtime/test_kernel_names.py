"""A profile, and the printed configuration, say which kernel is which."""

import pytest
import torch

import ridgeline
from tests.common import GPUS
from tests.ops.test_cross_compile import kernels


def test_a_name_belongs_to_one_source():
    sources = {}
    for kernel in kernels(GPUS[2]):
        assert kernel.variant.name.startswith("ridgeline_") and kernel.variant.name.isidentifier()
        assert sources.setdefault(kernel.variant.name, kernel.variant.source) == kernel.variant.source


@pytest.mark.parametrize("switch", ["1", "0"])
def test_the_configuration_is_printed_once_for_each_plan(kernel_device, monkeypatch, capsys, switch):
    monkeypatch.setenv("RIDGELINE_PRINT_CONFIG", switch)
    for _ in range(3):
        ridgeline.causal_conv1d(torch.ones(1, 2, 9, device=kernel_device), torch.ones(2, 4, device=kernel_device))
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == int(switch)
    for line in lines:
        assert line.startswith("ridgeline_causal_conv1d_forward_time_contiguous_f32: grid=1 block=128 conv.cu ")
        assert " TAPS=4 " in line


@pytest.mark.gpu
def test_a_profile_of_an_accelerated_model():
    from tests.integrations.test_transformers import accelerated, build

    model, tokens = accelerated(build("Jamba"), "cuda").bfloat16(), torch.randint(1, 256, (2, 300), device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model(tokens, labels=tokens).loss.backward()
        torch.cuda.synchronize()
    names = " ".join(event.key for event in profile.key_averages())
    for name in ("causal_conv1d_forward", "selective_scan_forward", "selective_scan_backward", "mlp_gate_up"):
        assert f"ridgeline_{name}_" in names
