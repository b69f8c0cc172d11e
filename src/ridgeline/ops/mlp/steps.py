"""The steps of an MLP. Each takes a fused kernel, or a library's products and then one elementwise pass."""

from __future__ import annotations

from torch import Tensor

from ridgeline.ops.mlp import calls, library_gemm, portable
from ridgeline.ops.mlp.calls import DownCall, GradientCall, HiddenCall
from ridgeline.ops.mlp.kernels import elementwise, gemm
from ridgeline.ops.mlp.kernels.elementwise import Finish
from ridgeline.ops.nvfp4.calls import GatedCall
from ridgeline.ops.nvfp4.kernels import gemm as packed
from ridgeline.runtime.dispatch import Operation, listed
from ridgeline.runtime.launch import VECTOR_BYTES
from ridgeline.runtime.layouts import flat_rows
from ridgeline.runtime.operands import Need, fitted
from ridgeline.runtime.plans import Implementation


def _unfused_hidden() -> Implementation:
    finish = elementwise.planned()

    def run(call: HiddenCall) -> list[Tensor]:
        x, gate, up = call.x, calls.gate_of(call), calls.up_of(call)
        if call.want_kept:
            kept = [library_gemm.linear(flat_rows(x), matrix) for matrix in (gate, up)]
            result = x.new_empty((*x.shape[:-1], len(gate.weight)))
            finish(Finish(kept[0], kept[1], call.activation, result))
            return [result, *kept]
        if both := library_gemm.stacked(gate, up):
            first, second = library_gemm.linear(x, both).tensor_split(2, -1)
            result = x.new_empty(first.shape)
        else:
            result = first = library_gemm.linear(x, gate)
            second = library_gemm.linear(x, up)
        finish(Finish(first, second, call.activation, result))
        return [result]

    return run


def plan_hidden(call: HiddenCall) -> Implementation:
    gate, up = calls.gate_of(call), calls.up_of(call)
    fusable = gate.is_packed and up.is_packed and not call.want_kept
    if fusable and (gated := packed.plan_linear(GatedCall._make(call[:-1]))):
        return lambda call: gated(GatedCall._make(call[:-1]))
    return _unfused_hidden() if gate.is_packed or up.is_packed else gemm.plan(call, _unfused_hidden())


def _unfused_down(call: DownCall) -> list[Tensor]:
    return [library_gemm.linear(call.x, calls.down_of(call))]


def plan_down(call: DownCall) -> Implementation:
    """The plan may only run straight after that of `plan_hidden`, since it reads its weights early."""
    return _unfused_down if calls.down_of(call).is_packed else gemm.plan(call, _unfused_down)


def _plan_gradient(call: GradientCall) -> Implementation:
    finish = elementwise.planned()

    def unfused(call: GradientCall) -> list[Tensor]:
        results = calls.gradient_results(call)
        dgate = library_gemm.pull_back(call.x, calls.down_of(call), results["dgate"])
        finish(Finish(dgate, None, call.activation, results.get("result"), call.gate, call.up, dgate, results["dup"]))
        return list(results.values())

    return unfused if calls.down_of(call).is_packed else gemm.plan(call, unfused)


HIDDEN = Operation(
    "mlp_hidden",
    HiddenCall,
    plan=lambda call, _: plan_hidden(call),
    portable=portable.hidden,
    allocate=listed(calls.hidden_results),
    plans_portable=True,
)
GRADIENT = Operation(
    "mlp_gradient",
    GradientCall,
    # Hooks on saved tensors may bring them back in any layout.
    plan=lambda call, _: fitted(call, dict.fromkeys(("gate", "up"), Need(VECTOR_BYTES)), _plan_gradient),
    portable=portable.gradient,
    allocate=listed(calls.gradient_results),
    plans_portable=True,
)
