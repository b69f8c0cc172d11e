"""transformers' RMSNorms after `accelerate`."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import ridgeline
from ridgeline.integrations import norms
from ridgeline.ops.norm import reference
from tests.common import assert_gradients
from tests.integrations.architectures import build

LlamaRMSNorm = pytest.importorskip("transformers.models.llama.modeling_llama").LlamaRMSNorm


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(norms, "rms_norm", spy := mock.Mock(wraps=norms.rms_norm))
    return spy


def pair(device, dtype):
    stock = LlamaRMSNorm(64, eps=0.3).to(device, dtype)
    stock.weight.data.normal_()
    norm = copy.deepcopy(stock)
    assert ridgeline.accelerate(norm).norms == ("",)
    return norm, stock


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_results_and_gradients(kernel_device, kernel, dtype):
    norm, _ = pair(kernel_device, dtype)
    x = torch.randn(2, 3, 37, 64).to(kernel_device, dtype).transpose(1, 2)

    def exact(dtype):
        return reference.rms_norm(x, norm.weight, 0.3, dtype=dtype)

    run = torch.autocast(kernel_device.type, torch.bfloat16, enabled=dtype == torch.float32)(norm.forward)
    assert_gradients(lambda: [run(x)], exact, [x, norm.weight])
    torch.testing.assert_close(run(x), exact(torch.float64)[0].to(dtype))
    assert kernel.called


@pytest.mark.parametrize(
    "dtypes",
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float32,) * 2, (torch.float64,) * 2],
    ids=str,
)
def test_other_dtypes_keep_the_class_s_own_result(kernel_device, kernel, dtypes):
    (norm, stock), x = pair(kernel_device, dtypes[0]), torch.randn(5, 64).to(kernel_device, dtypes[1])
    torch.testing.assert_close(norm(x), stock(x), rtol=0, atol=0)
    assert not kernel.called


@pytest.mark.parametrize(("name", "count"), [("Llama", 5), ("Qwen3", 9), ("Mamba", 3), ("Jamba", 5), ("Gemma2", 0)])
def test_which_are_taken_and_given_back(name, count):
    """Gemma's scale by one plus their weight, and Jamba's mixer has three of its own."""
    model = build(name)
    report = ridgeline.accelerate(model)
    assert len(report.norms) == count and (f"RMSNorms: {count}" in str(report)) == (count > 0)
    assert ridgeline.accelerate(model).norms == report.norms
    assert ridgeline.restore(pickle.loads(pickle.dumps(model))).norms == report.norms


def test_another_library_s_forward_stays(monkeypatch):
    norm = LlamaRMSNorm(8)
    norm.forward = torch.neg
    assert not ridgeline.accelerate(norm).norms and norm.forward is torch.neg
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: -x)
    assert not ridgeline.accelerate(LlamaRMSNorm(8)).norms
