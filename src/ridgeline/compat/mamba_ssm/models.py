"""Blocks, and the language model made of them."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from ridgeline.compat.mamba_ssm.generation import GenerationMixin, InferenceParams
from ridgeline.compat.mamba_ssm.mixers import Mamba, Mamba2
from ridgeline.compat.mamba_ssm.norms import RMSNorm, layer_norm_fn
from ridgeline.integrations.mlp import activation_name
from ridgeline.io import checkpoints
from ridgeline.io.extras import require
from ridgeline.nn import layers
from ridgeline.ops.mlp import api as mlp
from ridgeline.ops.mlp.calls import ACTIVATIONS
from ridgeline.runtime.checks import integer

Factory = Callable[[int], nn.Module]
_WEIGHTS = "pytorch_model.bin"
_MIXERS = {"Mamba1": Mamba, "Mamba2": Mamba2}


class GatedMLP(nn.Module):
    """The first half of `fc1` is up, and the second the gate."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        hidden = math.ceil((hidden_features or 8 * in_features // 3) / multiple_of) * multiple_of
        self.fc1, self.activation = nn.Linear(in_features, 2 * hidden, bias, device, dtype), activation
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        found, name = layers.matrices(self.fc1, self.fc2), activation_name(self.activation)
        if found is None or name is None:
            up, gate = self.fc1(x).chunk(2, -1)
            return self.fc2(self.activation(gate) * up)
        halves = mlp.halves(found[0])
        return mlp.run(x, halves[1], halves[0], found[1], ACTIVATIONS.index(name), False)


def _add_and_norm(owner: Any, norm: Any, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    if owner.fused_add_norm:
        options = {"residual_in_fp32": owner.residual_in_fp32, "is_rms_norm": not isinstance(norm, nn.LayerNorm)}
        return layer_norm_fn(x, norm.weight, norm.bias, residual, eps=norm.eps, prenorm=True, **options)
    total = x if residual is None else x + residual
    return norm(total.to(norm.weight.dtype)), total.float() if owner.residual_in_fp32 else total


class Block(nn.Module):
    """Adds, normalises and mixes, and with an MLP does so twice. It returns the last result and the sum before it."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory,
        mlp_cls: Factory = nn.Identity,
        norm_cls: Factory = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm, self.mixer = norm_cls(dim), mixer_cls(dim)
        if mlp_cls is not nn.Identity:
            self.norm2 = norm_cls(dim)
        self.mlp = None if mlp_cls is nn.Identity else mlp_cls(dim)
        if fused_add_norm and not isinstance(self.norm, (nn.LayerNorm, RMSNorm)):
            raise TypeError(f"fused_add_norm needs a LayerNorm or this package's RMSNorm, got {type(self.norm)}")

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        x, residual = _add_and_norm(self, self.norm, hidden_states, residual)
        x = self.mixer(x, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is None:
            return x, residual
        x, residual = _add_and_norm(self, self.norm2, x, residual)
        return self.mlp(x), residual

    def allocate_inference_cache(self: Any, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)


class BlockWithoutMLP(Block):
    """The `Block` that `mamba-ssm` 1 has in `mamba_simple`."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory,
        norm_cls: Factory = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__(dim, mixer_cls, nn.Identity, norm_cls, fused_add_norm, residual_in_fp32)


def create_block(
    d_model: int,
    d_intermediate: int = 0,
    ssm_cfg: dict[str, Any] | None = None,
    attn_layer_idx: list[int] | None = None,
    attn_cfg: dict[str, Any] | None = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: int | None = None,
    device: Any = None,
    dtype: Any = None,
) -> Block:
    """`ssm_cfg` holds the mixer's arguments, and as `layer` either "Mamba1" or "Mamba2". There is no attention."""
    if layer_idx in (attn_layer_idx or ()):
        raise NotImplementedError(f"attn_layer_idx has layer {layer_idx}, and Ridgeline lacks mamba-ssm's attention")
    options, place = dict(ssm_cfg or {}), {"device": device, "dtype": dtype}
    if (kind := options.pop("layer", "Mamba1")) not in _MIXERS:
        raise ValueError(f"ssm_cfg has the layer {kind!r}, expected 'Mamba1' or 'Mamba2'")
    block: Any = Block(
        d_model,
        partial(_MIXERS[kind], layer_idx=layer_idx, **options, **place),
        partial(GatedMLP, hidden_features=d_intermediate, **place) if d_intermediate else nn.Identity,
        partial(RMSNorm if rms_norm else nn.LayerNorm, eps=norm_epsilon, **place),
        fused_add_norm,
        residual_in_fp32,
    )
    block.layer_idx = layer_idx
    return block


@torch.no_grad()
def init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """For `Module.apply`. What adds to the residual stream starts smaller, the more such layers there are."""
    if isinstance(module, nn.Embedding):
        module.weight.normal_(std=initializer_range)
    if isinstance(module, nn.Linear) and module.bias is not None and not getattr(module.bias, "_no_reinit", False):
        module.bias.zero_()
    for name, layer in module.named_children():
        if rescale_prenorm_residual and name in ("out_proj", "fc2") and isinstance(layer, nn.Linear):
            bound = (layer.in_features * n_layer * n_residuals_per_layer) ** -0.5
            layer.weight.uniform_(-bound, bound)


class MixerModel(nn.Module):
    """An embedding, blocks and a last norm."""

    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int = 0,
        vocab_size: int = 0,
        ssm_cfg: dict[str, Any] | None = None,
        attn_layer_idx: list[int] | None = None,
        attn_cfg: dict[str, Any] | None = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: dict[str, Any] | None = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.embedding = nn.Embedding(integer("vocab_size", vocab_size, 1), d_model, device=device, dtype=dtype)
        options = ssm_cfg, attn_layer_idx, attn_cfg, norm_epsilon, rms_norm, residual_in_fp32, fused_add_norm
        self.layers = nn.ModuleList(
            create_block(d_model, d_intermediate, *options, i, device, dtype) for i in range(n_layer)
        )
        self.norm_f = (RMSNorm if rms_norm else nn.LayerNorm)(d_model, eps=norm_epsilon, device=device, dtype=dtype)
        residuals = 2 if d_intermediate else 1
        self.apply(partial(init_weights, n_layer=n_layer, n_residuals_per_layer=residuals, **initializer_cfg or {}))

    def allocate_inference_cache(self: Any, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any) -> Any:
        caches = (layer.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs) for layer in self.layers)
        return dict(enumerate(caches))

    def forward(
        self, input_ids: Tensor, inference_params: InferenceParams | None = None, **mixer_kwargs: Any
    ) -> Tensor:
        x, residual = self.embedding(input_ids), None
        for layer in self.layers:
            x, residual = layer(x, residual, inference_params=inference_params, **mixer_kwargs)
        return _add_and_norm(self, self.norm_f, x, residual)[0]


