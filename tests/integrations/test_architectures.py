"""`accelerate` on each architecture of the manual's table, against transformers' own PyTorch path."""

import copy

import pytest
import torch

import ridgeline
from ridgeline.ops.mamba import operations
from tests.integrations.architectures import ARCHITECTURES, PAGE, build, row
from tests.integrations.test_generate import assert_same
from tests.quantization.models import TOKENS


def results(model):
    tokens = TOKENS.to(model.device).clamp(min=1)  # Gemma 3n has no gradient at padding
    output = model(tokens, labels=tokens, use_cache=False)
    return output.logits, torch.autograd.grad(output.loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_gradients_and_the_manual(real_device, name):
    stock = build(name).to(real_device)
    report = ridgeline.accelerate(model := copy.deepcopy(stock))
    torch.testing.assert_close(results(model), results(stock), rtol=1e-3, atol=2e-4)
    assert row(name, model, report) in PAGE.read_text().splitlines()
    ridgeline.restore(model)
    assert [set(vars(each)) for each in model.modules()] == [set(vars(each)) for each in stock.modules()]


@pytest.mark.parametrize("name", ["Lfm2", "Qwen3Next"])
def test_short_convolutions_take_the_kernel_with_caches_too(real_device, monkeypatch, name):
    stock, calls = build(name).to(real_device), set()
    ridgeline.accelerate(model := copy.deepcopy(stock))
    for each in ("CONV", "conv_step"):
        run = getattr(operations, each)
        monkeypatch.setattr(operations, each, lambda *a, run=run: calls.add(run) or run(*a))
    assert_same(model, stock, fallback="has not given this model the fast loop")
    assert len(calls) == 2


@torch.no_grad()
def test_a_short_convolution_keeps_packed_texts_apart_and_compiles():
    layer, x = build("Lfm2").model.layers[0].conv, torch.randn(1, 9, 64)
    alone = torch.cat([layer(part) for part in x.split([4, 5], 1)], 1)
    ridgeline.accelerate(layer)
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(run(x, seq_idx=torch.tensor([[0] * 4 + [1] * 5])), alone)
