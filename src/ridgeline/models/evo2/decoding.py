"""Evo 2 token by token, for the generation loop: a Hyena block takes five launches, and so does an attention block."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline.generation import Decoder
from ridgeline.generation.step import KVCache, Norm, ResidualStream, destinations
from ridgeline.models.evo2 import passes
from ridgeline.models.evo2.cache import Evo2Cache, Span
from ridgeline.models.evo2.fp8 import TokenTable
from ridgeline.models.evo2.model import MLP, AttentionBlock, Block, Network
from ridgeline.models.evo2.model import Norm as NormModule
from ridgeline.models.evo2.tokens import as_tensor
from ridgeline.nn import HyenaMixer, NVFP4Linear, adapters, layers
from ridgeline.nn.fp8 import FP8Linear
from ridgeline.ops.mlp.calls import Matrix

_PLAIN_CLASSES = {nn.Linear, nn.Embedding, nn.ModuleList, HyenaMixer, NVFP4Linear, FP8Linear, adapters.Adapted}
_PLAIN_CLASSES |= {nn.ModuleDict, nn.ParameterDict, nn.Identity, nn.Dropout}  # the parts of peft's layers


class _Attention(KVCache):
    def __init__(self, model: Network, rows: int, capacity: int) -> None:
        heads, like = model.config.heads, model.embedding_layer.weight
        dim = model.config.width // heads
        super().__init__((rows, heads, capacity, dim), heads, like)
        self.cos, self.sin = like.new_empty(2, capacity, dim // 2)


def _allocate(model: Network, rows: int, capacity: int) -> list[Any]:
    blocks: Any = model.blocks
    return [
        _Attention(model, rows, capacity) if isinstance(block, AttentionBlock) else block.filter.zero_state(rows)
        for block in blocks
    ]


def _store_filters(state: list[Any], found: dict[int, Any], targets: list[Any]) -> None:
    for index, finals in found.items():
        for own, final in zip(state[index], finals, strict=True):
            for rows, each in zip(targets, final, strict=True):
                own[rows] = each


def _prefill_together(
    model: Network, state: list[Any], tokens: Tensor, lengths: list[int], targets: list[Any]
) -> Tensor:
    """Return the stream at each prompt's end. `tokens` holds them end to end."""

    def remember(index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        by_prompt = (x.unbind() if len(x) > 1 else x[0].split(lengths) for x in (k, v))
        for rows, keys, values in zip(targets, *by_prompt, strict=True):
            state[index].write(rows, 0, keys.transpose(0, 1), values.transpose(0, 1))
        return k, v

    span, filters = passes.span_of(tokens, lengths), {}  # type: ignore[var-annotated]
    span.states, span.remember = filters, remember
    stream = model._stream(span).flatten(0, 1)
    _store_filters(state, filters, targets)
    return torch.stack([stream[end - 1] for end in accumulate(lengths)])


def _prefill_in_chunks(model: Network, state: list[Any], tokens: Tensor, rows: Any, row: int, size: int) -> Tensor:
    """Return the stream at the end of one prompt. It fills `rows`, of which `row` is one."""

    def remember(part: slice, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        cache = state[index]
        cache.write(rows, part.start, k[0].transpose(0, 1), v[0].transpose(0, 1))
        return cache.keys[row, None, :, : part.stop].transpose(1, 2), cache.values[row, None, :, : part.stop].transpose(
            1, 2
        )

    filters: dict[int, Any] = {}
    for part in passes.chunks(tokens.shape[1], size):
        span = Span(tokens[:, part], part.start, states=filters, remember=partial(remember, part))
        last = model._stream(span)[:, -1].clone()
    _store_filters(state, filters, [rows])
    return last


def _prefill(size: int, model: Any, state: list[Any], prompts: list[list[int]], sources: list[int]) -> Tensor:
    lengths, targets, ends = [len(prompt) for prompt in prompts], destinations(sources, model.device), []
    tokens = as_tensor(b"".join(map(bytes, prompts)), model.device)[None]
    starts = [0, *accumulate(lengths)]
    for batch in passes.batches(lengths, size):
        own, first = tokens[:, starts[batch.start] : starts[batch.stop]], batch.start
        if lengths[first] > size:
            ends.append(_prefill_in_chunks(model, state, own, targets[first], sources.index(first), size))
        else:
            ends.append(_prefill_together(model, state, own, lengths[batch], targets[batch]))
    for block, cache in zip(model.blocks, state, strict=True):
        if isinstance(block, AttentionBlock):
            positions = torch.arange(len(cache.cos), device=model.device)
            cache.cos[:], cache.sin[:] = block.inner_mha_cls.rotary_emb.tables(positions, cache.cos.dtype)
    return model._logits(torch.cat(ends))


def _norm(module: Any) -> Norm:
    return Norm(module.scale, module.eps, eps_outside=True)


def _step(model: Any, state: list[Any], tokens: Tensor, positions: Tensor) -> Tensor:
    stream, layer = ResidualStream(model._embed(tokens)), layers.matrix_or_module
    for block, own in zip(model.blocks, state, strict=True):
        if isinstance(block.first_projection, TokenTable):
            z = nn.functional.embedding(tokens, block.projections.table)
        else:
            z = stream.project(_norm(block.pre_norm), layer(block.first_projection))[0]
        if isinstance(block, AttentionBlock):
            y = own.attend(*z.chunk(3, 1), positions, own.keys.shape[3] ** -0.5, cos=own.cos, sin=own.sin)
            stream.add_projection(y, layer(block.inner_mha_cls.out_proj))
        else:
            stream.add_projection(block.filter.step(z, own), layer(block.out_filter_dense))
        mlp = block.mlp
        stream.add_mlp(_norm(block.post_norm), [layer(mlp.l1), layer(mlp.l2), layer(mlp.l3)], mlp.activation)
    return stream.project(_norm(model.norm), Matrix(model.embedding_layer.weight))[0]


def _is_known(module: nn.Module) -> bool:
    kind = type(module)
    is_lora = adapters.is_peft(kind) and adapters.split(module)[0] is not module
    return is_lora or kind in _PLAIN_CLASSES or kind.__module__.startswith(__package__)


def is_plain(model: Network) -> bool:
    """Whether the model computes what `fused` does, which calls few of its modules, all on one device."""
    if not all(layers.is_plain(weight) and weight.device == model.device for weight in model.parameters()):
        return False
    read = [(block.pre_norm, block.post_norm, block.mlp) for block in model.blocks if isinstance(block, Block)]
    if [tuple(map(type, each)) for each in read] != [(NormModule, NormModule, MLP)] * len(model.blocks):
        return False
    return all((module is model or _is_known(module)) and not layers.has_hooks(module) for module in model.modules())


def fused(size: int) -> Decoder:
    """`size` is the most tokens of a prefill that pass through a block at once."""
    return Decoder(_allocate, partial(_prefill, size), _step)


def _allocate_caches(_model: Network, _rows: int, _capacity: int) -> list[Evo2Cache]:
    return []


def _prefill_caches(
    size: int, model: Network, state: list[Evo2Cache], prompts: list[list[int]], sources: list[int]
) -> Tensor:
    caches, ends = [Evo2Cache() for _ in prompts], []
    for cache, prompt in zip(caches, prompts, strict=True):
        for chunk in as_tensor(bytes(prompt), model.device)[None].split(size, 1):
            logits = Network.forward(model, chunk, cache=cache)
        ends.append(logits[:, -1])
    state[:] = [caches[source].fork() for source in sources]
    return torch.cat(ends)


def _step_caches(model: Network, state: list[Evo2Cache], tokens: Tensor, _positions: Tensor) -> Tensor:
    rows = zip(tokens[:, None, None], state, strict=True)
    return torch.cat([Network.forward(model, token, cache=cache)[:, -1] for token, cache in rows])


def by_modules(size: int) -> Decoder:
    """Return a decoder that calls every module, a row at a time, as hooks and adapters need. No graph can hold it."""
    return Decoder(_allocate_caches, partial(_prefill_caches, size), _step_caches)
