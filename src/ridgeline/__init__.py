"""GPU kernels for long-context and 4-bit models.

The public names are those in `__all__` here, in `ridgeline.models`, in `ridgeline.nn`, in `ridgeline.nvfp4`, in
`ridgeline.generation`, in `ridgeline.distributed` and in the modules of `ridgeline.compat`.
"""

from ridgeline import _moved, compat, distributed, generation, models, nn, nvfp4
from ridgeline.integrations.patching import Report, accelerate, generation_fallback, restore
from ridgeline.ops.attention.api import rotary
from ridgeline.ops.hadamard.api import hadamard
from ridgeline.ops.hyena.api import fft_conv, hyena_fir, hyena_fir_step, hyena_modal, hyena_modal_step, modal_filter
from ridgeline.ops.mamba.api import causal_conv1d, causal_conv1d_step, selective_scan, selective_scan_step
from ridgeline.ops.mlp.api import gated_mlp
from ridgeline.ops.norm.api import gated_rms_norm, rms_norm
from ridgeline.ops.ssd.api import ssd, ssd_step
from ridgeline.runtime.dispatch import FallbackError, FallbackWarning

__version__ = "0.1.0"

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "Report",
    "accelerate",
    "causal_conv1d",
    "causal_conv1d_step",
    "compat",
    "distributed",
    "fft_conv",
    "gated_mlp",
    "gated_rms_norm",
    "generation",
    "generation_fallback",
    "hadamard",
    "hyena_fir",
    "hyena_fir_step",
    "hyena_modal",
    "hyena_modal_step",
    "modal_filter",
    "models",
    "nn",
    "nvfp4",
    "restore",
    "rms_norm",
    "rotary",
    "selective_scan",
    "selective_scan_step",
    "ssd",
    "ssd_step",
]

_moved.install()
