"""A mixture of experts in a decoding step. No shape depends on the routing, so a graph can hold it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ridgeline.generation.step import Layer, Norm, ResidualStream, project
from ridgeline.nn.experts import NVFP4Experts
from ridgeline.nn.layers import matrix_or_module
from ridgeline.ops.mlp.calls import Matrix
from ridgeline.ops.mlp.experts.router import top_k


class _Router(NamedTuple):
    """One that takes the largest shares of a softmax."""

    layer: Layer
    top_k: int
    renormalises: bool

    def choose(self, logits: Tensor) -> list[Tensor]:
        return top_k(logits, self.top_k, self.renormalises)


def _softmax_router(block: Any) -> _Router | None:
    if hasattr(block._modules.get("router"), "top_k") and not hasattr(block, "top_k"):  # Granite's
        return _Router(Matrix(block.router.weight), block.router.top_k, renormalises=True)
    if "router" in block._modules:  # Jamba's
        is_linear = hasattr(block.router, "in_features")
        layer = matrix_or_module(block.router) if is_linear else lambda x: block.router(x[:, 0])[0][:, None]
        return _Router(layer, block.top_k, renormalises=False)
    gate = block.gate
    if "e_score_correction_bias" in gate._buffers:  # GLM's and Nemotron's, which choose among groups
        return None
    return _Router(Matrix(gate.weight), gate.top_k, getattr(gate, "norm_topk_prob", True))


def _routing(block: Any, x: Tensor) -> list[Tensor]:
    """Return the weights and the indices."""
    router = _softmax_router(block)
    return list(block.gate(x)[1:]) if router is None else router.choose(project(x, router.layer)[0])


def _dense(experts: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Few tokens gather their experts, and many take all."""
    is_gated = "gate_up_proj" in experts._parameters
    first, second = experts.gate_up_proj if is_gated else experts.up_proj, experts.down_proj
    if gathers := chosen.numel() < len(first):
        first, second = first[chosen.flatten()], second[chosen.flatten()]
    hidden = (x.repeat_interleave(chosen.shape[1], 0)[:, None] if gathers else x[None]) @ first.mT
    gate, up = hidden.chunk(2, 2) if is_gated else (hidden, 1)
    y = (experts.act_fn(gate) * up) @ second.mT
    y = y.view(*chosen.shape, -1) if gathers else y.transpose(0, 1).take_along_dim(chosen[..., None].long(), 1)
    return (y * shares.to(x.dtype)[..., None]).sum(1)


def routed(block: Any, x: Tensor, inputs: Tensor) -> Tensor:
    """Return the result for `inputs` of the experts that `x` chooses."""
    (shares, chosen), experts = _routing(block, x), block.experts
    return (
        experts(inputs, chosen, shares)
        if isinstance(experts, NVFP4Experts)
        else _dense(experts, inputs, chosen, shares)
    )


def add(block: Any, stream: ResidualStream, norm: Norm) -> None:
    """Add the routed experts' result to the stream, and a shared expert's."""
    if (router := _softmax_router(block)) is None:
        shares, chosen = _routing(block, x := stream.normed(norm))
    else:
        logits, x = stream.project_and_normed(norm, router.layer)
        shares, chosen = router.choose(logits)
    if isinstance(block.experts, NVFP4Experts):
        stream.add_within(lambda residual: block.experts(x, chosen, shares, residual))
    else:
        stream.add(_dense(block.experts, x, chosen, shares))
    if "shared_experts" in block._modules:
        stream.add(block.shared_experts(x))
