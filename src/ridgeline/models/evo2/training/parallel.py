"""How torchrun's ranks share a step. Groups take different windows, and a group's ranks take shards of the same one."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ridgeline.models.evo2.sdpa import attend


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = received, sent, group
        y = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(y, x.contiguous(), received, sent, group=group)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(dy, *ctx.reverse), None, None, None


class Team:
    """Without a process group it is this process alone.

    Attributes:
        shards: The ranks of a group.
    """

    def __init__(self, device: torch.device, shards: int = 1, is_joined: bool = False) -> None:
        self.device, self.shards = device, shards
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)
        if self.size % shards:
            raise ValueError(f"context_parallel is {shards}, expected a divisor of the {self.size} ranks; use torchrun")
        self.group_index, self.shard = divmod(self.rank, shards)
        self.groups = self.size // shards
        self.group: Any = dist.new_subgroups(shards)[0] if shards > 1 else None

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Give each tensor its sum over all ranks, in one collective."""
        if self.size > 1:
            dist.all_reduce(flat := torch.cat([tensor.flatten() for tensor in tensors]))
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))

    def mean_of_ones(self) -> float:
        """Return what FSDP's mean over the ranks makes of ones. In PyTorch 2.7, gloo gives their sum."""
        mean, ones = torch.empty(1, device=self.device), torch.ones(self.size, device=self.device)
        dist.reduce_scatter_tensor(mean, ones, dist.ReduceOp.AVG)
        return round(float(mean))

    def least(self, value: int) -> int:
        tensor = torch.tensor(value, device=self.device)
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)

    def wait(self) -> None:
        self.least(0)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Trade a shard of every head for the whole of some heads, and back (Ulysses). The batch is 1."""
        heads = [len(part) for part in torch.arange(q.shape[2]).tensor_split(self.shards)]
        own = [heads[self.shard]] * self.shards
        by_head = torch.stack([q[0], k[0], v[0]], 1).permute(2, 0, 1, 3)  # (heads, length, q k v, dim)
        shards: Tensor = _AllToAll.apply(by_head, heads, own, self.group).unflatten(0, (self.shards, -1))
        y = attend(*shards.permute(3, 0, 2, 1, 4).flatten(1, 2)[:, None])[0]  # (whole length, own heads, dim)
        by_shard = y.unflatten(0, (self.shards, -1)).transpose(1, 2).flatten(0, 1)
        return _AllToAll.apply(by_shard, own, heads, self.group).transpose(0, 1)[None]


@contextlib.contextmanager
def joined(device: torch.device, shards: int) -> Iterator[Team]:
    """Start a process group under torchrun, unless the caller has one."""
    has_group = dist.is_available() and dist.is_initialized()
    starts = dist.is_available() and dist.is_torchelastic_launched() and not has_group
    if starts:
        import torch.distributed.nn  # noqa: F401 (imported later, it would keep the group's threads alive)

        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(device, shards, has_group or starts)
    finally:
        if starts:
            gc.collect()
            dist.destroy_process_group()
