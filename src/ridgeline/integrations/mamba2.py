"""transformers' six Mamba-2 mixers, which differ only in their norms and in Falcon-H1's multipliers."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from ridgeline.integrations.caches import LayerCache
from ridgeline.integrations.decisions import own_class_name
from ridgeline.nn import layers, mamba2_inner, mamba2_training
from ridgeline.nn.mamba import conv_filter, masked
from ridgeline.nn.mamba2_inner import GatedNorm, Inner
from ridgeline.ops.ssd.api import ssd, ssd_step
from ridgeline.runtime.layouts import working_dtype

# Each architecture's folder, the start of its classes' names, and its mixer's name.
ARCHITECTURES = [
    ("mamba2", "Mamba2", "Mixer"),
    ("bamba", "Bamba", "Mixer"),
    ("zamba2", "Zamba2", "MambaMixer"),
    ("falcon_h1", "FalconH1", "Mixer"),
    ("nemotron_h", "NemotronH", "Mamba2Mixer"),
    ("granitemoehybrid", "GraniteMoeHybrid", "MambaLayer"),
]


def classes(ending: str | None = None) -> list[str]:
    """Name each architecture's class with that ending, or its mixer."""
    return [
        f"transformers.models.{folder}.modeling_{folder}.{start}{ending or mixer}"
        for folder, start, mixer in ARCHITECTURES
    ]


MIXERS = classes()
_NORMS = {*classes("RMSNormGated"), "transformers.models.mamba2.modeling_mamba2.MambaRMSNormGated"}


def _norm(mixer: Any) -> Any:
    """Whether it has groups depends on the release, so that is read from the norm and not from the mixer."""
    if not getattr(mixer, "mamba_rms_norm", True):
        return None
    norm = mixer.norm
    if own_class_name(norm) not in _NORMS or layers.is_hooked(norm):
        return norm
    size = getattr(norm, "group_size", norm.weight.shape[0] // getattr(norm, "n_groups", 1))
    return GatedNorm(norm.weight, norm.variance_epsilon, size, getattr(norm, "norm_before_gate", False))


def inner(mixer: Any, A: Tensor | None = None) -> Inner:
    A = -mixer.A_log.to(working_dtype(mixer.A_log)).exp() if A is None else A
    least, most = mixer.time_step_limit
    return Inner(
        *conv_filter(mixer), mixer.dt_bias, A, mixer.D, mixer.head_dim, mixer.n_groups, (least, most), _norm(mixer)
    )


def _projected(mixer: Any, hidden_states: Tensor) -> Tensor:
    if "mup_vector" not in mixer._buffers:
        return mixer.in_proj(hidden_states)
    projected = mixer.in_proj(hidden_states * mixer.ssm_in_multiplier)
    return (projected * mixer.mup_vector).to(projected.dtype)


def mix_packed(mixer: Any, hidden_states: Tensor, cu_seqlens: Tensor) -> Tensor:
    projected = _projected(mixer, hidden_states.flatten(0, 1)[None])
    return mamba2_training.output(inner(mixer), projected, mixer.out_proj, cu_seqlens).reshape(hidden_states.shape)


def _scan(own: Inner, x: Tensor, dt: Tensor, steps: slice, state: Tensor | None, is_alone: bool) -> Any:
    """transformers gives a token that it takes on its own no limit on dt."""
    own = own._replace(dt_limit=None) if is_alone else own
    return own.scan(ssd, x[:, steps], dt[:, steps], initial_state=state, return_final_state=True)


def mix(mixer: Any, hidden_states: Tensor, cache: LayerCache | None, mask: Tensor | None) -> Tensor:
    own, projected = inner(mixer), _projected(mixer, masked(hidden_states, mask))
    if cache is None and mask is None:
        return mamba2_training.output(own, projected, mixer.out_proj)
    if cache is None:
        return mixer.out_proj(mamba2_inner.sequence(own, projected, padding_mask=mask)[0])
    _, z, x, dt = own.split(projected)
    x = masked(cache.convolve(mixer.conv1d, masked(x, mask), "silu"), mask)
    if cache.is_in_place and (state := cache.layer.recurrent_states[0]).dtype == working_dtype(x):
        y = own._replace(dt_limit=None).scan(ssd_step, x[:, 0], dt[:, 0], state=state)[:, None]
    else:
        y = cache.scan(partial(_scan, own, x, dt), time_axis=1)
    return mixer.out_proj(own.gated(y, z))
