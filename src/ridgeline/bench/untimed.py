"""Small bf16 inputs for the kernels that the benchmark times only within whole jobs, such as a decoding step's."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ridgeline.bench.case import Instance, for_reference
from ridgeline.bench.nvfp4 import exact_values
from ridgeline.ops.attention import api as attention_api
from ridgeline.ops.attention import reference as attention_reference
from ridgeline.ops.attention.calls import DecodeCall
from ridgeline.ops.mamba import reference as mamba_reference
from ridgeline.ops.mamba.api import causal_conv1d
from ridgeline.ops.mamba.mixer_step import MixerStepCall, mixer_step
from ridgeline.ops.mlp import api as mlp_api
from ridgeline.ops.mlp import reference as mlp_reference
from ridgeline.ops.mlp.calls import UNGATED, GemvCall, Matrix
from ridgeline.ops.mlp.experts import router
from ridgeline.ops.norm import api as norm_api
from ridgeline.ops.norm import reference as norm_reference
from ridgeline.ops.nvfp4.api import quantize
from ridgeline.ops.ssd import api as ssd_api
from ridgeline.ops.ssd import reference as ssd_reference
from ridgeline.runtime.device import why_no_kernels

_EPS = 1e-6


def _draw(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]


def _route(device: torch.device) -> str:
    return "portable" if why_no_kernels(device) else "kernel"


def packed_conv(device: torch.device) -> Instance:
    bounds = [0, 2, 130, 301]
    x, weight, states = _draw(device, (1, 100, bounds[-1]), (100, 4), (len(bounds) - 1, 100, 3))

    def exact(dtype: torch.dtype) -> list[Tensor]:
        define: Any = partial(mamba_reference.causal_conv1d, weight=for_reference(weight), dtype=dtype)
        parts = [
            define(for_reference(x[..., start:end]), initial_state=for_reference(state[None]))
            for (start, end), state in zip(pairwise(bounds), states, strict=True)
        ]
        return [torch.cat([y for y, _ in parts], 2), torch.cat([final for _, final in parts])]

    options: Any = {"initial_state": states, "cu_seqlens": torch.tensor(bounds, device=device)}
    return Instance(partial(causal_conv1d, x, weight, return_final_state=True, **options), exact, _route(device))


def mamba_step_call(
    device: torch.device, rows: int, channels: int, rank: int, dtype: torch.dtype = torch.bfloat16
) -> MixerStepCall:
    def draw(*shape: int, scale: float = 1) -> Tensor:
        return (torch.randn(shape, device=device) * scale).to(dtype)

    filters = draw(channels, 4, scale=0.5), draw(channels)
    projections = draw(rank + 32, channels, scale=channels**-0.5), draw(channels, rank, scale=rank**-0.5)
    scan = draw(channels), -4 * torch.rand(channels, 16, device=device), draw(channels)
    states = draw(rows, channels, 4), torch.randn(rows, channels, 16, device=device)
    return MixerStepCall(draw(rows, channels), draw(rows, channels), *filters, *projections, *scan, *states)


def mamba_step(device: torch.device) -> Instance:
    call = mamba_step_call(device, 2, 1536, 48)
    before: Any = [for_reference(each).clone() for each in call]  # type: ignore[arg-type]
    define: Any = partial(mamba_reference.mixer_step, *before)
    return Instance(lambda: [mixer_step(call), call.conv_state, call.state], define, _route(device))


def ssd_step(device: torch.device) -> Instance:
    x, dt, B, C = _draw(device, (2, 1, 8, 64), (2, 1, 8), (2, 1, 2, 128), (2, 1, 2, 128))
    inputs, state = [x, dt.abs(), -torch.rand(8, device=device), B, C], torch.randn(2, 8, 64, 128, device=device)
    moved: Any = map(for_reference, inputs)
    define: Any = partial(ssd_reference.ssd, *moved)
    token: Any = [each[:, 0] if each.dim() > 1 else each for each in inputs]
    run = partial(ssd_api.ssd_step, *token, state=state.clone())
    return Instance(run, lambda dtype: define(initial_state=for_reference(state), dtype=dtype)[0][:, 0], _route(device))


def to_fp8(device: torch.device) -> Instance:
    (x,) = _draw(device, (131, 1920))
    run: Any = partial(norm_api.to_fp8, x)
    return Instance(
        run, lambda _: norm_reference.to_fp8(x), _route(device), decode=lambda y: y.codes.float() * y.scales
    )


def fused_gemv(format: str, device: torch.device) -> Instance:
    x, norm, dense, residual = _draw(device, (2, 1024), (1024,), (500, 1024), (2, 500))
    matrix, values = mlp_api.as_matrix(dense, None), for_reference(dense)
    if format == "nvfp4":
        matrix, values = mlp_api.as_matrix(packed := quantize(dense), None), exact_values(packed)
    elif format == "fp8":
        codes, scales, _ = norm_api.weight_to_fp8(dense)
        matrix, values = Matrix(codes, None, scales[:, 0], None), norm_reference.to_fp8(values)

    def exact(dtype: torch.dtype) -> Tensor:
        normed = norm_reference.rms_norm(for_reference(x), for_reference(norm), _EPS, dtype=dtype)[0]
        return mlp_reference.fused_gemv(normed, [(values, None)], None, for_reference(residual), dtype)

    call = GemvCall(x, norm, _EPS, False, residual, UNGATED, *matrix)
    return Instance(partial(mlp_api.fused_gemv, call), exact, _route(device))


def attention(device: torch.device) -> Instance:
    heads, dim, position = 8, 128, 777
    q, keys, values = _draw(device, (1, heads, dim), *[(1, 2, position + 1, dim)] * 2)
    counters, positions = torch.zeros(heads, dtype=torch.int32, device=device), torch.tensor([position], device=device)
    new, caches = [each[:, :, -1] for each in (keys, values)], [each.clone() for each in (keys, values)]
    for cache in caches:
        cache[:, :, -1] = 0
    call = DecodeCall(q, new[0], new[1], caches[0], caches[1], counters, positions, dim**-0.5)
    moved: Any = (for_reference(each[0]) for each in (q, keys, values))
    define: Any = partial(attention_reference.attention, *moved)
    return Instance(
        partial(attention_api.decode, call), lambda dtype: define(call.scale, 0, dtype)[None], _route(device)
    )


def top_k(device: torch.device) -> Instance:
    logits = (torch.rand(3, 128, device=device).argsort() / 32).bfloat16()  # without ties
    exact = for_reference(logits).double().softmax(1).topk(8)
    return Instance(partial(router.top_k, logits, 8, False), lambda _: [exact[0], exact[1].double()], _route(device))
