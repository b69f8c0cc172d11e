"""The same work on `mamba-ssm`'s and `causal-conv1d`'s extensions on a GPU, and on transformers' fallback elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ridgeline.bench.baselines import both_passes, optional
from ridgeline.bench.case import Baselines


def _extension_scan(extension: Any, passes: str, inputs: Sequence[Tensor], dy: Any) -> Callable[[], Any]:
    """Call the extension as `selective_scan_fn` does, which copies what is not time-contiguous."""

    def forward() -> tuple[list[Tensor], list[Tensor]]:
        arguments = [x.contiguous() for x in inputs]
        arguments[3:5] = [matrix[:, None] for matrix in arguments[3:5]]
        return arguments, extension.fwd(*arguments, True)

    def backward(arguments: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        ungated, chunk_states, _ = results
        return extension.bwd(*arguments, dy.contiguous(), chunk_states, ungated, None, True, False)

    if passes == "backward":
        return partial(backward, *forward())
    return forward if passes == "forward" else lambda: backward(*forward())


def scan(passes: str, inputs: Sequence[Tensor], dy: Tensor | None) -> Baselines:
    if inputs[0].is_cuda:
        extension = optional("selective_scan_cuda")
        return {"mamba-ssm": partial(_extension_scan, extension, passes, inputs, dy)} if extension else {}
    fallback = getattr(optional("transformers.models.mamba.modeling_mamba"), "mamba_selective_scan", None)
    if fallback is None or passes == "backward":
        return {}
    run = partial(fallback, delta_softplus=True)
    return {"transformers": lambda: partial(run, *inputs) if dy is None else partial(both_passes, run, inputs, dy)}


def conv(inputs: Sequence[Tensor], dy: Tensor | None) -> Baselines:
    package = optional("causal_conv1d.cpp_functions") if inputs[0].is_cuda else None
    if package is None:
        return {}
    if dy is None:
        run = partial(package.causal_conv1d_fwd_function, *inputs, None, None, None, True)
    else:
        run = partial(package.causal_conv1d_bwd_function, *inputs, dy, None, None, None, None, False, True)
    return {"causal-conv1d": lambda: run}
