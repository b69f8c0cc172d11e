"""Ridgeline's two mixers with the arguments and the caches of `mamba-ssm`'s."""

from __future__ import annotations

import math
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.compat.mamba_ssm.chunk_scans import NO_LIMIT, Rows
from ridgeline.compat.mamba_ssm.generation import InferenceParams
from ridgeline.compat.mamba_ssm.norms import RMSNormGated
from ridgeline.nn.mamba import MambaMixer, conv_filter, scan_arguments
from ridgeline.nn.mamba2 import Mamba2Mixer
from ridgeline.ops.mamba.api import causal_conv1d, selective_scan
from ridgeline.runtime.layouts import working_dtype


@torch.no_grad()
def _floor_steps(bias: Tensor, floor: float) -> None:
    if floor > 0:
        bias.clamp_(min=math.log(math.expm1(floor)))


def _mark(flag: str, *parameters: Tensor) -> None:
    """Training scripts look for these flags."""
    for parameter in parameters:
        setattr(parameter, flag, True)


class _Cached:
    """It stands before one of Ridgeline's mixers. Its convolution's state has one older step than that needs."""

    layer_idx: int | None

    def allocate_inference_cache(
        self: Any, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **_: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the convolution's and the scan's zero states. Without `dtype` the second is float32."""
        conv, scan = self.zero_state(batch_size)
        return conv.new_zeros((*conv.shape[:2], self.d_conv), dtype=dtype), scan.to(dtype)

    def step(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map a (batch, 1, d_model) token to the same shape and the two states, which are updated in place."""
        if hidden_states.dim() != 3 or hidden_states.shape[1] != 1:
            raise ValueError(f"hidden_states has shape {tuple(hidden_states.shape)}, expected (batch, 1, d_model)")
        wide = ssm_state.to(working_dtype(hidden_states))
        y = super().step(hidden_states[:, 0], (conv_state, wide))  # type: ignore[misc]
        return y[:, None], conv_state, ssm_state if wide is ssm_state else ssm_state.copy_(wide)

    def _get_states_from_cache(
        self, inference_params: InferenceParams, batch_size: int, initialize_states: bool = False
    ) -> tuple[Tensor, Tensor]:
        if self.layer_idx is None:
            raise ValueError("inference_params holds states by layer_idx, and this mixer was made without one")
        states = inference_params.key_value_memory_dict
        if self.layer_idx not in states:
            states[self.layer_idx] = self.allocate_inference_cache(batch_size, inference_params.max_seqlen)
        conv, scan = states[self.layer_idx]
        return (conv.zero_(), scan.zero_()) if initialize_states else (conv, scan)

    def _mixed(self, x: Tensor, params: InferenceParams | None, cu_seqlens: Tensor | None = None) -> Tensor:
        forward = partial(super().forward, cu_seqlens=cu_seqlens)  # type: ignore[misc]
        if params is None:
            return forward(x)
        conv, scan = self._get_states_from_cache(params, len(x) if cu_seqlens is None else len(cu_seqlens) - 1)
        if params.seqlen_offset > 0 and x.shape[1] == 1 and cu_seqlens is None:
            return self.step(x, conv, scan)[0]
        initial = (conv[..., 1:].clone(), scan.clone()) if params.seqlen_offset > 0 else None
        y, final = forward(x, initial_state=initial, return_final_state=True)
        for cached, new in zip((conv[..., 1:], scan), final, strict=True):
            if cached.shape != new.shape:
                raise ValueError(f"the cache holds states of shape {tuple(cached.shape)}, expected {tuple(new.shape)}")
            cached.copy_(new.detach())
        return y


class Mamba(_Cached, MambaMixer):  # type: ignore[misc]
    """`nn.MambaMixer`. `use_fast_path` changes nothing.

    The last three arguments are those of Vision Mamba's copy of `mamba-ssm`.

    Args:
        bimamba_type: With "v2", a second convolution and scan run backwards in time, and the two are added.
        if_divide_out: Halve that sum.
        init_layer_scale: Scale the output's channels by a parameter `gamma`, which starts at this.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
        bimamba_type: str = "none",
        if_divide_out: bool = False,
        init_layer_scale: float | None = None,
    ) -> None:
        if dt_init not in ("random", "constant"):
            raise ValueError(f"dt_init is {dt_init!r}, expected 'random' or 'constant'")
        if bimamba_type not in ("none", "v2"):
            raise ValueError(f"bimamba_type is {bimamba_type!r}, and Ridgeline has only 'none' and 'v2'")
        sizes = d_model, d_state, d_conv, expand, dt_rank, dt_min, dt_max
        options = {"conv_bias": conv_bias, "bias": bias, "device": device, "dtype": dtype}
        super().__init__(*sizes, **options)
        self.expand, self.use_fast_path, self.layer_idx = expand, use_fast_path, layer_idx
        self.activation, self.act = "silu", nn.SiLU()
        self.bimamba_type, self.if_divide_out = bimamba_type, if_divide_out
        spread = dt_scale / math.sqrt(self.dt_rank)
        nn.init.uniform_(self.dt_proj.weight, spread if dt_init == "constant" else -spread, spread)
        _floor_steps(self.dt_proj.bias, dt_init_floor)
        _mark("_no_reinit", self.dt_proj.bias)
        _mark("_no_weight_decay", self.A_log, self.D)
        if bimamba_type == "v2":
            other = MambaMixer(*sizes, **options)
            self.A_b_log, self.D_b, self.conv1d_b, self.x_proj_b = other.A_log, other.D, other.conv1d, other.x_proj
            self.dt_proj_b = nn.Linear(self.dt_rank, self.d_inner, device=device, dtype=dtype)
            _mark("_no_weight_decay", self.A_b_log, self.D_b)
        scale = None if init_layer_scale is None else torch.full((d_model,), float(init_layer_scale), device=device)
        self.gamma = None if scale is None else nn.Parameter(scale)

    def forward(self, hidden_states: Tensor, inference_params: InferenceParams | None = None) -> Tensor:  # type: ignore[override]
        """Map (batch, length, d_model) to the same shape. With a `seqlen_offset` it goes on from the cache."""
        if self.bimamba_type == "none":
            y = self._mixed(hidden_states, inference_params)
        elif inference_params is None:
            y = self._both_ways(hidden_states)
        else:
            raise ValueError("a mixer that also runs backwards in time takes no inference_params")
        return y if self.gamma is None else y * self.gamma

    def _both_ways(self, hidden_states: Tensor) -> Tensor:
        def scanned(layers: Any, projected: Tensor) -> Tensor:
            x, z = projected.chunk(2, -1)
            x = causal_conv1d(x.mT, *conv_filter(layers), "silu").mT
            return selective_scan(*scan_arguments(layers, x, z)).mT

        backwards = SimpleNamespace(
            A_log=self.A_b_log, D=self.D_b, conv1d=self.conv1d_b, x_proj=self.x_proj_b, dt_proj=self.dt_proj_b
        )
        projected = self.in_proj(hidden_states)
        y = scanned(self, projected) + scanned(backwards, projected.flip(1)).flip(1)
        return self.out_proj(y / 2 if self.if_divide_out else y)


class Mamba2(_Cached, Mamba2Mixer):  # type: ignore[misc]
    """`nn.Mamba2Mixer`. `chunk_size` and `use_mem_eff_path` change nothing, and there is no tensor parallelism."""

    _NORM = RMSNormGated

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = NO_LIMIT,
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: Any = None,
        sequence_parallel: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if process_group is not None:
            raise NotImplementedError("Ridgeline's Mamba2 takes no process_group; see ridgeline.distributed")
        super().__init__(
            *(d_model, d_state, d_conv, expand, headdim, ngroups),
            d_ssm=d_ssm,
            D_has_hdim=D_has_hdim,
            rmsnorm=rmsnorm,
            norm_before_gate=norm_before_gate,
            A_init_range=A_init_range,
            dt_min=dt_min,
            dt_max=dt_max,
            dt_limit=dt_limit,
            conv_bias=conv_bias,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.expand, self.norm_before_gate, self.layer_idx = expand, norm_before_gate, layer_idx
        self.chunk_size, self.use_mem_eff_path, self.process_group = chunk_size, use_mem_eff_path, None
        self.activation, self.act = "silu", nn.SiLU()
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        _floor_steps(self.dt_bias, dt_init_floor)
        _mark("_no_weight_decay", self.dt_bias, self.A_log, self.D)

    def forward(  # type: ignore[override]
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> Tensor:
        """Map (batch, length, d_model), or with `seqlen` (batch * length, d_model), to the same shape.

        Either of `cu_seqlens` and `seq_idx` keeps packed sequences apart. The first is not read back from the GPU.
        """
        x = u if seqlen is None else u.unflatten(0, (-1, seqlen))
        rows = Rows(seq_idx if cu_seqlens is None else None, x)
        if rows.cu_seqlens is not None and inference_params is not None:
            raise ValueError("seq_idx with inference_params also needs cu_seqlens, which says whose states are kept")
        y = self._mixed(rows.joined(x), inference_params, rows.cu_seqlens if cu_seqlens is None else cu_seqlens)
        return rows.apart(y).reshape(u.shape)
