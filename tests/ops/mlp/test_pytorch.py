"""The operation and the module among PyTorch's machinery."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ridgeline
from ridgeline import nvfp4
from ridgeline.bench.timing import peak_bytes
from ridgeline.nn import GatedMLP
from ridgeline.ops.mlp import operations
from ridgeline.ops.mlp.api import as_matrix
from ridgeline.ops.mlp.calls import MLPCall
from tests.common import assert_accurate
from tests.ops.mlp.common import NAMES, are_side_by_side, backward_call, operands, plain


@pytest.mark.parametrize("saved_parts", [0, 1])
def test_opcheck(real_device, saved_parts):
    x, *rest = (a.requires_grad_() for a in operands((2, 3), 16, 32, real_device, bias=True).values())
    matrices = [field for pair in zip(rest[:3], rest[3:], strict=True) for field in as_matrix(*pair)]
    call = MLPCall(x, 0, *matrices, 4, saved_parts)
    assert set(torch.library.opcheck(operations.MLP.registered, (False, *call)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", ["saved", "recomputed", "NVFP4"])
def test_one_compilation_serves_every_count_of_rows(real_device, kind):
    torch.compiler.reset()
    module = GatedMLP(32, 48, bias=True, recompute=kind == "recomputed", device=real_device)
    if kind == "NVFP4":
        nvfp4.quantize_model(module)
    compiled = torch.compile(
        module, fullgraph=True, dynamic=True, backend="aot_eager" if kind != "saved" else "inductor"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 70, 2500):
            x = torch.randn(2, rows, 32, device=real_device, requires_grad=True)
            found, right = (
                torch.autograd.grad(f(x).square().sum(), [x, *module.parameters()]) for f in (compiled, module)
            )
            torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(real_device, reentrant):
    arguments = {n: a.requires_grad_() for n, a in operands(40, 32, 48, real_device, bias=True).items()}
    dy = torch.randn(40, 32).to(real_device, torch.bfloat16)

    def run(*values):
        return ridgeline.gated_mlp(**dict(zip(NAMES, values, strict=True)))

    with torch.autocast(real_device.type, torch.bfloat16):
        direct = backward_call(lambda a: run(*a.values()), arguments, dy)
        usual = backward_call(lambda a: plain(a, "silu", torch.float32), arguments, dy)
        y = checkpoint(run, *arguments.values(), use_reentrant=reentrant)
    y.backward(dy)
    exact = backward_call(lambda a: plain(a, "silu", torch.float64), arguments, dy)
    assert y.dtype == torch.bfloat16
    for name, argument in arguments.items():
        assert torch.equal(argument.grad, direct[name])
        assert_accurate(argument.grad, exact[name], usual[name], name)


@pytest.mark.gpu
def test_autocast_casts_parameters_once():
    module, x = GatedMLP(512, 512, device="cuda"), torch.randn(1, 512, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        y = module(x)
        assert peak_bytes(lambda: module(x), x.device) < 512 * 512
    y.sum().backward()
    assert module.up_proj.weight.grad.dtype == torch.float32


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 4500])
def test_graphs_streams_and_threads(rows):
    arguments = operands(rows, 512, 2560, "cuda", torch.bfloat16)

    def run():
        return backward_call(lambda a: ridgeline.gated_mlp(**a), arguments, arguments["x"])

    run()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        replayed = run()
    for argument in arguments.values():
        argument.mul_(1.5)
    graph.replay()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        aside = run()
    torch.cuda.synchronize()
    arguments = {name: argument.clone() for name, argument in arguments.items()}  # which need new tensor maps
    threaded = ThreadPoolExecutor(1).submit(run).result()
    for found in (replayed, aside, threaded):
        assert all(map(torch.equal, found.values(), run().values()))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16])
@torch.no_grad()
def test_weights_that_were_written_just_before_are_seen(rows):
    """The down projection reads its weights before the kernel in front of it has ended."""
    arguments = operands(rows, 2048, 4096, "cuda", torch.bfloat16)
    packed, right = nvfp4.quantize(arguments["w_down"]), None
    for _ in range(30):
        y = ridgeline.gated_mlp(**arguments | {"w_down": (fresh := packed.dequantize(torch.bfloat16))})
        fresh.fill_(float("nan"))
        del fresh
        right = y if right is None else right
        assert torch.equal(y, right)


def reloaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("change", [lambda m: m, lambda m: m.half().float(), copy.deepcopy, reloaded])
def test_the_module_keeps_gate_and_up_side_by_side(real_device, change):
    original = GatedMLP(16, 24, "gelu", bias=True, dtype=torch.float16).to(real_device, torch.float32)
    state, module = copy.deepcopy(original.state_dict()), change(original)
    assert list(state) == [f"{name}_proj.{part}" for name in ("gate", "up", "down") for part in ("weight", "bias")]
    assert are_side_by_side(module.gate_proj, module.up_proj)
    x = torch.randn(5, 16).to(module.up_proj.weight)
    values = list(state.values())
    assert_accurate(
        module(x), plain(dict(zip(NAMES, [x, *values[::2], *values[1::2]], strict=True)), "gelu", torch.float64)
    )
    if module is not original:
        assert module.up_proj.weight.data_ptr() != original.up_proj.weight.data_ptr()


def test_the_module_can_start_on_the_meta_device_or_in_inference_mode():
    module = GatedMLP(16, 24, device="meta")
    assert module(torch.empty(3, 16, device="meta")).shape == (3, 16)
    assert are_side_by_side(module.to_empty(device="cpu").gate_proj, module.up_proj)
    with torch.inference_mode():
        module.double()
    assert module.share_memory().gate_proj.weight.is_shared()


def test_safetensors_stores_the_module(real_device, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    module, other = (GatedMLP(16, 24, device=real_device) for _ in range(2))
    assert module.state_dict()["up_proj.weight"].data_ptr() == module.up_proj.weight.data_ptr()
    files.save_file(module.state_dict(), tmp_path / "state")
    files.save_model(module, tmp_path / "model")
    for name in ("state", "model"):
        files.load_model(other, tmp_path / name)
        torch.testing.assert_close(other.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_a_layer_with_a_hook_is_called():
    module, x = GatedMLP(16, 24), torch.randn(3, 16)
    right = module(x)
    module.down_proj.register_forward_hook(lambda layer, inputs, output: 2 * output)
    torch.testing.assert_close(module(x), 2 * right)
