"""Accelerated models under DDP and FSDP2."""

import copy

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ridgeline
from ridgeline.ops.mlp import api
from tests.distributed.common import spawn
from tests.quantization.models import TOKENS, make


def train(model, tokens):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).detach() for p in model.parameters()]


def main(device):
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    mesh, tokens = init_device_mesh(device.type, (ranks,)), TOKENS.to(device)
    original = make().to(device).train()
    right = train(copy.deepcopy(original), tokens)
    calls, run = [], api.run
    api.run = lambda *arguments: calls.append(None) or run(*arguments)

    def shard(model):
        first, second = model.model.layers
        for module in (first.mlp, first, second, model):
            fully_shard(module, mesh=mesh)
        return model

    def accelerate(model, recompute=False):
        assert len(ridgeline.accelerate(model, recompute=recompute).replaced) == 2
        return model

    for wrap in (
        lambda model: DistributedDataParallel(accelerate(model)),
        lambda model: accelerate(DistributedDataParallel(model, gradient_as_bucket_view=True)),
        lambda model: shard(accelerate(model)),
        lambda model: accelerate(shard(model), recompute=True),
    ):
        calls.clear()
        torch.testing.assert_close(train(wrap(copy.deepcopy(original)), tokens.chunk(ranks)[rank]), right)
        assert len(calls) == 4


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its FSDP2 trains even a plain model wrongly on a CPU")
@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
def test_training_equals_one_process(real_device, tmp_path):
    backend, ranks = ("nccl", 1) if real_device.type == "cuda" else ("gloo", 2)  # NCCL takes a GPU for each
    spawn(main, ranks, tmp_path, real_device, backend=backend)
