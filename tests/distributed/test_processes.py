"""Real ranks on loopback: context parallelism, and the modules under DDP, FSDP2 and tensor parallelism."""

import copy
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ridgeline
from ridgeline.nn import GatedMLP, HyenaMixer, MambaMixer
from tests.distributed.common import FUNCTIONS, MIXERS, Problem, assert_all_accurate, spawn

pytestmark = pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
SHARDS = {1: [[300]], 2: [[300, 211], [2, 140]], 3: [[140, 300, 77], [60, 0, 3], [1, 1, 200]]}


def check(problem, group, **options):
    expected, shared = problem.in_one_process()
    own, parts = problem.on_rank(distributed.get_rank(), group, **options)
    assert_all_accurate(own, expected[distributed.get_rank()], problem.name)
    parts = [part.contiguous() for part in parts]
    for part in parts:
        distributed.all_reduce(part)
    assert_all_accurate(parts, shared, problem.name)


def context_parallelism(device, mesh):
    shards = SHARDS[mesh.size()] + [[9000 + 77 * rank for rank in range(mesh.size())]] * (device.type == "cuda")
    for i, lengths in enumerate(shards):
        for name in FUNCTIONS + MIXERS:
            problem = Problem(
                name, lengths, device, ("time_contiguous", "channel_last")[i % 2], has_state=i > 0, has_mask=i == 1
            )
            check(problem, (mesh, None, mesh.get_group())[i % 3])
    for name in ("fir7", "modal16", "mamba"):
        check(Problem(name, shards[0], device), mesh, wrap=lambda run: partial(checkpoint, run, use_reentrant=False))
    with pytest.raises(TypeError, match="group must be a ProcessGroup"):
        ridgeline.distributed.context_parallel(MambaMixer(4), "world")


def compiled(device, mesh):
    for name in ("fir7", "modal16", "mamba"):
        wrap = partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")
        check(Problem(name, SHARDS[mesh.size()][0], device), mesh, wrap=wrap)


def hybrid(device):
    layers = [nn.Linear(8, 24), HyenaMixer(8, taps=7), nn.Linear(8, 24), HyenaMixer(8, modes=4, short_bias=True)]
    return nn.Sequential(*layers, MambaMixer(8), GatedMLP(8, 12, bias=True)).to(device)


def train(model, x, target):
    """Return the gradients after one step."""
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        (model(x) - target).square().mean().backward()
        optimiser.step()
    return [p.grad.full_tensor() if hasattr(p, "full_tensor") else p.grad for p in model.parameters()]


def assert_trains_alike(found, expected):
    for gradient, right in zip(found, expected, strict=True):
        assert (gradient - right).norm() < 1e-4 * right.norm()


def data_parallelism(device, mesh, sharded):
    """Over the batch, and over the length, where the mean of the ranks' gradients is the right one too."""

    def shard(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    original, (x, target) = hybrid(device), torch.randn(2, 6, 60, 8).to(device)
    right = train(copy.deepcopy(original), x, target)
    for wrap in (DistributedDataParallel, shard)[: 1 + sharded]:
        for axis in (0, 1):
            model = copy.deepcopy(original)
            if axis == 1:
                ridgeline.distributed.context_parallel(model, mesh)
            own = (whole.chunk(mesh.size(), axis)[distributed.get_rank()] for whole in (x, target))
            assert_trains_alike(train(wrap(model), *own), right)


def tensor_parallelism(device, mesh):
    original, (x, target) = GatedMLP(8, 12, "gelu", bias=True, device=device), torch.randn(2, 2, 6, 8).to(device)
    right, rank = train(copy.deepcopy(original), x, target), distributed.get_rank()
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(original), mesh, plan)
    assert model.up_proj.weight.to_local().shape == (12 // mesh.size(), 8)
    assert_trains_alike(train(model, x, target), right)
    assert model.state_dict().keys() == original.state_dict().keys()

    plan = {name: ColwiseParallel(input_layouts=Shard(1)) for name in ("gate_proj", "up_proj")}
    model = parallelize_module(
        copy.deepcopy(original), mesh, plan | {"down_proj": RowwiseParallel(output_layouts=Shard(1))}
    )
    torch.testing.assert_close(model(x.chunk(mesh.size(), 1)[rank]), original(x).chunk(mesh.size(), 1)[rank])


def main(device):
    # A new mesh would take NCCL for CUDA tensors, which cannot have two ranks on one GPU.
    mesh = DeviceMesh.from_group(distributed.group.WORLD, device.type)
    # gloo has only some collectives for CUDA tensors. PyTorch 2.7's FSDP2 trains even a plain model wrongly on a CPU.
    is_native = device.type == "cpu" or mesh.size() == 1
    context_parallelism(device, mesh)
    data_parallelism(device, mesh, sharded=is_native and torch.__version__ >= "2.8")
    if is_native:
        tensor_parallelism(device, mesh)
    if is_native and mesh.size() < 3 and torch.__version__ >= "2.11":  # 2.7 cannot trace a named tuple's _replace
        compiled(device, mesh)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_on_the_cpu_equal_one_process(ranks, tmp_path):
    spawn(main, ranks, tmp_path, torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), ("nccl", 1)])  # NCCL takes a GPU for each
def test_ranks_on_one_gpu_equal_one_process(backend, ranks, tmp_path):
    spawn(main, ranks, tmp_path, torch.device("cuda:0"), backend=backend)
