"""Causal attention on PyTorch's kernels, in the pieces that they are fastest on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

from ridgeline.runtime import device as devices
from ridgeline.runtime import torch_private
from ridgeline.runtime.dispatch import needs_gradients

# cuDNN is far faster than flash attention on Hopper, but plans anew for each length. That pays only for a long
# sequence, or for a round length, which will come again.
_LONG, _ROUND = 2**14, 2**10
_USUAL = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Under a causal mask CTAs have unequal work and drift apart, until each reads its keys from memory and not from L2.
# Unmasked they stay in step. So a long sequence goes in bands of queries, each of which is whole waves of CTAs.
_BAND_QUERIES_AN_SM = 512
_FEWEST_BANDS = 2


def _with_log_sum_exp(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> tuple[Tensor, Tensor]:
    y, log_sum_exp, *_ = torch_private.cudnn_attention(q, k, v, None, True, 0.0, is_causal)
    return y, log_sum_exp.view(*y.shape[:3], 1)


def _in_bands(q: Tensor, k: Tensor, v: Tensor, band: int) -> Tensor:
    """A band attends to its own keys under the mask and to earlier ones without it. Log-sum-exps merge the two."""
    y = q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)
    past = k.shape[2] - q.shape[2]
    for queries, target in zip(q.split(band, 2), y.split(band, 2), strict=True):
        own_keys = slice(past, past + queries.shape[2])
        own, own_weight = _with_log_sum_exp(queries, k[:, :, own_keys], v[:, :, own_keys], True)
        if past:
            earlier, earlier_weight = _with_log_sum_exp(queries, k[:, :, :past], v[:, :, :past], False)
            odds = own_weight - earlier_weight
            torch.addcmul(own * odds.sigmoid(), earlier, odds.neg().sigmoid(), out=target)
        else:
            target.copy_(own)
        past = own_keys.stop
    return y


def _band(q: Tensor, k: Tensor, v: Tensor) -> int | None:
    """Return the most queries of a band, or None if one call is better or cuDNN cannot give log-sum-exps here."""
    if torch_private.cudnn_attention is None or needs_gradients((q, k, v)) or not torch_private.is_eager():
        return None
    queries, band = q.shape[2], _BAND_QUERIES_AN_SM * devices.gpu(q.device).sm_count
    if queries < _ROUND or (queries == k.shape[2] and queries < _FEWEST_BANDS * band) or k.shape[2] == queries + 1:
        return None
    while queries % band == 1:  # cuDNN refuses a single key
        band -= 1
    return band if can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, False, False)) else None


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are (batch, length, heads, dim). The queries belong to the last of the keys."""
    queries, keys = q.shape[1], k.shape[1]
    suits_cudnn = q.is_cuda and (queries >= _LONG or queries % _ROUND == keys % _ROUND == 0)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if suits_cudnn and (band := _band(q, k, v)):
        return _in_bands(q, k, v, band).transpose(1, 2)
    options: dict[str, Any] = {"is_causal": queries == keys}
    if 1 < queries < keys:
        from torch.nn.attention.bias import causal_lower_right  # which imports the compiler, and that takes a second

        options["attn_mask"] = causal_lower_right(queries, keys)
    kernels = [SDPBackend.CUDNN_ATTENTION, *_USUAL] if suits_cudnn and queries == keys else _USUAL
    with sdpa_kernel(kernels, set_priority=True):
        return nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)
