"""`quantize_model` with calibration, on a Llama of the 8B size with random weights and tokens."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ridgeline.bench import baselines, generation
from ridgeline.bench.jobs import GIB, Contender, Job, Prepared, weight_bytes
from ridgeline.ops.nvfp4.api import linear, quantize
from ridgeline.quantization.quantizing import METHODS, quantize_model

_LAYER = "model.layers.1.self_attn.o_proj"


def _prepare(device: torch.device, method: str, batches: int, length: int) -> Prepared:
    model = generation.random_model(device, "Llama")
    tokens = torch.randint(model.config.vocab_size, (batches, 1, length), device=device)
    layer, inputs = model.get_submodule(_LAYER), []
    with layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].float())):
        model.base_model(tokens[0])
    dense = layer.weight.detach().clone()

    def errors(_: Any) -> dict[str, tuple[float, float]]:
        exact = inputs[0] @ dense.float().T
        own, plain = ((linear(inputs[0], w) - exact).norm() for w in (layer.weight, quantize(dense, search=True)))
        return {"a layer's error, over that without calibration": (float(own / plain), 1.02)}

    run = partial(quantize_model, model, calibration=list(tokens), method=method)
    return Prepared(Contender(run, weight_bytes(model)), errors, {})


def jobs(device: torch.device, quick: bool) -> Iterator[Job]:
    on_gpu = device.type == "cuda"
    batches, length = (128, 512) if on_gpu else (4, 128)
    for method in () if quick or baselines.optional("transformers") is None else METHODS:
        yield Job(
            f"{method}, {batches} x {length}",
            "8b" if on_gpu else "tiny",
            partial(_prepare, device, method, batches, length),
            {"time_s": 300, "peak_bytes": 24.0 * GIB} if on_gpu else {},
            is_long=True,
        )
