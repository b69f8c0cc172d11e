"""Small cases that reach every kernel of a device, on each of its routes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeVar

import torch

from ridgeline.bench import experts, hadamard, hyena, mamba, mlp, norm, nvfp4, ssd, training, training_problems, untimed
from ridgeline.bench.case import Case, Instance
from ridgeline.ops.mamba import routes as scan_routes
from ridgeline.ops.mlp import routes as mlp_routes
from ridgeline.ops.nvfp4 import routes as nvfp4_routes
from ridgeline.runtime import device as devices
from ridgeline.runtime.device import Gpu

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
_ROWS = (1, 2, 9, 17, 33, 65, 129, 256, 512, 2048)
_Shape = TypeVar("_Shape")


class Check(NamedTuple):
    family: str
    name: str
    dtype: torch.dtype
    build: Callable[[torch.device], Instance]


# A case, or the name and the inputs of one in bf16.
_Cases = Iterator[Case | tuple[str, Callable[[torch.device], Instance]]]


def _one_of_each(shapes: Iterable[_Shape], route_of: Callable[[_Shape], Hashable]) -> list[_Shape]:
    """Return the first shape that takes each route."""
    found: dict[Hashable, _Shape] = {}
    for shape in shapes:
        found.setdefault(route_of(shape), shape)
    return list(found.values())


def _hyena(gpu: Gpu | None) -> _Cases:
    for taps in (7, 128, None):
        setting = hyena.Setting(taps, 256, 1001)
        yield from (hyena.filter_case(setting), hyena.block_case(setting))
        yield from (hyena.step_case(replace(setting, channels=channels, length=1)) for channels in (256, 1024))
        for kind in ("filter", "block"):
            trained = training_problems.Setting(kind, taps, 256, 1001)
            yield from (training.backward_case(trained), training.packed_case(trained, 5, both=False))
        yield from [hyena.block_case(replace(setting, channels=4096))] if gpu else []
    yield from (
        hyena.filter_case(hyena.Setting(128, 256, 1001, dtype=dtype, channel_last=True)) for dtype in (F16, F32)
    )
    yield from (hyena.filter_case(hyena.Setting(None, 16, 9001)), hyena.fft_case(hyena.Setting(7, 256, 1001)))
    for length in (500, 1000, 2000, 4000, 8000, 16000, *([300000] if gpu else [])):  # one for each size of window
        yield hyena.fft_case(hyena.Setting(None, 4, length))
    yield from (training.backward_case(training_problems.Setting("fft_conv", None, 4, n)) for n in (4000, 8000, 16000))
    yield hyena.modal_filter_case(hyena.Setting(None, 256, 1001))
    yield training.backward_case(training_problems.Setting("modal_filter", None, 256, 1001, F32))


def _scan_settings(gpu: Gpu, choose: Any) -> list[mamba.Setting]:
    matrix = scan_routes.MatrixKind("bf16", "TIME_CONTIGUOUS")

    def route_of(setting: mamba.Setting) -> Hashable:
        sizes = (setting.batch, setting.channels, setting.channels, setting.length, setting.batch, setting.states)
        route = choose(
            gpu, scan_routes.ScanFeatures("bf16", setting.states, matrix, matrix), scan_routes.ScanShape(*sizes)
        )
        return route.tiling, route.segments > 1

    sizes = [*product((1, 2, 4, 8, 16), [768], (33, 256, 512)), (1, 48, 4096)]
    return _one_of_each((mamba.Setting(*each) for each in sorted(sizes, key=lambda each: each[0] * each[2])), route_of)


def _mamba(gpu: Gpu | None) -> _Cases:
    odd = mamba.Setting(2, 100, 301)
    for passes, choose in (("forward", scan_routes.choose_forward), ("backward", scan_routes.choose_backward)):
        settings = [
            *(_scan_settings(gpu, choose) if gpu else []),
            replace(odd, channel_last=True),
            replace(odd, dtype=F32),
        ]
        yield from (mamba.scan_case(setting, passes) for setting in settings)
        yield from (mamba.conv_case(replace(odd, channel_last=last), passes) for last in (False, True))
    yield from mamba.step_cases(replace(odd, length=1))
    yield "conv, packed with states", untimed.packed_conv


def _ssd(gpu: Gpu | None) -> _Cases:
    for is_backward, name in ((False, "forward"), (True, "backward")):
        for length in (200, 2000) if gpu else (200,):  # the second is cut into segments
            yield (
                f"scan {name}, {length:,} steps",
                partial(ssd.scan_instance, ssd.Setting(1, length, 8, 2), is_backward),
            )
        yield f"gated_rms_norm {name}", partial(ssd.norm_instance, 131, 1920, is_backward)
    yield "step", untimed.ssd_step


def _mlp(gpu: Gpu | None) -> _Cases:
    settings = [mlp.Setting(9, 512, 1024)]
    if gpu:
        shapes = [mlp.Setting(rows, 1024, width) for width in (1024, 4096, 14336) for rows in _ROWS]
        choose = partial(mlp_routes.choose, gpu, mlp_routes.Mode.GATE_UP, itemsize=2, aligned=True)
        settings = _one_of_each(shapes, lambda each: choose(each.rows, each.intermediate, each.hidden))
    yield from map(mlp.inference_case, [*settings, mlp.Setting(9, 456, 283), mlp.Setting(9, 512, 1024, F32)])
    yield from (mlp.training_case(mlp.Setting(rows, 512, 2048)) for rows in ((9, 2048) if gpu else (9,)))
    yield from (mlp.packed_case(mlp.Setting(rows, 512, 1024)) for rows in (1, 9))


def _nvfp4(gpu: Gpu | None) -> _Cases:
    small = nvfp4.Setting(1024, 1024)
    shapes = [(small, 1), (small, 9)]
    if gpu:

        def route_of(shape: tuple[nvfp4.Setting, int]) -> Hashable:
            (outputs, inputs, *_), rows = shape
            route = nvfp4_routes.choose_linear(gpu, rows, outputs, inputs // nvfp4.BLOCK, 2)
            return replace(route, share=min(route.share, 1)) if isinstance(route, nvfp4_routes.GroupedGemm) else route

        shapes = _one_of_each(product([small, nvfp4.Setting(4096, 4096), nvfp4.Setting(14336, 2048)], _ROWS), route_of)
    shapes += [(small._replace(dtype=dtype), rows) for dtype in (F16, F32) for rows in (1, 9)]
    yield from (nvfp4.linear_case(*shape) for shape in [*shapes, (nvfp4.Setting(131, 1040), 1)])
    yield nvfp4.gemv_case(nvfp4.Setting(131, 1024, 3))
    yield from (case for dtype in (BF16, F32) for case in nvfp4.conversion_cases(small._replace(dtype=dtype)))
    sizes = experts.Sizes(8, 2, 256, 256, BF16)
    yield from ((f"experts, {tokens} tokens", partial(experts.instance, sizes, tokens)) for tokens in (2, 150))


def _hadamard(gpu: Gpu | None) -> _Cases:
    for size in (16, 128, 4096, 8192, 3072, 5120, 14336, 32768, 65536):
        yield hadamard.size_case(hadamard.Setting(BF16, 3 * max(size, 4096)), size, None)
    yield from (hadamard.size_case(hadamard.Setting(dtype, 2**14), 1024, None) for dtype in (F16, F32))
    setting = hadamard.Setting(BF16, 2**16)
    yield "signs, inverse", partial(hadamard.transform_instance, setting, width=896, signed=True, inverse=True)
    yield "quantize, rotation 32", partial(hadamard.rotated_instance, setting, rotation=32, has_scale=False)


def _norm(gpu: Gpu | None) -> _Cases:
    yield from norm.cases_of(norm.Setting(131, 1920))
    yield from [("to_fp8", untimed.to_fp8)] if gpu and gpu.architecture >= devices.ADA else []


def _decoding(gpu: Gpu | None) -> _Cases:
    yield from ((f"fused GEMV, {name}", partial(untimed.fused_gemv, name)) for name in ("dense", "nvfp4", "fp8"))
    yield from (("attention", untimed.attention), ("top-k of a router", untimed.top_k))
    yield "a Mamba mixer's step", untimed.mamba_step


_FAMILIES = (_hyena, _mamba, _ssd, _mlp, _nvfp4, _hadamard, _norm, _decoding)


def checks(device: torch.device) -> Iterator[Check]:
    gpu = None if devices.why_no_kernels(device) else devices.gpu(device)
    for cases in _FAMILIES:
        family = cases.__name__.lstrip("_")
        for case in cases(gpu):
            if isinstance(case, Case):
                sizes = ", ".join(f"{name} {size}" for name, size in case.shape.items())
                yield Check(
                    family, f"{case.name} ({sizes}; {str(case.dtype).removeprefix('torch.')})", case.dtype, case.build
                )
            else:
                yield Check(family, case[0], BF16, case[1])
