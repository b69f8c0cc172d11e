"""Run sequences of any lengths in bounded memory. Short ones share a batch, and a long one goes a layer at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ridgeline.models.evo2 import compression
from ridgeline.models.evo2.cache import Span
from ridgeline.models.evo2.model import AttentionBlock, Block, Network
from ridgeline.models.evo2.sdpa import attend
from ridgeline.models.evo2.tokens import as_tensor
from ridgeline.nn import NVFP4Linear, adapters, fp8, layers
from ridgeline.ops.mlp.low_rank import LowRank
from ridgeline.runtime.checks import integer

_SMALLEST_CHUNK, _CPU_CHUNK, _LARGEST_CHUNK = 2**8, 2**12, 2**14  # tokens. More would not speed the GEMMs up.
_FREE_SHARE = 8  # the residual stream of a long sequence needs most of the free memory
_LIVE_WIDTHS = 10  # the most of a block's activations that exist at once, in widths of the stream
_GROUP_BYTES = 2**30  # of q, k and v for a group of heads
T = TypeVar("T")
Progress = Callable[[float], None]  # hears how many more tokens are through the model, or as good as that


def unheard(*_: Any) -> None:
    pass


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def chunk_size(model: Network, chosen: int | None) -> int:
    """Return how many tokens pass through a block at once."""
    if chosen is not None:
        return integer("chunk_size", chosen, 1)
    if not (
        gpus := {block.device for block in model.blocks if isinstance(block, Block) and block.device.type == "cuda"}
    ):
        return _CPU_CHUNK
    fitting = min(map(free_bytes, gpus)) // _FREE_SHARE // (_LIVE_WIDTHS * model.embedding_layer.weight[0].nbytes)
    return 1 << min(max(fitting, _SMALLEST_CHUNK), _LARGEST_CHUNK).bit_length() - 1


def chunks(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _can_attend_ahead(block: Any) -> bool:
    """Whether the modules before the heads do nothing that their weights do not say."""
    if not isinstance(block, AttentionBlock):
        return False
    attention = block.inner_mha_cls
    layer, found = adapters.split(attention.Wqkv)
    modules = block, block.pre_norm, attention, attention.rotary_emb, layer
    if layers.is_hooked(*modules):
        return False
    if type(layer) is fp8.FP8Linear:
        return not (found and layer.rounds_input)
    return layer.rotation is None if type(layer) is NVFP4Linear else layers.matrices(layer) is not None


def _projection(block: Any, heads: slice, like: Tensor) -> Callable[[Tensor], Tensor]:
    """Return what takes the stream to q, k and v of these heads."""
    layer, found = adapters.split(block.inner_mha_cls.Wqkv)

    def own_rows(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (3, block.inner_mha_cls.heads, -1))[:, heads].flatten(0, 2)

    if fp8.rounds_input(layer):
        codes, scales = own_rows(layer.codes), own_rows(layer.scales)
        return lambda x: fp8.gemm(block.pre_norm(x, fp8=True), codes, scales)
    weight = own_rows(compression.dense(layer, like.dtype))
    found = [LowRank(A, own_rows(B)) for A, B in found]
    return lambda x: adapters.with_low_rank(partial(nn.functional.linear, weight=weight), found, block.pre_norm(x))


def _attend_ahead(block: Any, stream: Tensor, tokens: Tensor, size: int) -> Tensor:
    """Return the outputs of all heads, found a few heads at a time, so that all keys and values never exist at once."""
    attention, (_, length, width) = block.inner_mha_cls, stream.shape
    dim, attended = width // attention.heads, torch.empty_like(stream)
    for heads in chunks(attention.heads, max(_GROUP_BYTES // (3 * length * dim * stream.element_size()), 1)):
        project, count = _projection(block, heads, stream), heads.stop - heads.start
        qkv = stream.new_empty(1, length, 3 * count, dim)
        for part in chunks(length, size):
            qk, qkv[:, part, 2 * count :] = project(stream[:, part]).unflatten(2, (-1, dim)).split(2 * count, 2)
            qkv[:, part, : 2 * count] = attention.rotary_emb(qk, Span(tokens[:, part], part.start))
        attended.unflatten(2, (-1, dim))[:, :, heads] = attend(*qkv.chunk(3, 2))
        del qkv  # before the next group's is allocated
    return attended


def _update(block: Any, stream: Tensor, tokens: Tensor, size: int) -> None:
    """Take the stream through one block, in place."""
    attended = _attend_ahead(block, stream, tokens, size) if _can_attend_ahead(block) else None
    states: dict[int, Any] = {}
    for part in chunks(stream.shape[1], size):
        span = Span(
            tokens[:, part], part.start, states=states, attended=None if attended is None else attended[:, part]
        )
        stream[:, part] = block(stream[:, part], span)


def _layer_by_layer(model: Network, tokens: Tensor, size: int, depth: int | None, progress: Progress) -> Tensor:
    stream, blocks = model._embed(tokens), list(model.blocks)[:depth]
    share = tokens.shape[1] / (1 + len(blocks))  # the embedding has one too, since there may be no block
    progress(share)
    for block in blocks:
        if isinstance(block, Block):
            stream, tokens = stream.to(block.device), tokens.to(block.device)
        _update(block, stream, tokens, size)
        progress(share)
    return stream


def span_of(tokens: Tensor, lengths: list[int]) -> Span:
    """`tokens` holds sequences end to end. If their lengths are equal they become rows, which is faster."""
    if len(set(lengths)) == 1:
        return Span(tokens.view(len(lengths), -1))
    return Span(tokens, cu_seqlens=torch.tensor([0, *accumulate(lengths)], device=tokens.device), lengths=lengths)


def grouped(items: Iterable[T], length_of: Callable[[T], int], most: int) -> Iterator[tuple[int, list[T]]]:
    """Yield the items in order, in groups of at most so many tokens or of one item, as (tokens, group)."""
    total, group = 0, list[T]()
    for item in items:
        length = length_of(item)
        if group and total + length > most:
            yield total, group
            total, group = 0, []
        total += length
        group.append(item)
    if group:
        yield total, group


def batches(lengths: Sequence[int], size: int) -> Iterator[slice]:
    return (slice(group[0], group[-1] + 1) for _, group in grouped(range(len(lengths)), lengths.__getitem__, size))


def run(
    model: Network, sequences: Sequence[bytes], size: int, depth: int | None, progress: Progress
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Yield, batch by batch and in order, the sequences' lengths, their tokens and the stream after `depth` blocks.

    The last two hold the sequences end to end, as `(1, tokens)` and `(1, tokens, width)`.
    """
    every_length = [len(sequence) for sequence in sequences]
    for batch in batches(every_length, size):
        lengths, tokens = every_length[batch], as_tensor(b"".join(sequences[batch]), model.device)[None]
        if lengths[0] > size:
            stream = _layer_by_layer(model, tokens, size, depth, progress)
        else:
            stream = model._stream(span_of(tokens, lengths), depth).flatten(0, 1)[None]
            progress(sum(lengths))
        yield lengths, tokens, stream
        del stream
