"""One step of training or of validation."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ridgeline.distributed import context_parallel
from ridgeline.models.evo2 import passes, tokens
from ridgeline.models.evo2.cache import Span
from ridgeline.models.evo2.model import Network
from ridgeline.models.evo2.scoring import log_probs_of
from ridgeline.models.evo2.training import data
from ridgeline.models.evo2.training.data import Window
from ridgeline.models.evo2.training.options import Training
from ridgeline.models.evo2.training.parallel import Team

_PASS_VALUES = 2**26  # of the residual stream. More would not speed the GEMMs up.
_CPU_PASS_TOKENS = 2**13
_SAVED_WIDTHS, _BACKWARD_WIDTHS = 16, 14  # that a block saves for each token, and that its backward pass adds
_USABLE_SHARE = 0.85  # of the free memory, which the allocator fragments
_STATE_COPIES = 3  # of the trained weights: their gradients, and Adam's two moments
_LARGEST_GRADIENT = 1.0
_BETAS = (0.9, 0.95)
_FILLER = Window(b"NN", 0, 2)  # has no weight. Sharded ranks must all make as many passes.


@contextlib.contextmanager
def _repeatable() -> Iterator[None]:
    """Attention's backward pass would otherwise add in any order, and a resumed run would part from a whole one."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # PyTorch demands it before 2.10
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("error")
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills


