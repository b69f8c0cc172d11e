"""A PyTorch without the private names that Ridgeline uses gives the same results."""

import importlib.util
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from torch.autograd import forward_ad

PACKAGE = Path(__file__).parents[2] / "src" / "ridgeline"
PRIVATE = {
    torch._C: [
        *("_increment_version", "_is_any_autocast_enabled", "_is_tracing", "_len_torch_dispatch_stack"),
        *("_are_functorch_transforms_active", "_dispatch_tls_is_dispatch_key_included", "_parse_dispatch_key"),
        *("DispatchKey", "_SetExcludeDispatchKeyGuard", "_cuda_getDevice", "_cuda_getCurrentRawStream"),
    ],
    torch._C._dynamo.guards: ["TensorGuards", "_empty_strided_cuda"],
    torch.Tensor: ["_is_zerotensor"],
    torch.ops.aten: ["_unsafe_view"],
    forward_ad: ["_current_level"],
    torch.autograd.function.BackwardCFunction: ["maybe_clear_saved_tensors"],
    torch.nn.modules.module: ["_global_backward_hooks"],
}


def import_without_private_names():
    """PyTorch needs them itself, so they are only gone while Ridgeline looks for them."""
    spec = importlib.util.spec_from_file_location(
        "ridgeline.runtime.torch_private", PACKAGE / "runtime/torch_private.py"
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with ExitStack() as stack:
        for owner, names in PRIVATE.items():
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, None, create=True))
        spec.loader.exec_module(module)
    assert not module.is_eager() and module.TensorGuards is None


def results(device):
    """Reach each use: inference, autocast, a step, training, forward mode, `torch.func`, batched gradients, hooks."""
    import ridgeline

    torch.manual_seed(0)
    x, weight, state = (torch.randn(shape).to(device) for shape in ((2, 4, 9), (4, 3), (2, 4, 2)))
    mlp, mixer = ridgeline.nn.GatedMLP(9, 16).to(device), ridgeline.nn.MambaMixer(9).to(device)
    packed = ridgeline.nvfp4.quantize(torch.randn(5, 16).to(device))

    def conv(x):
        return ridgeline.causal_conv1d(x, weight, activation="silu")

    found = [conv(x), conv(torch._efficientzerotensor(x.shape, device=device))]
    found += [ridgeline.causal_conv1d_step(x[..., 0], weight, state=state), state, torch.tensor(state._version > 0)]
    with torch.autocast(device):
        found.append(conv(x))
    leaf = x.clone().requires_grad_()
    for function in (conv, mlp, mixer, lambda x: ridgeline.nvfp4.linear(x[..., :8].reshape(4, 16), packed)):
        found += torch.autograd.grad(function(leaf).mul_(2).square().sum(), leaf)
    with forward_ad.dual_level():
        found.append(forward_ad.unpack_dual(conv(forward_ad.make_dual(x, x.flip(0)))).tangent)
    found.append(torch.func.vmap(conv)(x[:, None]))
    found.append(torch.func.grad(lambda x: mixer(x).sum())(x))
    found += torch.autograd.grad(conv(leaf), leaf, torch.stack([x, x.flip(0)]), is_grads_batched=True)
    mlp.up_proj.register_forward_hook(lambda *_: 1)
    return [each.detach().cpu() for each in (*found, mlp(x))]


def test_the_stand_ins_give_the_same_results(real_device, allow_fallback, tmp_path):
    subprocess.run([sys.executable, __file__, real_device.type, tmp_path / "results.pt"], check=True)
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), results(real_device.type))


def test_no_other_module_reaches_into_pytorch():
    hidden = [name for names in PRIVATE.values() for name in names if name != "TensorGuards"]
    pattern = re.compile(rf"torch\._C|aten\._|\b({'|'.join(hidden)})\b")
    assert [path.name for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text())] == ["torch_private.py"]


if __name__ == "__main__":
    import_without_private_names()
    torch.save(results(sys.argv[1]), sys.argv[2])
