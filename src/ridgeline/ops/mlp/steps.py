"""The steps of an MLP. Each takes a fused kernel, or a library's GEMMs and then one elementwise pass."""

from __future__ import annotations

from torch import Tensor

from ridgeline.ops.mlp import calls, library_gemm, portable
from ridgeline.ops.mlp.calls import DownCall, GateUpBackwardCall, GateUpCall
from ridgeline.ops.mlp.kernels import elementwise, gemm
from ridgeline.ops.mlp.kernels.elementwise import EpilogueCall
from ridgeline.ops.nvfp4.calls import GatedCall
from ridgeline.ops.nvfp4.kernels import gemm as packed
from ridgeline.runtime.dispatch import Operation, as_list
from ridgeline.runtime.launch import VECTOR_BYTES
from ridgeline.runtime.layouts import flat_rows
from ridgeline.runtime.operands import Requirement, ensure_layout
from ridgeline.runtime.plans import Implementation


def _unfused_gate_up() -> Implementation:
    epilogue = elementwise.planned()

    def run(call: GateUpCall) -> list[Tensor]:
        x, gate, up = call.x, calls.gate_of(call), calls.up_of(call)
        if call.want_saved:
            saved = [library_gemm.linear(flat_rows(x), matrix) for matrix in (gate, up)]
            result = x.new_empty((*x.shape[:-1], len(gate.weight)))
            epilogue(EpilogueCall(saved[0], saved[1], call.activation, result))
            return [result, *saved]
        if both := library_gemm.stacked(gate, up):
            first, second = library_gemm.linear(x, both).tensor_split(2, -1)
            result = x.new_empty(first.shape)
        else:
            result = first = library_gemm.linear(x, gate)
            second = library_gemm.linear(x, up)
        epilogue(EpilogueCall(first, second, call.activation, result))
        return [result]

    return run


def plan_gate_up(call: GateUpCall) -> Implementation:
    gate, up = calls.gate_of(call), calls.up_of(call)
    fusable = gate.is_packed and up.is_packed and not call.want_saved
    if fusable and (gated := packed.plan_linear(GatedCall._make(call[:-1]))):
        return lambda call: gated(GatedCall._make(call[:-1]))
    return _unfused_gate_up() if gate.is_packed or up.is_packed else gemm.plan(call, _unfused_gate_up())


def _unfused_down(call: DownCall) -> list[Tensor]:
    return [library_gemm.linear(call.x, calls.down_of(call))]


def plan_down(call: DownCall) -> Implementation:
    """The plan may only run straight after that of `plan_gate_up`, since it reads its weights early."""
    return _unfused_down if calls.down_of(call).is_packed else gemm.plan(call, _unfused_down)


def _plan_backward(call: GateUpBackwardCall) -> Implementation:
    epilogue = elementwise.planned()

    def unfused(call: GateUpBackwardCall) -> list[Tensor]:
        results = calls.backward_results(call)
        dgate = library_gemm.pull_back(call.x, calls.down_of(call), results["dgate"])
        epilogue(
            EpilogueCall(dgate, None, call.activation, results.get("result"), call.gate, call.up, dgate, results["dup"])
        )
        return list(results.values())

    return unfused if calls.down_of(call).is_packed else gemm.plan(call, unfused)


GATE_UP = Operation(
    "mlp_hidden",
    GateUpCall,
    plan=lambda call, _: plan_gate_up(call),
    portable=portable.gate_up,
    allocate=as_list(calls.gate_up_results),
    schema_names={"want_saved": "want_kept"},
    plans_portable=True,
)
BACKWARD = Operation(
    "mlp_gradient",
    GateUpBackwardCall,
    # Hooks on saved tensors may bring them back in any layout.
    plan=lambda call, _: ensure_layout(call, dict.fromkeys(("gate", "up"), Requirement(VECTOR_BYTES)), _plan_backward),
    portable=portable.gate_up_backward,
    allocate=as_list(calls.backward_results),
    schema_names={"want_intermediate": "want_hidden"},
    plans_portable=True,
)
