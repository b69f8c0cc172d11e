"""A mixture of experts in a decoding step. No shape depends on the routing, so a graph can hold it."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ridgeline.generation.step import Norm, ResidualStream, project
from ridgeline.nn.experts import NVFP4Experts
from ridgeline.nn.layers import matrix_or_module
from ridgeline.ops.mlp.calls import Matrix
from ridgeline.ops.mlp.experts.router import top_k


def _routing(block: Any, x: Tensor) -> list[Tensor]:
    """Return the weights and the indices."""
    if hasattr(block._modules.get("router"), "top_k") and not hasattr(block, "top_k"):  # Granite's
        return top_k(project(x, Matrix(block.router.weight))[0], block.router.top_k, renormalises=True)
    if "router" in block._modules:  # Jamba's
        logits = (
            project(x, matrix_or_module(block.router))[0]
            if hasattr(block.router, "in_features")
            else block.router(x)[0]
        )
        return top_k(logits, block.top_k, renormalises=False)
    gate = block.gate
    if "e_score_correction_bias" in gate._buffers:  # GLM's and Nemotron's, which choose among groups
        return list(gate(x)[1:])
    return top_k(project(x, Matrix(gate.weight))[0], gate.top_k, getattr(gate, "norm_topk_prob", True))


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
    x = stream.normed(norm)
    shares, chosen = _routing(block, x)
    if isinstance(block.experts, NVFP4Experts):
        stream.add_within(lambda residual: block.experts(x, chosen, shares, residual))
    else:
        stream.add(_dense(block.experts, x, chosen, shares))
    if "shared_experts" in block._modules:
        stream.add(block.shared_experts(x))
