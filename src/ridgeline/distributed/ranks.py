"""The ranks that share a sequence, and the only two collectives that they need."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class Ranks:
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def __deepcopy__(self, _: Any) -> Ranks:
        return self  # a copy of a model stays in its group

    def __reduce__(self) -> Any:
        raise TypeError("a process group cannot be pickled; save the state_dict, or call ridgeline.restore first")

    def gather(self, own: Tensor) -> Tensor:
        """Return every rank's tensor, stacked."""
        gathered = own.new_empty((self.size * own.shape[0], *own.shape[1:]))
        torch.distributed.all_gather_into_tensor(gathered, own.contiguous(), group=self.group)
        return gathered.view(self.size, *own.shape)

    def add_up(self, stacked: Tensor) -> Tensor:
        """Return the sum of all ranks' entries for this one."""
        own = stacked.new_empty(stacked.shape[1:])
        torch.distributed.reduce_scatter_tensor(own, stacked.flatten(0, 1).contiguous(), group=self.group)
        return own


def ranks_of(group: Any) -> Ranks:
    """Take a process group, a `DeviceMesh` of one dimension, or None for all ranks."""
    if isinstance(group, Ranks):
        return group
    distributed = torch.distributed
    if not distributed.is_available() or not distributed.is_initialized():
        raise RuntimeError("there is no process group: start with torchrun, and call init_device_mesh first")
    if isinstance(group, distributed.device_mesh.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group is a mesh of {group.ndim} dimensions, expected one of them, such as mesh['cp']")
        group = group.get_group()
    group = distributed.group.WORLD if group is None else group
    if not isinstance(group, distributed.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup of this rank, a DeviceMesh or None, got {type(group).__name__}")
    return Ranks(group)