class _Loss(nn.Module):
    """A module, so that FSDP has a root whose forward covers all parameters."""

    def __init__(self, model: Network, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype, self.recomputed = model, dtype, 0

    def forward(self, span: Span, targets: Tensor, weights: Tensor) -> Tensor:
        # Autocast's cache would keep a second copy of the master weights through a pass that recomputes.
        with torch.autocast(targets.device.type, self.dtype, self.dtype == torch.bfloat16, cache_enabled=False):
            x = self.model._embed(span.tokens).to(self.dtype)
            for i, block in enumerate(self.model.blocks):
                recomputes = i < self.recomputed and torch.is_grad_enabled()
                x = (
                    checkpoint(block, x, span, use_reentrant=False, preserve_rng_state=False)
                    if recomputes
                    else block(x, span)
                )
            logits = self.model._logits(x)
        return -(log_probs_of(logits.flatten(0, 1), targets) * weights).sum()


def recomputed_blocks(blocks: int, stream_bytes: int, free_bytes: int) -> int:
    """Return the fewest blocks that must keep only their input, so that a pass fits."""
    spare_widths = _USABLE_SHARE * free_bytes / stream_bytes - _BACKWARD_WIDTHS - _SAVED_WIDTHS - blocks
    return blocks - min(max(math.floor(spare_widths / (_SAVED_WIDTHS - 1)), 0), blocks)


class Trainer:
    """Holds the optimiser, and shards the model if the team needs that.

    Args:
        dtype: Of the activations.
        chunk_size: The most bases of a pass, unless a window has more. A step's passes add up their gradients.
        checkpointing: Whether every block is recomputed in the backward pass. By default as many as memory demands.
    """

    def __init__(
        self,
        model: Network,
        options: Training,
        team: Team,
        dtype: torch.dtype,
        chunk_size: int | None = None,
        checkpointing: bool | None = None,
    ) -> None:
        self._team, self._options, self._loss = team, options, _Loss(model, dtype)
        usual = _PASS_VALUES // model.config.width if team.device.type == "cuda" else _CPU_PASS_TOKENS
        self._pass_tokens = usual if chunk_size is None else passes.chunk_size(model, chunk_size)
        if team.shards > 1:
            if team.shards > model.config.heads:
                raise ValueError(f"context_parallel is {team.shards}, and the model has {model.config.heads} heads")
            context_parallel(model, team.group)
        self._is_sharded = team.size > 1 and options.method == "full"
        if self._is_sharded:
            self._shard()
        # FSDP takes the mean over the ranks.
        self._loss_scale = team.size / team.mean_of_ones() if self._is_sharded else 1
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        blocks = len(model.blocks)
        self._loss.recomputed = self._by_memory() if checkpointing is None else blocks if checkpointing else 0
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), betas=_BETAS, weight_decay=0, fused=team.device.type == "cuda"
        )
        self._weights = torch.zeros(256, device=team.device)
        self._weights[list(b"ACGT")], self._weights[list(b"acgt")] = 1, options.repeat_weight

    def _shard(self) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self._team.device.type, (self._team.size,))
        for module in (*self._loss.model.blocks, self._loss):
            fully_shard(module, mesh=mesh)

    def _by_memory(self) -> int:
        team, config = self._team, self._loss.model.config
        if team.device.type != "cuda":
            return 0
        trained = sum(each.nbytes for each in self.parameters.values())
        # A pass also keeps the 16-bit copy of each weight that it trains.
        free = (
            passes.free_bytes(team.device)
            - _STATE_COPIES * trained // (team.size if self._is_sharded else 1)
            - trained // 2
        )
        step_tokens = self._options.batch_size * self._options.length
        most = (
            self._options.length // team.shards
            if team.shards > 1
            else max(self._options.length, min(self._pass_tokens, step_tokens))
        )
        stream_bytes = max(most, 1) * config.width * self._loss.dtype.itemsize
        return recomputed_blocks(len(config.layers), stream_bytes, team.least(free))

    @property
    def recomputed(self) -> int:
        return self._loss.recomputed

    def _passes(self, windows: list[Window]) -> list[list[Window]]:
        """Return this rank's. A window that is cut into shards has a pass of its own."""
        team, most = self._team, 0 if self._team.shards > 1 else self._pass_tokens
        shares, loads = [list[Window]() for _ in range(team.groups)], [0] * team.groups
        for window in windows:
            lightest = loads.index(min(loads))
            shares[lightest].append(window)
            loads[lightest] += window.length
        found = [list(data.packed(share, most)) for share in shares]
        own = found[team.group_index]
        return own + [[_FILLER]] * (max(map(len, found)) - len(own))

    def _inputs(self, windows: list[Window]) -> tuple[Span, Tensor, Tensor]:
        team, lengths = self._team, [window.length for window in windows]
        bases = [window.bases() for window in windows]
        padding = b"N" * (-sum(lengths) % team.shards)
        # Nothing follows a window's last base, and an N carries no loss.
        following = b"".join([own[1:] + b"N" for own in bases]) + padding
        text = b"".join([b"".join(bases).upper(), padding, following.upper(), following])
        given, targets, cased = tokens.as_tensor(text, team.device).view(3, team.shards, -1)[:, team.shard]
        if team.shards == 1:
            return passes.span_of(given[None], lengths), targets, self._weights[cased]
        return Span(given[None], team.shard * len(given), attend=team.attend), targets, self._weights[cased]

    def _mean_loss(self, windows: list[Window]) -> Tensor:
        """With gradients on, also add this rank's share of the loss's gradient."""
        weight = sum(window.weight(self._options.repeat_weight) for window in windows)
        total = torch.zeros((), device=self._team.device)
        for own in self._passes(windows):
            share = self._loss(*self._inputs(own)) / weight
            if share.requires_grad:
                (share * self._loss_scale).backward()
            total += share.detach()
        self._team.add_up([total])
        return total

    @torch.no_grad()
    def validate(self, windows: list[Window]) -> float:
        loss = float(self._mean_loss(windows))
        if self._is_sharded:  # FSDP's root stays whole after a forward pass, and its parameters would not be the shards
            self._loss.reshard()  # type: ignore[operator]
        return loss

    @torch.enable_grad()
    def step(self, windows: list[Window], learning_rate: float) -> tuple[float, float]:
        """Return the loss and the norm of its gradient. Unless both are finite, the weights stay as they were."""
        self.optimizer.zero_grad()
        with _repeatable():
            loss = self._mean_loss(windows)
        if not self._is_sharded:
            self._team.add_up([each.grad for each in self.parameters.values() if each.grad is not None])
        norm: Any = nn.utils.clip_grad_norm_(self.parameters.values(), _LARGEST_GRADIENT)
        found = float(loss), float(norm.full_tensor() if self._is_sharded else norm)
        if all(map(math.isfinite, found)):
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        return found
