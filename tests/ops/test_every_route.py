"""Launch every route once on small, ragged input, for compute-sanitizer: see `make memcheck` and `make racecheck`.

Other tests check the values. Here new memory is NaN, so that a finite result has been written whole.
"""

from dataclasses import replace
from functools import partial
from itertools import cycle, product
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import ridgeline
from ridgeline import nvfp4
from ridgeline.bench.training import _Mirror
from ridgeline.bench.untimed import mamba_step_call
from ridgeline.ops.attention import api as attention_api
from ridgeline.ops.hadamard import matrices
from ridgeline.ops.hyena import backward_routes, fft_routes
from ridgeline.ops.hyena import routes as hyena_routes
from ridgeline.ops.hyena.fft_routes import FftRoute
from ridgeline.ops.hyena.kernels import filters
from ridgeline.ops.mamba import routes as scan_routes
from ridgeline.ops.mamba.mixer_step import mixer_step
from ridgeline.ops.mamba.routes import ScanRoute, ScanShape, Tiling
from ridgeline.ops.mlp import api as mlp_api
from ridgeline.ops.mlp import routes as mlp_routes
from ridgeline.ops.mlp.calls import UNGATED, GemvCall
from ridgeline.ops.mlp.experts import router
from ridgeline.ops.mlp.routes import Mode
from ridgeline.ops.norm import api as norm
from ridgeline.ops.nvfp4 import routes as nvfp4_routes
from tests.common import GPUS, LAYOUTS, forget_plans, is_hopper, launched_sources, sequence
from tests.ops.attention.test_decode import make as decode_call
from tests.ops.hyena.common import Filter, make_mixer, streams
from tests.ops.mamba.common import conv_inputs, force, scan_inputs, without
from tests.ops.mamba.variants import scan_features
from tests.ops.mlp import test_experts
from tests.ops.mlp import variants as mlp_variants
from tests.ops.mlp.common import operands
from tests.ops.mlp.test_fused_gemv import layer as gemv_layer
from tests.ops.nvfp4 import variants as nvfp4_variants
from tests.ops.nvfp4.common import gemv_operands, random_weight
from tests.ops.ssd import common as ssd_common

HOPPER = GPUS[2]
BF16, F32 = DTYPES = torch.bfloat16, torch.float32
KINDS = ("fir7", "fir128", "modal16")
BOUNDS = [0, 0, 301, 302, 1000, 1403]
CALLS = []


def route(*axes):
    """Register a function of a monkeypatch, a device and a value from each axis. It returns its results."""

    def register(function):
        for values in product(*axes):
            name = "-".join([function.__name__, *map(str, values)]).replace(" ", "")
            CALLS.append(pytest.param(lambda patch, device, values=values: function(patch, device, *values), id=name))

    return register


def both_passes(function, *leaves):
    results = tree_leaves(function(*[leaf.requires_grad_() for leaf in leaves]))
    return results, torch.autograd.grad(results, leaves, [result.detach() for result in results])


@route(KINDS, DTYPES, ("time_contiguous", "channel_last", "block"), (1, 3))
def hyena(patch, device, kind, dtype, form, parts):
    """Whole and in parts; with states, and packed without; at widths that are whole vectors and not."""
    choose, choose_backward = hyena_routes.choose, backward_routes.choose
    patch.setattr(hyena_routes, "choose", lambda *call: replace(choose(*call), segments=parts))
    patch.setattr(
        backward_routes,
        "choose",
        lambda *call: backward_routes.divided(choose_backward(*call), call[1].modal, call[3], parts),
    )
    channels = 3 if form == "time_contiguous" else 24 + (parts > 1)
    if form == "block":
        run, inputs = make_mixer(kind, channels, device, dtype), [torch.randn(1, 1403, 3 * channels).to(device, dtype)]
        state = run.zero_state(1)
    else:
        run, inputs = Filter.make(kind, channels, 1, device), streams((1, channels, 1403), device, dtype, form)
        state = run.state(1, dtype)
    packed = partial(run, cu_seqlens=torch.tensor(BOUNDS, device=device))
    stateful = partial(run, initial_state=state, return_final_state=True)
    return packed(*inputs), stateful(*inputs), both_passes(packed, *inputs), both_passes(stateful, *inputs)


@route(KINDS, ((16, 2), (8, 4), (16, 1), (8, 2)))
def hyena_channel_tiles(patch, device, kind, tile_channels):
    patch.setattr(
        hyena_routes,
        "choose",
        lambda *_: hyena_routes.Route("channel_last", {"fir7": 2, "fir128": 9}.get(kind, 1), *tile_channels),
    )
    return make_mixer(kind, 40, device, BF16)(torch.randn(1, 1100, 120).to(device, BF16))


