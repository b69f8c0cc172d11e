"""Plan launches of decode.cu."""

from __future__ import annotations

import struct
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ridgeline.ops.attention import calls, routes
from ridgeline.ops.attention.calls import DecodeCall
from ridgeline.ops.attention.routes import THREADS, Route
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import ELEMENT_NAMES, FRAGMENT, Kernel, Planner, ceil_div, divisor, integers, kernel_name
from ridgeline.runtime.operands import Requirement, ensure_layout
from ridgeline.runtime.plans import Implementation

_PARAMETERS = ("cos", "sin", "q_norm", "k_norm")


@cache
def kernel_for(route: Route, element: str, softcap: bool, parameter_types: tuple[str, ...]) -> Kernel:
    source, name = Path(__file__).with_suffix(".cu"), kernel_name("decode_attention", element)
    macros: dict[str, Any] = {"THREADS": THREADS, "LANES": route.lanes, "HEADS": route.heads, "UNROLL": route.unroll}
    macros |= {each.upper(): kind for each, kind in zip(_PARAMETERS, parameter_types, strict=True)}
    return Kernel(source, THREADS, route.shared_bytes, name=name, ELEMENT=element, **macros, SOFTCAP=softcap, PDL=1)


def _type_of(call: DecodeCall, name: str) -> str:
    parameter = getattr(call, name)
    return ELEMENT_NAMES[(call.q if parameter is None else parameter).dtype]


def _plan(call: DecodeCall) -> Implementation:
    (rows, query_heads, dim), (_, key_heads, capacity, _) = call.q.shape, call.keys.shape
    gpu, group = devices.gpu(call.q.device), query_heads // key_heads
    route = routes.choose(gpu, rows, query_heads, group, dim, call.q.element_size(), call.softcap != 0)
    head_tiles = ceil_div(group, route.heads)
    splits = routes.splits(gpu, tiles := rows * key_heads * head_tiles)
    partials = call.q.new_empty((tiles * splits, route.heads, route.lanes * FRAGMENT + 2), dtype=torch.float32)
    planner = Planner(call, {"y": calls.decode_results(call)["y"]}, {"partials": partials})
    pairs = 0 if call.cos is None else call.cos.shape[1]
    parameter_types = tuple(_type_of(call, name) for name in _PARAMETERS)
    planner.launch(
        kernel_for(route, ELEMENT_NAMES[call.q.dtype], call.softcap != 0, parameter_types),
        tiles * splits,
        *(planner.array(name, lambda heads: heads[..., 0]) for name in ("q", "k", "v", "keys", "values", "y")),
        *map(planner.array, ("positions", *_PARAMETERS, "partials", "counters")),
        integers(group, dim, pairs, capacity, min(call.window or capacity, capacity)),
        struct.pack("3d", call.scale, call.softcap, call.eps),
        divisor(splits) + divisor(head_tiles) + divisor(key_heads),
    )
    return planner.plan()


def plan(call: DecodeCall, updates: tuple[str, ...]) -> Implementation:
    in_place = ensure_layout(call, dict.fromkeys("qkv", Requirement(1, as_rows=lambda heads: heads)), _plan)

    def on_copies(call: DecodeCall) -> list[torch.Tensor]:
        keys, values = call.keys.clone(), call.values.clone()
        return [*in_place(call._replace(keys=keys, values=values)), keys, values]

    return in_place if updates else on_copies
