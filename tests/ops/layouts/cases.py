"""For each public operation, a function that draws a call of it. Every operand is drawn on its own."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.func import functional_call

import ridgeline
from ridgeline import nvfp4
from ridgeline.bench.untimed import mamba_step_call
from ridgeline.compat import vortex
from ridgeline.generation.step import Norm, ResidualStream
from ridgeline.nvfp4 import NVFP4Tensor
from ridgeline.ops.attention import api as attention
from ridgeline.ops.attention.calls import DecodeCall
from ridgeline.ops.mamba.mixer_step import STATES, MixerStepCall, mixer_step
from ridgeline.ops.mlp.calls import ACTIVATIONS, Matrix
from ridgeline.ops.mlp.experts import router
from ridgeline.ops.norm import api as norm
from tests.ops.nvfp4.common import E4M3, random_bytes

LENGTHS = (1, 5, 24, 63, 256, 301, 512, 1000, 1403, 2048, 4099, 9000)
CHANNELS = (1, 3, 8, 16, 24, 25, 32, 48, 64, 96, 130, 256)
BATCHES = (1, 1, 1, 2, 3, 11, 40)
ROWS = (1, 1, 2, 7, 8, 16, 17, 33, 64, 100, 130, 260, 520, 1024)
CASES = {}


class Case(NamedTuple):
    function: Callable  # takes the operands by name
    operands: dict  # tensors or None
    updated: tuple = ()  # those that the call overwrites
    frozen: tuple = ()  # those that are no real values with a gradient
    is_exact: bool = False  # no sum is taken, or the result is codes: a layout must not change a bit


def case(*names):
    """Register a function under each of the names, which it gets as its second argument if there are several."""

    def register(function):
        for name in names:
            CASES[name] = partial(function, name=name) if len(names) > 1 else function

    return register


def rates(draw, *shape):
    return draw.parameter(-torch.empty(shape).uniform_(math.log(0.01), math.log(10)).exp())


def filter_weights(draw, shape):
    return draw.parameter(torch.randn(shape) / shape[-1] ** 0.5)


def inner_filter(draw, channels, is_modal):
    """Return its operands, and the size of its state."""
    groups, skip = draw.divisor(channels), draw.optional(channels)
    if is_modal:
        modes = draw.one_of(5, 16, 16, 16, 20, 64)
        residues = filter_weights(draw, (groups, modes))
        return {"residues": residues, "log_poles": rates(draw, groups, modes), "skip": skip}, modes
    taps = draw.one_of(2, 7, 7, 30, 128, 128, 257, 300, 600)
    return {"taps": filter_weights(draw, (groups, taps)), "skip": skip}, taps - 1


def written_state(draw, *shape, is_recurrent):
    values = torch.randn(shape)
    return draw.laid_out(values, overlaps=False) if is_recurrent else draw.parameter(values, overlaps=False)


@case("hyena_fir", "hyena_modal")
def gated_filter(draw, name):
    length, channels, batch = draw.sizes(LENGTHS, CHANNELS, BATCHES)
    weights, size = inner_filter(draw, channels, name == "hyena_modal")
    operands = {stream: draw.activation(batch, channels, length) for stream in ("x1", "x2", "v")} | weights
    cu_seqlens, sequences = draw.boundaries(batch, length)
    operands |= {"cu_seqlens": cu_seqlens, "padding_mask": draw.mask(batch, length)}
    has_states = draw.flip(0.4)
    operands["initial_state"] = draw.optional(sequences, channels, size) if has_states else None
    function = partial(getattr(ridgeline, name), return_final_state=has_states and draw.flip(0.7))
    return Case(function, operands, frozen=("padding_mask",))


@case("hyena_fir_step", "hyena_modal_step")
def gated_filter_step(draw, name):
    is_modal, (channels, batch) = name == "hyena_modal_step", draw.sizes(CHANNELS, BATCHES, cost=16)
    weights, size = inner_filter(draw, channels, is_modal)
    operands = {stream: draw.activation(batch, channels) for stream in ("x1", "x2", "v")} | weights
    operands["state"] = written_state(draw, batch, channels, size, is_recurrent=is_modal)
    return Case(getattr(ridgeline, name), operands, updated=("state",))


class Stepping(ridgeline.nn.HyenaMixer):
    forward = ridgeline.nn.HyenaMixer.step


@case("HyenaMixer", "HyenaMixer.step")
def block(draw, name):
    is_step, is_modal = name != "HyenaMixer", draw.flip(0.4)
    length, channels, batch = draw.sizes((1,) if is_step else LENGTHS, CHANNELS, BATCHES, cost=2)
    weights, size = inner_filter(draw, channels, is_modal)
    short_taps, short_bias = draw.one_of((3, False), (3, False), (3, False), (4, True), (6, False))
    weights["short_weight"] = filter_weights(draw, (3 * channels, short_taps))
    weights["short_bias"] = draw.parameter(torch.randn(3 * channels)) if short_bias else None
    options = {"modes": size} if is_modal else {"taps": size + 1}
    options |= {"short_taps": short_taps, "short_bias": short_bias, "skip": weights["skip"] is not None}
    mixer = (Stepping if is_step else ridgeline.nn.HyenaMixer)(channels, **options, interleaved=draw.flip(0.8))
    weights = {key: value for key, value in weights.items() if value is not None}

    if is_step:
        short = written_state(draw, batch, 3 * channels, short_taps - 1, is_recurrent=False)
        states = {"short": short, "inner": written_state(draw, batch, channels, size, is_recurrent=is_modal)}
        return Case(
            lambda z, short, inner, **weights: functional_call(mixer, weights, (z, (short, inner))),
            {"z": draw.activation(batch, 3 * channels)} | states | weights,
            updated=tuple(states),
        )

    cu_seqlens, sequences = draw.boundaries(batch, length)
    z, has_states = draw.laid_out(torch.randn(batch, length, 3 * channels).to(draw.dtype)), draw.flip(0.3)
    shapes = {"short": (sequences, 3 * channels, short_taps - 1), "inner": (sequences, channels, size)}
    states = {key: draw.parameter(torch.randn(shape)) if has_states else None for key, shape in shapes.items()}

    def run(z, short, inner, cu_seqlens, padding_mask, **weights):
        keywords = {"cu_seqlens": cu_seqlens, "padding_mask": padding_mask, "return_final_state": has_states}
        return functional_call(mixer, weights, z, keywords | {"initial_state": (short, inner) if has_states else None})

    operands = {"z": z, "cu_seqlens": cu_seqlens, "padding_mask": draw.mask(batch, length)} | states | weights
    return Case(run, operands, frozen=("padding_mask",))


@case("modal_filter", "hcl_compute_filter")
def modal_filter(draw, name):
    modes = draw.one_of(5, 16, 17, 40)
    length, groups = draw.sizes((*LENGTHS, 70001), CHANNELS, cost=4)
    operands = {"residues": filter_weights(draw, (groups, modes)), "log_poles": rates(draw, groups, modes)}
    if name == "modal_filter":
        return Case(partial(ridgeline.modal_filter, length=length), operands)
    return Case(vortex.hcl_compute_filter, operands | {"t": draw.parameter(30 * torch.rand(length))})


@case("fft_conv", "fft_conv.split")
def fft_conv(draw, name):
    """Filters of more than 4,096 taps split their transforms, and those of more than 131,072 split them again."""
    is_split = name != "fft_conv"
    lengths = (4500, 8192, 12289, 20000, 33000, 70001, 140000, 250000) if is_split else (*LENGTHS, 20000)
    length, channels, batch = draw.sizes(lengths, CHANNELS, BATCHES)
    taps = draw.one_of(length, length, length + 9, *((4400,) if is_split else (1, 128, 1000)))
    operands = {"u": draw.activation(batch, channels, length), "skip": draw.optional(channels)}
    operands["h"] = filter_weights(draw, (draw.divisor(channels), taps))
    operands["gate"] = draw.activation(batch, channels, length) if draw.flip(0.8) else None
    return Case(ridgeline.fft_conv, operands)


@case("hcs_conv", "hcs_depthwise_conv")
def vortex_filter(draw, name):
    """These reach the kernels' reversed taps and their bias."""
    length, channels, batch = draw.sizes(LENGTHS, CHANNELS, BATCHES)
    operands = {"weight": filter_weights(draw, (draw.divisor(channels), 1, 7))}
    if name == "hcs_depthwise_conv":
        return Case(vortex.hcs_depthwise_conv, {"u": draw.activation(batch, channels, length)} | operands)
    streams = {stream: draw.activation(batch, channels, length) for stream in ("x1", "x2", "v")}
    operands |= {"bias": draw.optional(channels), "padding_mask": draw.mask(batch, length)}
    return Case(partial(vortex.hcs_conv, gated_bias=draw.flip()), streams | operands, frozen=("padding_mask",))


