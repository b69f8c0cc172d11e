"""A mixture of experts in NVFP4 with Qwen3-30B-A3B's shapes: one layer's experts, and the whole model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline.bench import baselines, generation
from ridgeline.bench.case import Baselines, Case, Instance
from ridgeline.bench.jobs import GIB, Job
from ridgeline.bench.nvfp4 import exact_values
from ridgeline.ops.mlp.experts import api, reference, routes
from ridgeline.ops.nvfp4.api import quantize
from ridgeline.ops.nvfp4.calls import BLOCK, BLOCK_BYTES
from ridgeline.ops.nvfp4.tensor import NVFP4Tensor
from ridgeline.runtime import device as devices

_ROOFLINE_TARGETS, _BASELINE_TARGETS = {1: 2.5, 8: 1.6}, {4096: 1 / 1.3}
_FEWEST_BASELINE_TOKENS = 64  # below which there are many sets of inputs, each with 1.2 GB of dense weights


class Sizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    dtype: torch.dtype

    def routing(self, tokens: int) -> Tensor:
        """Uniform, and the same each time, so that the roofline is known."""
        return torch.rand(tokens, self.experts, generator=torch.Generator().manual_seed(0)).topk(self.top_k).indices


_QWEN, _TINY = Sizes(128, 8, 2048, 768, torch.bfloat16), Sizes(8, 2, 64, 64, torch.float32)


def _grouped_mm(
    is_bare: bool, x: Tensor, indices: Tensor, weights: Tensor, *matrices: NVFP4Tensor
) -> Callable[[], Any]:
    """The same layer on bf16 weights, or its two GEMMs alone."""
    gate, up, down = (each.dequantize(x.dtype) for each in matrices)
    gate_up, every = torch.cat([gate, up], 1), torch.arange(len(down), device=x.device)
    product = torch._grouped_mm

    def routed() -> tuple[Tensor, Tensor, Tensor]:
        chosen, order = indices.flatten().sort()
        return order, x[order // indices.shape[1]], torch.searchsorted(chosen, every, right=True).int()

    def whole() -> Tensor:
        order, rows, ends = routed()
        gates, ups = product(rows, gate_up.mT, ends).chunk(2, 1)
        y = product(torch.nn.functional.silu(gates) * ups, down.mT, ends)
        return (weights[:, None] @ torch.empty_like(y).index_copy_(0, order, y).unflatten(0, indices.shape))[:, 0]

    _, rows, ends = routed()
    intermediate = rows[:, : down.shape[2]].contiguous()
    return (lambda: (product(rows, gate_up.mT, ends), product(intermediate, down.mT, ends))) if is_bare else whole


def instance(sizes: Sizes, tokens: int, device: torch.device) -> Instance:
    def matrix(outputs: int, inputs: int) -> NVFP4Tensor:
        return quantize(torch.randn(sizes.experts, outputs, inputs, device=device, dtype=sizes.dtype) / inputs**0.5)

    x, indices = torch.randn(tokens, sizes.hidden, device=device, dtype=sizes.dtype), sizes.routing(tokens).to(device)
    routed = x, indices, torch.rand(indices.shape, device=device).softmax(1).to(sizes.dtype)
    first = sizes.intermediate, sizes.hidden
    matrices = matrix(*first), matrix(*first), matrix(sizes.hidden, sizes.intermediate)

    def expected(dtype: torch.dtype) -> Tensor:
        gate, up, down = map(exact_values, matrices)
        x, indices, weights = (each.to(up.device) for each in routed)
        return reference.experts(x, indices, weights, gate, up, down, "silu", dtype)

    route, peers = "portable", Baselines()
    if not devices.why_no_kernels(device):
        shape = routes.Shape(tokens, sizes.top_k, sizes.experts, sizes.hidden, sizes.intermediate, sizes.hidden, 2)
        route = type(routes.choose(devices.gpu(device), shape, x.element_size())).__name__
        if tokens >= _FEWEST_BASELINE_TOKENS:
            kinds = {"grouped_mm": False, "bare products": True}
            peers = {name: partial(_grouped_mm, is_bare, *routed, *matrices) for name, is_bare in kinds.items()}
    return Instance(partial(api.experts, *routed, *matrices), expected, route, peers)


def cases(device: torch.device, quick: bool) -> Iterator[Case | Job]:
    on_gpu = device.type == "cuda"
    sizes = _QWEN if on_gpu else _TINY
    for tokens in (1, 8, 64, 512, 4096) if on_gpu and not quick else (1, 8):
        values = len(sizes.routing(tokens).unique()) * 3 * sizes.hidden * sizes.intermediate
        yield Case(
            f"experts, {tokens:,} {'tokens' if tokens > 1 else 'token'}",
            sizes.dtype,
            {name: getattr(sizes, name) for name in ("experts", "hidden", "intermediate")},
            values // BLOCK * (BLOCK_BYTES + 1),
            partial(instance, sizes, tokens),
            _ROOFLINE_TARGETS.get(tokens) if on_gpu else None,
            interleaved=True,
            baseline_target=_BASELINE_TARGETS.get(tokens),
        )
    if not quick and baselines.optional("transformers") is not None:
        lengths = generation.GPU_SIZES if on_gpu else generation.CPU_SIZES
        prepare = partial(generation.prepare_transformers, device, lengths, "Qwen3Moe", True)
        targets = {"tokens_s": 250, "peak_bytes": 20.0 * GIB} if on_gpu else {}
        yield Job("Qwen3-MoE, NVFP4", "30b-a3b" if on_gpu else "tiny", prepare, targets, tokens=lengths.new_tokens)