@route(KINDS)
def hyena_short_sequences_steps_and_shards(patch, device, kind):
    patch.setattr(hyena_routes, "_WARPS_PER_SM", 0)
    patch.setattr(filters, "_PACKED_WAVES", 0)
    inner, mixer, z = (
        Filter.make(kind, 8, 2, device),
        make_mixer(kind, 8, device, BF16),
        torch.randn(11, 77, 24).to(device, BF16),
    )
    results = [inner(*streams((11, 8, 77), device, BF16)), mixer(z), mixer.step(z[:, 0], mixer.zero_state(11))]
    results += [both_passes(inner, *streams((11, 8, length), device, BF16)) for length in (301, 320)]
    ridgeline.distributed.context_parallel(mixer, _Mirror())
    return results, both_passes(mixer, z)


@route()
def hyena_short_block(patch, device):
    mixer, z = make_mixer("fir7", 128, device, BF16), torch.randn(2, 403, 384).to(device, BF16)
    packed = partial(mixer, cu_seqlens=torch.tensor(BOUNDS, device=device))
    return both_passes(mixer, z), both_passes(packed, torch.randn(1, 1403, 384).to(device, BF16))


@route(LAYOUTS)
def fft_conv_of_few_taps(patch, device, layout):
    u, gate = (sequence((2, 5, 403), device, BF16, layout) for _ in range(2))
    return ridgeline.fft_conv(u, torch.randn(5, 7).to(device), gate=gate)