@case("selective_scan", "selective_scan_step")
def scan(draw, name):
    is_step, states = name == "selective_scan_step", draw.one_of(3, 16, 16, 16, 16, 40)
    length, channels, batch = draw.sizes((1,) if is_step else LENGTHS[:-2], CHANNELS, BATCHES, cost=4)
    time = () if is_step else (length,)

    def matrix():
        if not is_step and draw.flip(0.1):
            return draw.parameter(torch.randn(channels, states))
        groups = (draw.divisor(channels),) if draw.flip(0.2) else ()
        values = torch.randn(batch, *groups, states, *time)
        return draw.parameter(values) if draw.flip(0.2) else draw.activation(*values.shape)

    operands = {stream: draw.activation(batch, channels, *time) for stream in ("u", "delta", "z")}
    operands |= {"A": rates(draw, channels, states), "B": matrix(), "C": matrix(), "D": draw.optional(channels)}
    operands["delta_bias"] = draw.parameter(-3 * torch.rand(channels)) if draw.flip(0.8) else None
    if draw.flip(0.2):
        operands["z"] = None
    function = partial(getattr(ridgeline, name), delta_softplus=True)
    if is_step:
        state = written_state(draw, batch, channels, states, is_recurrent=True)
        return Case(function, operands | {"state": state}, updated=("state",))
    cu_seqlens, sequences = draw.boundaries(batch, length)
    operands |= {"cu_seqlens": cu_seqlens, "initial_state": draw.optional(sequences, channels, states)}
    return Case(partial(function, return_final_state=draw.flip()), operands)


