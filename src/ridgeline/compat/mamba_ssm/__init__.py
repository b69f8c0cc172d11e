"""The functions and modules of `mamba-ssm`, with its arguments and `state_dict` keys. It need not be installed.

Unlike its own, these run on any device and give the same gradients on every run. `compat.install` puts each where
that package has it.
"""

from ridgeline.compat.mamba_ssm.chunk_scans import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from ridgeline.compat.mamba_ssm.generation import GenerationMixin, InferenceParams
from ridgeline.compat.mamba_ssm.mixers import Mamba, Mamba2
from ridgeline.compat.mamba_ssm.models import (
    Block,
    GatedMLP,
    MambaConfig,
    MambaLMHeadModel,
    MixerModel,
    create_block,
    load_config_hf,
    load_state_dict_hf,
)
from ridgeline.compat.mamba_ssm.norms import (
    LayerNormGated,
    RMSNorm,
    RMSNormGated,
    layer_norm_fn,
    layernorm_fn,
    rms_norm_fn,
    rmsnorm_fn,
)
from ridgeline.compat.mamba_ssm.scans import (
    mamba_inner_fn,
    mamba_inner_fn_no_out_proj,
    selective_scan_fn,
    selective_state_update,
)

__all__ = [
    "Block",
    "GatedMLP",
    "GenerationMixin",
    "InferenceParams",
    "LayerNormGated",
    "Mamba",
    "Mamba2",
    "MambaConfig",
    "MambaLMHeadModel",
    "MixerModel",
    "RMSNorm",
    "RMSNormGated",
    "create_block",
    "layer_norm_fn",
    "layernorm_fn",
    "load_config_hf",
    "load_state_dict_hf",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_inner_fn_no_out_proj",
    "mamba_split_conv1d_scan_combined",
    "rms_norm_fn",
    "rmsnorm_fn",
    "selective_scan_fn",
    "selective_state_update",
]
