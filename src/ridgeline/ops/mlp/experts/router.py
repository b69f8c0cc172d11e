"""A softmax router's choice as one launch, for a decoding step. PyTorch's six cost more than the experts do."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.ops.mlp import kernels
from ridgeline.runtime import checks
from ridgeline.runtime.dispatch import Operation, as_list
from ridgeline.runtime.launch import ELEMENT_NAMES, WARP, Kernel, Planner, ceil_div, integers, kernel_name
from ridgeline.runtime.layouts import working_dtype
from ridgeline.runtime.plans import Implementation

_MOST_EXPERTS = 1024  # whose logits a warp holds


class TopKCall(NamedTuple):
    logits: Tensor
    top_k: int
    renormalises: bool


def _results(call: TopKCall) -> dict[str, Tensor]:
    shape, new = (call.logits.shape[0], call.top_k), call.logits.new_empty
    return {"weights": new(shape, dtype=working_dtype(call.logits)), "indices": new(shape, dtype=torch.int32)}


def _check(call: TopKCall) -> None:
    checks.leader("logits", call.logits, "tokens", "experts")
    if not 0 < call.top_k <= call.logits.shape[1]:
        raise ValueError(f"top_k is {call.top_k}, expected 1 to the number of experts, {call.logits.shape[1]}")


def _portable(call: TopKCall) -> list[Tensor]:
    weights, indices = call.logits.softmax(1, dtype=working_dtype(call.logits)).topk(call.top_k)
    return [weights / weights.sum(1, keepdim=True) if call.renormalises else weights, indices.int()]


@cache
def kernel_for(element: str, lane_logits: int) -> Kernel:
    source, name = Path(kernels.__file__).with_name("top_k.cu"), kernel_name("top_k", element)
    return Kernel(source, WARP, name=name, ELEMENT=element, LANE_LOGITS=lane_logits, PDL=1)


def _plan(call: TopKCall, _: tuple[str, ...]) -> Implementation:
    tokens, count = call.logits.shape
    if call.logits.element_size() != 2 or count > _MOST_EXPERTS or call.top_k > WARP:
        return _portable
    planner = Planner(call, _results(call))
    fields = *map(planner.array, ("logits", "weights", "indices")), integers(count, call.top_k, call.renormalises)
    planner.launch(kernel_for(ELEMENT_NAMES[call.logits.dtype], ceil_div(count, WARP)), tokens, *fields)
    return planner.plan()


TOP_K = Operation("softmax_top_k", TopKCall, plan=_plan, portable=_portable, allocate=as_list(_results))


def top_k(logits: Tensor, count: int, renormalises: bool) -> list[Tensor]:
    """Return each token's largest shares of a softmax and their indices. With `renormalises` they sum to 1."""
    return TOP_K(TopKCall(logits, count, renormalises), _check)
