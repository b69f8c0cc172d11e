"""Plan launches of decode.cu."""

from __future__ import annotations

import struct
from functools import cache
from pathlib import Path

import torch

from ridgeline.ops.attention import calls, routes
from ridgeline.ops.attention.calls import DecodeCall
from ridgeline.ops.attention.routes import THREADS, Route
from ridgeline.runtime import device as devices
from ridgeline.runtime.launch import ELEMENT_NAMES, Kernel, Planner, ceil_div, divisor, integers, kernel_name
from ridgeline.runtime.operands import Requirement, ensure_layout
from ridgeline.runtime.plans import Implementation


@cache
def kernel_for(route: Route, element: str, softcap: bool) -> Kernel:
    source, name = Path(__file__).with_suffix(".cu"), kernel_name("decode_attention", element)
    sizes = {"THREADS": THREADS, "LANES": route.lanes, "HEADS": route.heads, "UNROLL": route.unroll}
    return Kernel(source, THREADS, route.shared_bytes, name=name, ELEMENT=element, **sizes, SOFTCAP=softcap, PDL=1)


def _plan(call: DecodeCall) -> Implementation:
    (rows, query_heads, dim), (_, key_heads, capacity, _) = call.q.shape, call.keys.shape
    gpu, group = devices.gpu(call.q.device), query_heads // key_heads
    route = routes.choose(gpu, rows, query_heads, group, dim, call.q.element_size(), call.softcap != 0)
    head_tiles = ceil_div(group, route.heads)
    splits = routes.splits(gpu, tiles := rows * key_heads * head_tiles)
    partials = call.q.new_empty((tiles * splits, route.heads, dim + 2), dtype=torch.float32)
    planner = Planner(call, {"y": calls.decode_results(call)["y"]}, {"partials": partials})
    pairs = 0 if call.cos is None else call.cos.shape[1]
    planner.launch(
        kernel_for(route, ELEMENT_NAMES[call.q.dtype], call.softcap != 0),
        tiles * splits,
        *(planner.array(name, lambda heads: heads[..., 0]) for name in ("q", "k", "v", "keys", "values", "y")),
        *map(planner.array, ("positions", "cos", "sin", "q_norm", "k_norm", "partials", "counters")),
        integers(group, dim, pairs, capacity, min(call.window or capacity, capacity), route.fewest_keys),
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
