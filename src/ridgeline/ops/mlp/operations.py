"""The whole MLP, whose steps run in order, chunk by chunk, and the linear layers of a decoding step."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from ridgeline.ops.mlp import backward, calls, chunks, library_gemm, portable, steps
from ridgeline.ops.mlp.calls import DownCall, MLPCall
from ridgeline.ops.mlp.kernels import fused_gemv, gemm
from ridgeline.runtime.dispatch import Operation, as_list, unchecked
from ridgeline.runtime.layouts import as_rows, flat_rows
from ridgeline.runtime.plans import Implementation


def _by_chunks(parts: list[slice], call: MLPCall) -> list[Tensor]:
    x, results = flat_rows(call.x), [call.x.new_empty((*call.x.shape[:-1], len(call.w_down)))]
    for part in parts:
        intermediate, *saved = steps.GATE_UP(calls.gate_up_call(call, x[part], call.saved_parts > 0), unchecked)
        library_gemm.linear(intermediate, calls.down_of(call), as_rows(results[0])[part])
        results += saved
        del intermediate
    return results


def _plan(call: MLPCall, _: tuple[str, ...]) -> Implementation:
    width, want_saved = len(call.w_gate), call.saved_parts > 0
    first_half = calls.gate_up_call(call, call.x, want_saved)
    is_fused, rows = gemm.route_of(first_half) is not None, call.x.shape[:-1].numel()
    # Small chunks would expand 4-bit weights too often.
    parts = calls.parts_of(call, alone=is_fused or calls.gate_of(call).is_packed)
    if is_fused and len(parts) == 1 and not want_saved and chunks.is_crowded(rows, width, len(call.w_down)):
        parts = chunks.in_two(rows)
    if len(parts) > 1:
        return partial(_by_chunks, parts)
    to_intermediate = steps.plan_gate_up(first_half)
    to_output = steps.plan_down(DownCall(call.x.new_empty((*call.x.shape[:-1], width)), *calls.down_of(call)))

    def run(call: MLPCall) -> list[Tensor]:
        intermediate, *saved = to_intermediate(calls.gate_up_call(call, call.x, want_saved))
        return to_output(DownCall(intermediate, *calls.down_of(call))) + saved

    return run


MLP = Operation(
    "gated_mlp",
    MLPCall,
    plan=_plan,
    portable=portable.mlp,
    allocate=calls.mlp_results,
    backward_pass=backward.gradients,
    plans_portable=True,
    schema_names={"saved_parts": "kept_parts"},
)
GEMV = Operation(
    "fused_gemv",
    calls.GemvCall,
    plan=lambda call, _: fused_gemv.plan(call),
    portable=portable.gemv,
    allocate=as_list(calls.gemv_results),
    why_no_kernel=lambda call: None if fused_gemv.route_of(call) else "no kernel takes this shape, dtype or layout",
)
LINEAR = Operation(
    "step_linear",
    DownCall,
    plan=lambda call, _: steps.plan_down(call),
    portable=lambda call: [library_gemm.linear(call.x, calls.down_of(call))],
    allocate=as_list(calls.down_results),
    plans_portable=True,
)
