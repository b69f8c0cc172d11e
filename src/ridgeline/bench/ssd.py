"""Mamba-2: its scan and its gated norm in both directions, and a language model's training step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ridgeline.bench import ssd_baselines
from ridgeline.bench.case import Case, Instance, for_reference
from ridgeline.bench.jobs import Contender, Job, Prepared
from ridgeline.compat import mamba_ssm as own_package
from ridgeline.ops.norm import reference as norm_reference
from ridgeline.ops.norm.api import gated_rms_norm
from ridgeline.ops.norm.calls import GatedBackwardCall
from ridgeline.ops.norm.operations import GATED_BACKWARD
from ridgeline.ops.ssd import reference
from ridgeline.ops.ssd.api import ssd
from ridgeline.ops.ssd.calls import BackwardCall
from ridgeline.ops.ssd.operations import SSD_BACKWARD
from ridgeline.runtime.device import why_no_kernels
from ridgeline.runtime.dispatch import unchecked

_DTYPE, _CHANNELS, _STATES = torch.bfloat16, 64, 128
_BASELINE_CHUNK, _BASELINE_TARGET = 256, 1.3
_CHECKED_STEPS = 192  # at the end of the last row
_FORGOTTEN = 1e6  # a step size after which no state is left
_LOSS_LIMIT = 0.01  # in nats from equal weights. Steps amplify roundings, so after them it is a share.


class Setting(NamedTuple):
    batch: int
    length: int
    heads: int
    groups: int

    def inputs(self, device: torch.device) -> list[Tensor]:
        """A and the steps are spread as a new Mamba-2's are.

        A float64 loop over every step would take minutes. So one step near the end of the last row forgets all, and
        the results after it are checked.
        """
        shapes = [(self.heads, _CHANNELS), (self.heads,), *[(self.groups, _STATES)] * 2]
        x, dt, B, C = (torch.randn(self.batch, self.length, *shape, device=device, dtype=_DTYPE) for shape in shapes)
        dt[-1, -_CHECKED_STEPS], x[-1, -_CHECKED_STEPS] = _FORGOTTEN, 0
        A, bias = (torch.empty(self.heads, device=device) for _ in range(2))
        return [x, dt, A.uniform_(-16, -1), B, C, torch.randn_like(A), bias.uniform_(math.log(1e-3), math.log(0.1))]


def _checked(tensor: Tensor) -> Tensor:
    return tensor[-1:, 1 - _CHECKED_STEPS :] if tensor.dim() > 1 else tensor


def _exact(inputs: list[Tensor], dy: Tensor | None, dtype: torch.dtype) -> list[Tensor]:
    wide = torch.promote_types(dtype, torch.float32)
    x, dt, A, B, C, D, bias = (for_reference(_checked(each)).to(wide).requires_grad_() for each in inputs)
    with torch.set_grad_enabled(dy is not None):
        y = reference.ssd(x, dt, A, B, C, D, None, bias, True, dtype=dtype)[0]
        if dy is None:
            return [y]
        return [each.to(dtype) for each in torch.autograd.grad(y, (x, dt, B, C), for_reference(_checked(dy)).to(dtype))]


def _baseline(inputs: list[Tensor], dy: Tensor | None) -> Callable[[], Any]:
    """Call its two passes as its autograd function does."""
    functions, (*tensors, D, bias) = ssd_baselines.mamba_ssm().ops.triton.ssd_combined, inputs
    options = {"chunk_size": _BASELINE_CHUNK, "D": D, "dt_bias": bias, "dt_softplus": True}
    forward = partial(functions._mamba_chunk_scan_combined_fwd, *tensors, **options)
    if dy is None:
        return forward
    return partial(functions._mamba_chunk_scan_combined_bwd, dy, *tensors, forward()[0], **options)


def _route(device: torch.device) -> str:
    return "portable" if why_no_kernels(device) else "chunks"


def scan_instance(setting: Setting, is_backward: bool, device: torch.device) -> Instance:
    x, dt, A, B, C, D, bias = inputs = setting.inputs(device)
    dy, run = torch.randn_like(x) if is_backward else None, partial(ssd, x, dt, A, B, C, D, None, bias, True)
    if is_backward:
        run = partial(SSD_BACKWARD, BackwardCall(*inputs, True, -math.inf, math.inf, None, False, None, dy), unchecked)

    def decode(found: Any) -> list[Tensor]:
        return [_checked(each) for each in (found if is_backward else [found]) if each.dim() > 1]

    has_baseline = device.type == "cuda" and ssd_baselines.mamba_ssm() is not None
    baselines: Any = {"mamba-ssm": partial(_baseline, inputs, dy)} if has_baseline else {}
    return Instance(run, partial(_exact, inputs, dy), _route(device), baselines, decode)


def norm_instance(tokens: int, width: int, is_backward: bool, device: torch.device) -> Instance:
    x, z, dy = torch.randn(3, tokens, width, device=device, dtype=_DTYPE)
    weight = torch.randn(width, device=device)

    def exact(dtype: torch.dtype) -> Any:
        leaves: Any = [for_reference(each).to(dtype, copy=True).requires_grad_() for each in (z, x, weight)]
        with torch.set_grad_enabled(is_backward):
            y = norm_reference.gated_rms_norm(leaves[1], leaves[0], leaves[2], dtype=dtype)
            return torch.autograd.grad(y, leaves, for_reference(dy).to(dtype)) if is_backward else y

    backward = partial(GATED_BACKWARD, GatedBackwardCall(x, z, weight, 1e-5, 1, False, dy, False), unchecked)
    route = "portable" if why_no_kernels(device) else "one pass"
    return Instance(backward if is_backward else partial(gated_rms_norm, x, z, weight), exact, route)


def _training(device: torch.device, sizes: dict[str, int], batch: int, length: int) -> Prepared:
    """AdamW on float32 weights under bf16 autocast. Both contenders start from the same weights."""
    config = own_package.MambaConfig(**sizes, ssm_cfg={"layer": "Mamba2"})  # type: ignore[arg-type]
    models = {"": own_package.MambaLMHeadModel(config, device=device)}
    if device.type == "cuda" and (package := ssd_baselines.mamba_ssm()) is not None:
        models["mamba-ssm"] = package.MambaLMHeadModel(config, device=device)
        models["mamba-ssm"].load_state_dict(models[""].state_dict())
    tokens = torch.randint(config.vocab_size, (batch, length + 1), device=device)
    losses: dict[str, list[float]] = {name: [] for name in models}

    def contender(name: str) -> Contender:
        model = models[name]
        optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

        @torch.enable_grad()
        def step() -> None:
            with torch.autocast(device.type, _DTYPE):
                loss = cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses[name].append(loss.item())

        step()
        return Contender(step, 3 * sum(each.nbytes for each in model.parameters()))  # with the optimiser's moments

    def errors(_: None) -> dict[str, tuple[float, float]]:
        own, found = losses[""], {"the loss has not fallen": (float(not losses[""][-1] < losses[""][0]), 0.0)}
        for name in models.keys() - {""}:
            first, last = (abs(own[i] - losses[name][i]) for i in (0, -1))
            found[f"the first loss, from {name}'s"] = first, _LOSS_LIMIT
            found[f"the last loss, as a share of {name}'s"] = last / losses[name][-1], _LOSS_LIMIT
        return found

    contenders = {name: contender(name) for name in models}
    return Prepared(contenders.pop(""), errors, contenders)


_MAIN = [Setting(8, 2048, 80, 1), Setting(1, 32768, 128, 8), Setting(4, 4096, 64, 8), Setting(1, 2048, 48, 1)]
_LARGE, _TINY = {"d_model": 2048, "n_layer": 48}, {"d_model": 32, "n_layer": 2, "vocab_size": 64}


def cases(device: torch.device, quick: bool) -> Iterator[Case | Job]:
    on_gpu = device.type == "cuda"
    for setting in _MAIN[: 1 if quick else None] if on_gpu else [Setting(1, 256, 2, 1)]:
        rows, sides = setting.heads * (_CHANNELS + 1), 2 * setting.groups * _STATES
        for name, values in (("forward", 2 * rows + sides), ("backward", 3 * rows + 2 * sides)):
            moved = values * setting.batch * setting.length * _DTYPE.itemsize
            build = partial(scan_instance, setting, name == "backward")
            yield Case(f"ssd {name}", _DTYPE, setting._asdict(), moved, build, baseline_target=_BASELINE_TARGET)
    tokens, width = (16384, 4096) if on_gpu else (256, 512)
    for name, activations in (("forward", 3), ("backward", 5)):
        moved, build = (
            activations * tokens * width * _DTYPE.itemsize,
            partial(norm_instance, tokens, width, name == "backward"),
        )
        yield Case(f"gated_rms_norm {name}", _DTYPE, {"tokens": tokens, "width": width}, moved, build)
    if not quick:
        sizes, batch, length = (_LARGE, 8, 2048) if on_gpu else (_TINY, 2, 64)
        prepare = partial(_training, device, sizes, batch, length)
        yield Job(f"train, {batch} x {length:,}", "1.3b" if on_gpu else "tiny", prepare, {}, tokens=batch * length)
