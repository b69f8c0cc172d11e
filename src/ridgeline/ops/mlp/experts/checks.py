"""Check the operation's calls."""

from __future__ import annotations

from ridgeline.ops.mlp.experts import calls
from ridgeline.ops.mlp.experts.calls import ExpertsCall
from ridgeline.ops.nvfp4.checks import packed
from ridgeline.runtime import checks

MOST_EXPERTS = 2**14  # each one's CTA looks through all of the routing


def _shape(call: ExpertsCall, layer: str) -> tuple[int, ...]:
    codes, scales, global_scale, _ = calls.matrix(call, layer)
    checks.require_beside(f"w_{layer}", codes, call.x)
    packed(codes, scales, global_scale, call.x)
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    if len(shape) != 3:
        raise ValueError(f"w_{layer} has shape {shape}, expected (experts, outputs, inputs)")
    return shape


def experts(call: ExpertsCall) -> None:
    x = call.x
    checks.leader("x", x, "tokens", "hidden")
    checks.integers("indices", call.indices, x)
    if call.indices.dim() != 2 or call.indices.shape[0] != x.shape[0]:
        raise ValueError(f"indices has shape {tuple(call.indices.shape)}, expected (tokens, top_k) = ({len(x)}, any)")
    checks.parameter("weights", call.weights, x)
    checks.shape("weights", call.weights, call.indices.shape, "that of indices")
    (count, width, _), outputs = _shape(call, "up"), _shape(call, "down")[1]
    if not 0 < count <= MOST_EXPERTS:
        raise ValueError(f"w_up has {count} experts, expected 1 to {MOST_EXPERTS:,}")
    wanted = dict.fromkeys(calls.first_layers(call), ("(experts, intermediate, hidden)", (count, width, x.shape[1])))
    wanted["down"] = ("(experts, outputs, intermediate)", (count, outputs, width))
    for layer, (axes, shape) in wanted.items():
        if _shape(call, layer) != shape:
            raise ValueError(f"w_{layer} has shape {_shape(call, layer)}, expected {axes} = {shape}")
    checks.optional("residual", call.residual, x, (x.shape[0], outputs), "(tokens, outputs)")