@route(
    [
        *map(FftRoute, fft_routes.fused_points(HOPPER, backward=True)),
        FftRoute(512, 3, 1),
        FftRoute(4096, 2),
        FftRoute(512, 32),
    ]
)
def fft_conv(patch, device, chosen):
    def choose(gpu, shape):
        return fft_routes.in_chunks(fft_routes.windowed(chosen, shape), gpu, shape, 32 * chosen.size)

    patch.setattr(fft_routes, "choose", choose)
    results = []
    for length, layout in ((chosen.size // 2 - 1, "time_contiguous"), (chosen.size + 5, LAYOUTS[chosen.radix > 1])):
        u, gate = (sequence((1, 4, length), device, BF16, layout) for _ in range(2))
        weights = torch.randn(2, 300).to(device), torch.randn(4).to(device)
        results.append(both_passes(lambda gate, *rest: ridgeline.fft_conv(*rest, gate=gate), gate, u, *weights))
    return results


@route()
def modal_filter(patch, device):
    return both_passes(partial(ridgeline.modal_filter, length=3001), *Filter.make("modal17", 2, 2, device).weights)


def scan_tilings(candidates):
    return [each.tiling for each in candidates(HOPPER, scan_features("bf16"), ScanShape(8, 768, 768, 33, 8, 16))]


GENERAL = Tiling(8, 16, 4, 3)
SCANS = [(tiling, GENERAL, 1) for tiling in scan_tilings(scan_routes.forward_candidates)]
SCANS += [(GENERAL, tiling, 1) for tiling in scan_tilings(scan_routes.backward_candidates)[:-1]]


@route([*SCANS, (GENERAL, GENERAL, 3)], LAYOUTS)
def scan(patch, device, tilings, layout):
    *both, parts = tilings
    forward, backward = (ScanRoute("", tiling, parts, 1, GENERAL if parts > 1 else None) for tiling in both)
    force(patch, forward=forward, backward=replace(backward, windows=min(parts, 2)))
    length, results = 56 if both[1].chunk < 128 else 3 * both[0].chunk + 8, []
    plain = (96, 2 * max(both[0].chunk, both[1].chunk) if both[1].chunk == 128 else both[1].chunk)
    for sizes in ((24, length), (25, length + 1), plain):
        inputs = scan_inputs((1, *sizes), device, BF16, layout)
        results.append(both_passes(lambda _, inputs=inputs: ridgeline.selective_scan(**inputs), inputs["u"]))
    return results


@route(DTYPES, LAYOUTS, (4, 9), (6, 7))
def conv(patch, device, dtype, layout, taps, channels):
    inputs = conv_inputs((1, channels, 1403), device, dtype, layout, taps, len(BOUNDS) - 1)
    packed = inputs | {"cu_seqlens": torch.tensor(BOUNDS, device=device), "return_final_state": True}
    calls = (packed, without(inputs, "initial_state"))
    return [both_passes(lambda _, call=call: ridgeline.causal_conv1d(**call), inputs["x"]) for call in calls]


@route()
def mamba_steps_and_shards(patch, device):
    inputs, mixer = scan_inputs((2, 4, 2100), device), ridgeline.nn.MambaMixer(12, device=device).requires_grad_(False)
    token = mixer.step(torch.randn(3, 12).to(device), mixer.zero_state(3))
    shard = partial(ridgeline.distributed.selective_scan, **inputs, group=_Mirror())
    return token, both_passes(lambda _: shard(), inputs["u"])


def without_cublas(patch):
    """racecheck crashes in cuBLAS's own bf16 GEMMs."""

    def on_the_cpu(function):
        return lambda *operands, out: out.copy_(function(*[x.cpu().float() for x in operands]))

    def add_product(total, a, b, beta):
        return total.copy_((total.cpu().float() if beta else 0) + a.cpu().float() @ b.cpu().float())

    patch.setattr(torch, "mm", on_the_cpu(torch.mm))
    patch.setattr(torch, "addmm", on_the_cpu(torch.addmm))
    patch.setattr(torch.Tensor, "addmm_", add_product)


@route(
    [
        (mode, dtype, chosen)
        for mode, dtype in product((Mode.GATE_UP, Mode.BACKWARD), DTYPES)
        for chosen in (*mlp_variants.routes_of(HOPPER, mode, dtype.itemsize), None)
    ]
)
def mlp(patch, device, case):
    without_cublas(patch)
    mode, dtype, chosen = case
    modes, odd = [mode, *[Mode.LINEAR] * (mode is Mode.GATE_UP)], 0 if getattr(chosen, "aligned", True) else 3
    patch.setattr(mlp_routes, "choose", lambda _, own, *__: chosen if own in modes else None)
    arguments = operands(2 * getattr(chosen, "rows", 8) + 9, 456 + odd, 280 + odd, device, dtype, bias=True)
    return both_passes(lambda _: ridgeline.gated_mlp(**arguments), arguments["x"])


@route(
    [
        (dtype, *each)
        for dtype in DTYPES
        for each in zip(nvfp4_variants.routes_of(HOPPER, dtype.itemsize), cycle((2304, 2112, 2064)))
    ]
)
def nvfp4_gemms(patch, device, case):
    without_cublas(patch)
    dtype, chosen, width = case
    patch.setattr(nvfp4_routes, "choose_parts", lambda _, rows, *__: [(chosen, rows)])
    rows = chosen.rows + 3 * (chosen.rows > 1)
    arguments = operands(rows, 512, 139, device, dtype, bias=True)
    packed = {name: nvfp4.quantize(arguments[name]) for name in ("w_gate", "w_up")}
    x, weight = torch.randn(rows, width).to(device, dtype), random_weight(chosen.outputs + 5, width, device, True)
    return nvfp4.linear(x, weight), ridgeline.gated_mlp(**arguments | packed)


@route([0, 8])
def nvfp4_grouped_gemm(patch, device, share):
    chosen = replace(nvfp4_routes.choose_grouped(HOPPER), share=share)
    patch.setattr(nvfp4_routes, "choose_parts", lambda _, rows, *__: [(chosen, rows)])
    return nvfp4.linear(torch.randn(139, 2112).to(device, BF16), random_weight(264, 2112, device, True))


@route(["gemvs", "wgmma", "mma"], [True, False])
def experts(patch, device, chosen, gated):
    test_experts.force(chosen, device, patch)
    x, indices, weights, *matrices = test_experts.problem(device, BF16, 150, 3, 5, 768, 320, 264, gated)
    return nvfp4.experts(x, indices - 1, weights, *matrices), router.top_k(x[:, :70], 3, gated)


@route(DTYPES)
def nvfp4_conversions(patch, device, dtype):
    w, signs = torch.randn(131, 384).to(device, dtype), torch.ones(128, dtype=torch.int8, device=device)
    options = [{}, {"search": True}, {"global_scale": torch.ones(131, device=device)}]
    options += [{"rotation": size, "signs": signs[:size]} for size in (16, 32, 64, 128)]
    return [nvfp4.quantize(w, **each).dequantize(dtype) for each in options], nvfp4.gemv(
        *gemv_operands(63, 80, 3, device)
    )


@route([*(size for size in matrices.SIZES if size <= 2**16), 2**20], DTYPES)
def hadamard(patch, device, size, dtype):
    rows = 135 if size == 2**15 else 2 + 9000 // size  # enough that a block of that size takes a second tile
    x, signs = torch.randn(rows, size + 16).to(device, dtype), torch.ones(size, dtype=torch.int8, device=device)
    has_options = size in (1, 20, 128, 4096, 14336, 57344)
    options = [{"signs": signs, "inverse": inverse} for inverse in (False, True) if has_options]
    return ridgeline.hadamard(x[:, :size].contiguous()), [ridgeline.hadamard(x[:3, 16:], **each) for each in options]


@route([1, 20, 128, 1000, 1920, 4099, 16384], DTYPES)
def rms_norm(patch, device, width, dtype):
    x, residual, weight = (torch.randn(shape).to(device, dtype) for shape in ((131, width), (131, width), width))
    results = ridgeline.rms_norm(x.requires_grad_(), weight.requires_grad_(), residual=residual)
    return results, torch.autograd.grad(results, (x, weight), results)


@route([20, 1920], DTYPES)
def gated_rms_norm(patch, device, size, dtype):
    x, z = torch.randn(2, 131, 3 * size).to(device, dtype)
    return both_passes(lambda x: ridgeline.gated_rms_norm(x, z, z[0], group_size=size, norm_before_gate=size == 20), x)


@route([(72, 1), (128, 3), (256, 1)], [True, False])
def ssd(patch, device, sizes, uses_wgmma):
    ssd_common.force(patch, segments=sizes[1], **{} if uses_wgmma else {"uses_wgmma": False, "width": 64, "stages": 2})
    given = ssd_common.inputs(device, BF16, 1, BOUNDS[-1], 6, 72, 2, sizes[0], len(BOUNDS) - 1)
    given |= {"cu_seqlens": torch.tensor(BOUNDS, device=device), "return_final_state": True}
    leaves = [given[name].requires_grad_() for name in ("x", "dt", "A", "B", "C", "initial_state")]
    return (results := ridgeline.ssd(**given)), torch.autograd.grad(results, leaves, results)


@route(DTYPES)
def ssd_step(patch, device, dtype):
    given = ssd_common.inputs(device, dtype, 3, 1, 6, 70, 2, 40)
    given |= {name: given[name][:, 0] for name in ("x", "dt", "B", "C")} | {"state": given.pop("initial_state")}
    return ridgeline.ssd_step(**given), given["state"]


@route([16, 1920, 11264, 22528], DTYPES)
def to_fp8(patch, device, width, dtype):
    x, other = torch.randn(2, 131, width).to(device, dtype)
    found = [norm.to_fp8(x), norm.to_fp8(x, other), norm.rms_norm_fp8(x[:, :8192], None, residual=other[:, :8192])[0]]
    return [rows.codes.float() * rows.scales for rows in found]


@route([2, 20, 128], DTYPES)
def rotary(patch, device, dim, dtype):
    return ridgeline.rotary(torch.randn(2, 67, 3, dim).to(device, dtype), *torch.randn(2, 67, dim // 2).to(device))


@route(KINDS)
def hyena_batched_step(patch, device, kind):
    mixer = make_mixer(kind, 128, device, BF16)
    return mixer.step(torch.randn(9, 384).to(device, BF16), state := mixer.zero_state(9)), state


@route([1, 2], [False, True, "fp8"], [UNGATED, 0])
def fused_gemv(patch, device, rows, packed, activation):
    x, outputs = torch.randn(rows, 1088).to(device, BF16), [6003, 6003] if activation == 0 else [14001, 19, 16]
    parts = [part for size in outputs for part in gemv_layer(device, BF16, size, 1088, packed, True)[0]]
    return mlp_api.fused_gemv(GemvCall(x, x[0].clone(), 1e-6, False, None, activation, *parts))


@route([(1, 2056), (3, 8192)])
def fused_gemv_and_normed(patch, device, shape):
    x, (matrix, _) = torch.randn(shape).to(device, BF16), gemv_layer(device, BF16, 131, shape[1], False, False)
    return mlp_api.fused_gemv_and_normed(GemvCall(x, x[0].clone(), 1e-6, False, None, UNGATED, *matrix))


@route([False, True])
def fused_gemv_of_two_bursts(patch, device, packed):
    x, (matrix, _) = torch.randn(2, 16448).to(device, BF16), gemv_layer(device, BF16, 35, 16448, packed, False)
    return mlp_api.fused_gemv(GemvCall(x, None, 0.0, False, x[:, :35].clone(), UNGATED, *matrix))


@route([(1, 512, 16), (3, 1536, 48), (4, 5120, 160)])
def mamba_mixer_step(patch, device, sizes):
    call = mamba_step_call(device, *sizes)
    return mixer_step(call), call.conv_state, call.state


@route([(1, 1), (3, 1), (40, 7)], DTYPES)
def decode_attention(patch, device, sizes, dtype):
    positions = [777 // (row + 1) for row in range(sizes[0])]
    return attention_api.decode(decode_call(device, positions, 2, sizes[1], 96, dtype, pairs=20, norms=True))


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS)
def test_results_are_written_whole(monkeypatch, nan_filled, call):
    device = torch.device("cuda:0")
    if not is_hopper(device):
        pytest.skip("these are Hopper's routes")
    assert all(result.isfinite().all() for result in tree_leaves(call(monkeypatch, device)))


def test_the_calls_reach_every_kernel(monkeypatch):
    launched = launched_sources(monkeypatch, HOPPER)
    for call in CALLS:
        with monkeypatch.context() as patch:
            call.values[0](patch, torch.device("cpu"))
        forget_plans()
    assert launched == set(Path(ridgeline.__file__).parent.rglob("*.cu"))