@dataclass
class MambaConfig:
    """The content of a checkpoint's `config.json`. The defaults are those of the 2.8B Mamba."""

    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = field(default_factory=dict)
    attn_layer_idx: list[int] = field(default_factory=list)
    attn_cfg: dict[str, Any] = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


def _file(model_name: str | os.PathLike[str], name: str) -> Path:
    if Path(model_name).is_dir():
        return Path(model_name, name)
    return Path(require("huggingface_hub").hf_hub_download(os.fspath(model_name), name))


def load_config_hf(model_name: str | os.PathLike[str]) -> dict[str, Any]:
    """Read the configuration in a folder, or in a repository of the Hugging Face Hub."""
    return checkpoints.read_json(_file(model_name, checkpoints.CONFIG))


def load_state_dict_hf(model_name: str | os.PathLike[str], device: Any = None, dtype: Any = None) -> dict[str, Tensor]:
    """Read its `pytorch_model.bin`, which may hold only tensors."""
    stored = torch.load(_file(model_name, _WEIGHTS), "cpu", weights_only=True)
    return {name: tensor.to(device, dtype) for name, tensor in stored.items()}


class CausalLMOutput(NamedTuple):
    logits: Tensor


class MambaLMHeadModel(nn.Module, GenerationMixin):
    """A language model, which reads and writes the checkpoints of `mamba-ssm`."""

    def __init__(
        self, config: MambaConfig, initializer_cfg: dict[str, Any] | None = None, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.config, multiple = config, config.pad_vocab_size_multiple
        vocabulary = math.ceil(config.vocab_size / multiple) * multiple
        self.backbone = MixerModel(
            *(config.d_model, config.n_layer, config.d_intermediate, vocabulary),
            *(config.ssm_cfg, config.attn_layer_idx, config.attn_cfg),
            rms_norm=config.rms_norm,
            initializer_cfg=initializer_cfg,
            fused_add_norm=config.fused_add_norm,
            residual_in_fp32=config.residual_in_fp32,
            device=device,
            dtype=dtype,
        )
        self.lm_head = nn.Linear(config.d_model, vocabulary, False, device, dtype)
        if config.d_intermediate:  # mamba-ssm's model starts as if each layer added to the stream once
            self.apply(partial(init_weights, n_layer=config.n_layer, **initializer_cfg or {}))
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: Any = None, **kwargs: Any) -> Any:
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype, **kwargs)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: Any,
    ) -> CausalLMOutput:
        """As in `mamba-ssm`, `position_ids` mean nothing to it."""
        x = self.backbone(input_ids, inference_params=inference_params, **mixer_kwargs)
        return CausalLMOutput(self.lm_head(x[:, -num_last_tokens:] if num_last_tokens > 0 else x))

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name: str | os.PathLike[str], device: Any = None, dtype: Any = None, **kwargs: Any
    ) -> MambaLMHeadModel:
        model = cls(MambaConfig(**load_config_hf(pretrained_model_name)), device=device, dtype=dtype, **kwargs)
        model.load_state_dict(load_state_dict_hf(pretrained_model_name))
        return model

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        with checkpoints.replacing(Path(save_directory)) as folder:
            torch.save(self.state_dict(), folder / _WEIGHTS)
            (folder / checkpoints.CONFIG).write_text(json.dumps(vars(self.config), indent=2) + "\n")
