"""vortex's `HyenaCascade` on the fused block. Modules are known by name, since importing vortex writes a file."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import conv1d, pad

from ridgeline.integrations.decisions import PatchDecision, known_base, own_class_name
from ridgeline.ops.hyena import checks
from ridgeline.ops.hyena.calls import BlockCall
from ridgeline.ops.hyena.operations import BLOCK
from ridgeline.runtime.checks import as_mask
from ridgeline.runtime.dispatch import autocast

_CASCADE = "vortex.model.model.HyenaCascade"
_WITHOUT_KERNELS = {"vortex.model.attention.MHA": "attention: Ridgeline has no kernel for it"}
# From this length on vortex stores taps with lag 0 first; below it, with lag 0 last.
_FFT_TAPS = 128


def inspect(module: nn.Module) -> PatchDecision | None:
    if reason := _WITHOUT_KERNELS.get(own_class_name(module)):
        return reason, None
    if not known_base(module, [_CASCADE]):
        return None
    if reason := _obstacle(module):
        return f"{type(module).__name__}: {reason}", None
    size = f"{module.fir_inner_filter_length} taps" if module.fir_inner_filter_length else f"{module.state_size} modes"
    return f"fused Hyena block, {size}", cascade_forward


def _obstacle(cascade: Any) -> str | None:
    if own_class_name(cascade) != _CASCADE:
        return "a subclass may compute something else"
    if getattr(cascade, "fir_fn", None) is not conv1d:
        return "use_flash_depthwise keeps its own copy of the short filter"
    if cascade.print_activations:
        return "print_activations needs intermediates that the fused block never stores"
    if not cascade.fir_inner_filter_length and cascade.long_fir_threshold is not None:
        return "long_fir_threshold truncates the filter"
    if not cascade.fir_inner_filter_length and cascade.h is not None:
        return "it holds a precomputed filter"
    return None


def _full_history(state: Tensor, taps: Tensor) -> Tensor:
    """After a short prompt vortex's own cache holds fewer steps than the filter needs."""
    missing = taps.shape[1] - 1 - state.shape[-1]
    return pad(state, (missing, 0)) if missing > 0 else state


def cascade_forward(
    cascade: Any, u: Tensor, inference_params: Any = None, padding_mask: Any = None, *args: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    """Take `HyenaCascade.forward`'s arguments, of which `args` and `kwargs` have no effect there either."""
    # vortex would drop a list or an array in silence.
    if padding_mask is not None and not isinstance(padding_mask, Tensor) and isinstance(padding_mask, Sized):
        raise TypeError(f"padding_mask must be a tensor, got {type(padding_mask).__name__}")
    taps = cascade.fir_inner_filter_length
    short = cascade.short_filter_weight.squeeze(1)
    inner, log_poles = (cascade.h.squeeze(1), None) if taps else (cascade.residues, cascade.log_poles.squeeze(2))
    mask = as_mask(padding_mask) if isinstance(padding_mask, Tensor) else None
    if mask is not None and mask.dim() == 2 and len(mask) == 1:
        mask = mask.expand(len(u), -1)

    short_state = state = None
    if inference_params is not None:
        layer, short_states = cascade.layer_idx, inference_params.fir_state_dict
        states = inference_params.fir_inner_state_dict if taps else inference_params.state_dict
        if layer in short_states:
            u = u[:, None] if u.dim() == 2 else u
            short_state = _full_history(short_states[layer], short)
            state = _full_history(states[layer], inner) if taps else states[layer]

    call = BlockCall(
        *(autocast(u), short, cascade.short_filter_bias, inner, log_poles, cascade.D),
        head_size=cascade.hidden_size_per_attention_head if cascade.column_split_hyena else cascade.hidden_size,
        interleaved=bool(cascade.config.get("interleave")),
        short_state=short_state,
        state=state,
        want_state=inference_params is not None,
        mask=mask,
        masks_input=False,  # the enclosing block does that
        flipped=bool(cascade.hyena_flip_x1x2),
        reverse=bool(taps) and taps < _FFT_TAPS,
    )
    y, *final = BLOCK(call, checks.block_sequence)
    if final:  # as in vortex, the cache gets new tensors, so a shallow copy of it is a snapshot
        short_states[layer], states[layer] = final
    return y, inference_params