@case("causal_conv1d", "causal_conv1d_step")
def conv(draw, name):
    is_step, taps = name == "causal_conv1d_step", draw.one_of(2, 3, 4, 4, 4, 9, 40)
    length, channels, batch = draw.sizes((1,) if is_step else LENGTHS, CHANNELS, BATCHES)
    operands = {"x": draw.activation(batch, channels) if is_step else draw.activation(batch, channels, length)}
    operands |= {"weight": filter_weights(draw, (channels, taps)), "bias": draw.optional(channels)}
    function = partial(getattr(ridgeline, name), activation=draw.one_of(None, "silu", "silu"))
    if is_step:
        state = written_state(draw, batch, channels, taps - 1 + draw.one_of(0, 1, 5), is_recurrent=False)
        return Case(function, operands | {"state": state}, updated=("state",))
    cu_seqlens, sequences = draw.boundaries(batch, length)
    state = draw.optional(sequences, channels, taps - 1) if draw.flip() else None
    operands |= {"cu_seqlens": cu_seqlens, "initial_state": state}
    return Case(partial(function, return_final_state=draw.flip()), operands)


def rows_of(draw, rows, width):
    """Return a matrix of activations, or the same rows under two leading axes."""
    first = draw.divisor(rows)
    shape = (rows, width) if draw.flip() else (first, rows // first, width)
    return draw.laid_out(torch.randn(shape).to(draw.dtype))


def block_scales(draw, shape, **options):
    """Return scales from 1/4 to 4."""
    return draw.laid_out(random_bytes(shape, 40, 72).view(draw.one_of(E4M3, torch.uint8)), **options)


def packed_parts(draw, name, outputs, width):
    """Return the parts of a 4-bit weight that about keeps the size of its input."""
    global_scale = (torch.rand(draw.one_of((), (1,), (outputs,), (outputs, 1))) + 0.5) / (5 * width**0.5)
    parts = (draw.laid_out(random_bytes((outputs, width // 2))), block_scales(draw, (outputs, width // 16)))
    return dict(zip(part_names(name), (*parts, draw.laid_out(global_scale)), strict=True))


def part_names(name):
    return f"{name}.codes", f"{name}.scales", f"{name}.global_scale"


def with_packed_weights(function, operands, names, **options):
    """Return the case of a function that takes an `NVFP4Tensor` under each of the names."""

    def run(**given):
        weights = {name: NVFP4Tensor(*[given.pop(part) for part in part_names(name)]) for name in names}
        return function(**given, **weights)

    return Case(run, operands, frozen=tuple(part for name in names for part in part_names(name)), **options)


@case("gated_mlp")
def gated_mlp(draw):
    widths = (16, 37, 64, 100, 128, 272, 512, 1040)
    (rows, hidden), (width,) = draw.sizes(ROWS, widths), draw.sizes(widths, cost=64)
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (draw.one_of(hidden, hidden, 24), width)}
    operands, packed, packed_share = {"x": rows_of(draw, rows, hidden)}, [], draw.one_of(0, 0, 0.5, 1)
    for layer, (outputs, inputs) in shapes.items():
        if inputs % 16 == 0 and draw.flip(packed_share):
            packed.append(f"w_{layer}")
            operands |= packed_parts(draw, packed[-1], outputs, inputs)
        else:
            operands[f"w_{layer}"] = draw.laid_out((torch.randn(outputs, inputs) / inputs**0.5).to(draw.dtype))
        operands[f"b_{layer}"] = draw.optional(outputs) if draw.flip() else None
    options = {"activation": draw.one_of("silu", "silu", *ACTIVATIONS), "recompute": draw.flip(0.3)}
    function = partial(ridgeline.gated_mlp, **options, chunk_rows=draw.one_of(None, None, 50))
    return with_packed_weights(function, operands, packed)


@case("linear")
def linear(draw):
    rows, width = draw.sizes(ROWS, (16, 80, 128, 512, 2064, 2304))
    (outputs,) = draw.sizes((1, 16, 37, 64, 139, 256, 1030), cost=width // 4)
    operands = {"x": rows_of(draw, rows, width), "bias": draw.optional(outputs)}
    return with_packed_weights(nvfp4.linear, operands | packed_parts(draw, "weight", outputs, width), ["weight"])


@case("experts")
def experts(draw):
    tokens, top_k, count = draw.one_of(1, 3, 40, 150), draw.one_of(1, 2, 5), draw.one_of(1, 3, 6)
    hidden, width, outputs = draw.one_of(16, 64, 256), draw.one_of(48, 64, 192), draw.one_of(21, 64, 264)
    operands = {"x": draw.activation(tokens, hidden), "weights": draw.parameter(torch.rand(tokens, top_k))}
    operands["indices"] = draw.laid_out(
        torch.randint(count, (tokens, top_k), dtype=draw.one_of(torch.int32, torch.int64))
    )
    operands["residual"] = draw.optional(tokens, outputs)
    shapes = {"w_up": (width, hidden), "w_down": (outputs, width)} | (
        {"w_gate": (width, hidden)} if draw.flip(0.7) else {}
    )
    for name, (rows, inputs) in shapes.items():
        global_scale = (torch.rand(draw.one_of((), (count, rows), (count, rows, 1))) + 0.5) / (5 * inputs**0.5)
        parts = draw.laid_out(random_bytes((count, rows, inputs // 2))), block_scales(draw, (count, rows, inputs // 16))
        operands |= zip(part_names(name), (*parts, draw.laid_out(global_scale)), strict=True)
    return with_packed_weights(partial(nvfp4.experts, w_gate=None), operands, list(shapes))


@case("a step's router")
def step_router(draw):
    """Its shares alone, since equal logits may come in any order."""
    logits, renormalises = draw.activation(draw.one_of(1, 5), draw.one_of(3, 64, 130)), draw.flip()
    return Case(lambda logits: router.top_k(logits, 3, renormalises)[0], {"logits": logits}, frozen=("logits",))


@case("dequantize")
def dequantize(draw):
    operands = packed_parts(draw, "weight", *draw.sizes(ROWS, (16, 80, 128, 2064)))
    return with_packed_weights(partial(nvfp4.dequantize, dtype=draw.dtype), operands, ["weight"], is_exact=True)


@case("gemv")
def gemv(draw):
    width, outputs, matrices = draw.sizes((16, 80, 256, 2064), (1, 16, 63, 130), (1, 2, 5))

    def operand(rows, columns, low, high):
        values = random_bytes((matrices, rows, columns), low, high)
        return draw.laid_out(values).permute(1, 2, 0)

    operands, vector_rows = {}, draw.one_of(1, 3)
    for codes, scales, rows in (("a", "sfa", outputs), ("b", "sfb", vector_rows)):
        operands |= {codes: operand(rows, width // 2, 0, 256), scales: operand(rows, width // 16, 32, 56).view(E4M3)}
    if draw.flip():
        operands["out"] = draw.laid_out(torch.zeros(outputs, 1, matrices, dtype=torch.float16), overlaps=False)
    return Case(nvfp4.gemv, operands, updated=("out",) if "out" in operands else (), frozen=tuple(operands))


def signs(draw, count):
    return draw.laid_out((2 * torch.randint(2, (count,)) - 1).to(draw.one_of(torch.int8, torch.int64, draw.dtype)))


@case("quantize")
def quantize(draw):
    rows, width = draw.sizes(ROWS, (16, 80, 128, 384, 2304))
    rotation = draw.one_of(None, *(size for size in (16, 32, 48, 64, 128) if width % size == 0))
    operands = {"w": rows_of(draw, rows, width)}
    scale = (torch.rand(draw.one_of((), operands["w"].shape[:-1])) + 0.5) / 500
    operands["global_scale"] = draw.laid_out(scale) if draw.flip() else None
    operands["signs"] = signs(draw, draw.one_of(rotation, width)) if rotation and draw.flip() else None
    options = {"search": draw.flip(), "rotation": rotation}

    def run(**given):
        found = nvfp4.quantize(**given, **options)
        return found.codes, found.scales.view(torch.uint8), found.global_scale

    return Case(run, operands, frozen=tuple(operands), is_exact=True)


@case("swizzle_scales", "unswizzle_scales")
def swizzle(draw, name):
    rows, columns = draw.sizes(ROWS, (1, 4, 7, 130))
    if name == "swizzle_scales":
        function, operands = nvfp4.swizzle_scales, {"scales": block_scales(draw, (rows, columns))}
    else:
        function = partial(nvfp4.unswizzle_scales, rows=rows, columns=columns)
        operands = {"swizzled": block_scales(draw, (rows + -rows % 128, columns + -columns % 4))}
    return Case(function, operands, frozen=tuple(operands), is_exact=True)


@case("hadamard")
def hadamard(draw):
    sizes = (1, 2, 16, 20, 48, 56, 128, 1024, 1280, 4096, 14336, 32768, 57344, 2**17)
    size, rows, blocks = draw.sizes(sizes, ROWS, (1, 1, 3))
    operands = {"x": rows_of(draw, rows, size * blocks)}
    operands["signs"] = signs(draw, draw.one_of(size, size * blocks)) if draw.flip() else None
    options = {"scale": draw.one_of(None, 0.5 / size**0.5), "block_size": size, "inverse": draw.flip()}
    return Case(partial(ridgeline.hadamard, **options), operands, frozen=("signs",))


@case("rms_norm")
def rms_norm(draw):
    width, rows = draw.sizes((3, 16, 100, 128, 1000, 1920, 4099, 8200), ROWS)
    x, stream = rows_of(draw, rows, width), draw.one_of(draw.dtype, torch.float32)
    residual = draw.laid_out(torch.randn(x.shape).to(stream)) if draw.flip() else None
    function = partial(ridgeline.rms_norm, eps=draw.one_of(1e-6, 0.3), eps_outside=draw.flip())
    return Case(function, {"x": x, "weight": draw.optional(width), "residual": residual})


@case("gated_rms_norm")
def gated_rms_norm(draw):
    size, groups, rows = draw.sizes((3, 16, 100, 1920), (1, 1, 3), ROWS)
    x = rows_of(draw, rows, groups * size)
    operands = {"x": x, "z": draw.laid_out(torch.randn(x.shape).to(draw.dtype))}
    function = partial(ridgeline.gated_rms_norm, eps=0.01, group_size=size, norm_before_gate=draw.flip())
    return Case(function, operands | {"weight": draw.parameter(torch.randn(groups * size))})


@case("ssd", "ssd_step")
def ssd(draw, name):
    channels, states, heads, length, batch = draw.sizes((5, 16, 72), (8, 64, 72), (1, 4, 6), LENGTHS[:9], BATCHES)
    rows, groups = (batch, length) if name == "ssd" else (batch,), draw.divisor(heads)
    shapes = {"x": (heads, channels), "dt": (heads,), "B": (groups, states), "C": (groups, states)}
    shapes |= {"z": shapes["x"]} if draw.flip() else {}
    operands = {key: draw.laid_out(torch.randn(*rows, *shape).to(draw.dtype)) for key, shape in shapes.items()}
    operands |= {"A": rates(draw, heads), "D": draw.optional(*shapes["x"][: draw.one_of(1, 2)])}
    operands["dt_bias"], size = draw.optional(heads), (batch, heads, channels, states)
    if name == "ssd_step":
        operands["state"] = written_state(draw, *size, is_recurrent=True)
        return Case(partial(ridgeline.ssd_step, dt_softplus=True), operands, updated=("state",))
    function = partial(ridgeline.ssd, dt_softplus=True, return_final_state=draw.flip())
    return Case(function, operands | {"initial_state": draw.optional(*size)})


@case("to_fp8", "rms_norm_fp8")
def to_fp8(draw, name):
    width, rows = draw.sizes((16, 128, 1008, 1920, 8208), ROWS)
    operands = {"x": rows_of(draw, rows, width)}
    other = draw.laid_out(torch.randn(operands["x"].shape).to(draw.dtype)) if draw.flip() else None
    operands |= {"factor": other} if name == "to_fp8" else {"weight": draw.optional(width), "residual": other}

    def run(**given):
        found = getattr(norm, name)(**given)
        rounded, *h = (found,) if isinstance(found, norm.FP8Rows) else found
        return rounded.codes.view(torch.uint8), rounded.scales, *h

    return Case(run, operands, frozen=tuple(operands), is_exact=True)


@case("a Mamba mixer's step")
def mamba_mixer_step(draw):
    """It takes 16 bits, and the projections only as a model holds them."""
    dtype = torch.bfloat16 if draw.dtype == torch.float32 else draw.dtype
    operands = mamba_step_call("cpu", draw.one_of(1, 3), 512, draw.one_of(16, 48), dtype)._asdict()
    for name, values in operands.items():
        if name in ("x_weight", "dt_weight"):
            operands[name] = values.to(draw.device)
        elif name in ("x", "z", *STATES):
            operands[name] = draw.laid_out(values, overlaps=name not in STATES)
        else:
            operands[name] = draw.parameter(values)
    draw.dtype = dtype  # which sets the tolerance
    return Case(lambda **given: mixer_step(MixerStepCall(**given)), operands, STATES, tuple(operands))


@case("rotary")
def rotary(draw):
    dim, heads, length, batch = draw.sizes((2, 20, 32, 128), (1, 2, 5), LENGTHS, BATCHES)
    tables = {name: torch.randn(*draw.one_of((), (batch,)), length, dim // 2) for name in ("cos", "sin")}
    x = draw.laid_out(torch.randn(batch, length, heads, dim).to(draw.dtype))
    return Case(ridgeline.rotary, {"x": x} | {name: draw.parameter(table) for name, table in tables.items()})


@case("HyenaMixer, short and wide")
def short_block(draw):
    """Evo 2's form, which has a backward kernel of its own in 16 bits."""
    mixer = ridgeline.nn.HyenaMixer(64, taps=draw.one_of(2, 7), groups=4, skip=draw.flip())
    operands = {name: draw.parameter(weight.detach()) for name, weight in mixer.named_parameters()}
    batch, length = draw.one_of(1, 2), draw.one_of(64, 71, 150)
    z = draw.laid_out(torch.randn(batch, length, 3 * 64).to(draw.dtype))

    def run(z, cu_seqlens, **weights):
        return functional_call(mixer, weights, z, {"cu_seqlens": cu_seqlens})

    return Case(run, {"z": z, "cu_seqlens": draw.boundaries(batch, length)[0]} | operands)


@case("HyenaMixer.step of a batch")
def batched_step(draw):
    """Evo 2's form, in the dtypes that its own kernel takes."""
    is_modal, channels, batch = draw.flip(), draw.one_of(64, 128), 17
    size, inner = (16, torch.float32) if is_modal else (draw.one_of(7, 128), draw.dtype)
    mixer = Stepping(channels, **{"modes" if is_modal else "taps": size}, groups=4, dtype=draw.dtype)
    operands = {name: draw.laid_out(weight.detach()) for name, weight in mixer.named_parameters()}
    states = torch.randn(batch, 3 * channels, 2).to(draw.dtype), torch.randn(batch, channels, size - (not is_modal))
    operands |= {
        "short": draw.laid_out(states[0], overlaps=False),
        "inner": draw.laid_out(states[1].to(inner), overlaps=False),
    }

    def run(z, short, inner, **weights):
        return functional_call(mixer, weights, (z, (short, inner)))

    return Case(run, operands | {"z": draw.activation(batch, 3 * channels)}, updated=("short", "inner"))


def after_all_kernels(function):
    """A step's kernels read their weights and caches early."""

    def run(**operands):
        if next(iter(operands.values())).is_cuda:
            torch.cuda.synchronize()
        return function(**operands)

    return run


@case("a step's projection")
def step_projection(draw):
    inputs, outputs, rows = draw.one_of(20, 64, 72, 1088), draw.one_of(5, 16, 75), draw.one_of(1, 1, 2, 4, 17)
    shapes = {"x": (rows, inputs), "norm": (inputs,), "first": (outputs, inputs), "second": (inputs, outputs)}
    operands = {
        name: torch.randn(shape) / (shape[-1] ** 0.5 if name in ("first", "second") else 1)
        for name, shape in shapes.items()
    }
    operands = {name: draw.laid_out(x.to(draw.dtype)) for name, x in (operands | {"bias": torch.randn(inputs)}).items()}

    def run(x, norm, first, second, bias):
        stream = ResidualStream(x)
        hidden = stream.project(Norm(norm, 1e-6), Matrix(first))[0]
        stream.add_projection(hidden, Matrix(second, bias=bias))
        return hidden, stream.normed(Norm(norm, 1e-6))

    return Case(after_all_kernels(run), operands, frozen=tuple(operands))


@case("decode attention")
def decode_attention(draw):
    rows, key_heads, group, dim = draw.one_of(1, 3), draw.one_of(1, 2), draw.one_of(1, 3), draw.one_of(16, 128)
    capacity = draw.one_of(5, 300)
    operands = {name: draw.activation(rows, key_heads * (group if name == "q" else 1), dim) for name in "qkv"}
    operands |= {
        name: torch.randn(rows, key_heads, capacity, dim).to(draw.device, draw.dtype) for name in ("keys", "values")
    }
    operands["counters"] = draw.laid_out(torch.zeros(rows * key_heads * group, dtype=torch.int32), overlaps=False)
    operands["positions"] = draw.laid_out(torch.randint(capacity, (rows,)))
    operands |= {name: draw.parameter(torch.rand(capacity, dim // 4)) for name in ("cos", "sin")}
    operands |= {"q_norm": draw.optional(dim), "k_norm": draw.optional(dim)}

    def run(**given):
        return attention.decode(DecodeCall(**given, scale=0.5 / dim**0.5, eps=1e-6))

    return Case(after_all_kernels(run), operands, updated=("keys", "values"), frozen=tuple(operands))
