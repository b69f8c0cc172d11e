"""What users store with Ridgeline, in small. Run as a script with a release installed, this freezes its samples:

python tests/released/samples.py tests/data/releases/COMMIT
"""

import importlib
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import ridgeline
from ridgeline import nn, nvfp4
from ridgeline.bench.evo2_baselines import vortex_on
from tests import vortex_models

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "initializer_range": 0.3, "pad_token_id": 0}
TOKENS = torch.arange(18).view(2, 9) * 7 % 32
# How each module is built, and the width of its input.
MODULES = {
    "hyena_taps": (lambda: nn.HyenaMixer(4, taps=7, groups=2, short_bias=True), 12),
    "hyena_modes": (lambda: nn.HyenaMixer(4, modes=3), 12),
    "mamba": (lambda: nn.MambaMixer(4, d_state=3), 4),
    "mlp": (lambda: nn.GatedMLP(8, 12, "gelu", bias=True), 8),
    "nvfp4": (lambda: nn.NVFP4Linear.from_linear(torch.nn.Linear(32, 5)), 32),
    "nvfp4_rotated": (lambda: nn.NVFP4Linear.from_linear(torch.nn.Linear(32, 5), rotation=16), 32),
    "hadamard": (lambda: nn.Hadamard(24, random_signs=True), 24),
}


@torch.no_grad()
def output(module, x):
    result = module(x)
    return getattr(result, "logits", result)


def public_objects():
    """A user's module may hold any of these as an attribute, and a pickle then names where it was defined."""
    names = ["", ".nn", ".nvfp4", ".distributed", *(f".compat.{name}" for name in ridgeline.compat.__all__)]
    modules = [importlib.import_module(f"ridgeline{name}") for name in names]
    found = {f"{module.__name__}:{name}": getattr(module, name) for module in modules for name in module.__all__}
    return {name: value for name, value in found.items() if callable(value)}


def operator_schemas():
    """A saved `torch.export` program names the operators, and their arguments."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("ridgeline::")]
    return sorted(str(getattr(torch.ops.ridgeline, name.partition("::")[2]).default._schema) for name in names)


def _llama():
    import transformers

    config = transformers.LlamaConfig(**SIZES, intermediate_size=32, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config).eval()


def _quantised(**options):
    nvfp4.quantize_model(model := _llama(), **options)
    return model


def _accelerated(model, **options):
    assert ridgeline.accelerate(model, **options).replaced
    return model


def _with_stored_rotations(folder):
    """Hooks on inputs and outputs, as a checkpoint of compressed-tensors brings them."""
    from compressed_tensors import transform

    from tests.quantization.models import write_with_compressed_tensors

    rules = [{"targets": ["re:.*down_proj"], "location": side} for side in ("input", "output")]
    config = transform.TransformConfig(config_groups={"v": {"type": "random-hadamard", "apply": rules}})
    transform.apply_transform_config(model := _llama(), config)
    with tempfile.TemporaryDirectory() as scratch:
        write_with_compressed_tensors(model, Path(scratch))
        nvfp4.save_model(nvfp4.load_model(scratch), folder)
    return nvfp4.load_model(folder)


def _vortex_layers():
    with vortex_on(torch.device("cpu")):
        settings = vortex_models.settings("tiny") | {"hidden_size": 8, "num_filters": 8, "inner_mlp_size": 16}
        block = _accelerated(vortex_models.random(settings | {"state_size": 2}).float()).blocks[2]
    block.filter.config = block.filter.config.copy()  # vortex's own kind of dictionary cannot be unpickled
    return block.filter


def write(folder):
    import transformers

    folder.mkdir(parents=True)
    torch.manual_seed(0)
    modules = {name: (build(), torch.randn(1, 9, width)) for name, (build, width) in MODULES.items()}
    torch.save({name: (m, x, output(m, x)) for name, (m, x) in modules.items()}, folder / "modules.pt")
    torch.save({name: (m.state_dict(), x, output(m, x)) for name, (m, x) in modules.items()}, folder / "state_dicts.pt")
    weight = nvfp4.quantize(torch.randn(3, 32))
    torch.save((weight, weight.dequantize()), folder / "nvfp4_tensor.pt")
    torch.save(public_objects(), folder / "public_objects.pt")
    (folder / "operators.txt").write_text("\n".join(operator_schemas()) + "\n")

    mamba = transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES, state_size=3)).eval()
    models = {
        "accelerated_mamba": _accelerated(mamba),
        "accelerated_llama": _accelerated(_llama()),
        "recomputing_quantised_llama": _accelerated(_quantised(), recompute=True),
        "llama_with_stored_rotations": _with_stored_rotations(folder / "checkpoint-stored-rotations"),
    }
    torch.save({name: (model, output(model, TOKENS)) for name, model in models.items()}, folder / "models.pt")
    cascade, z = _vortex_layers(), torch.randn(1, 9, 24)
    torch.save((cascade, z, output(cascade, z)[0]), folder / "vortex_cascade.pt")

    logits = {"checkpoint-stored-rotations": output(models["llama_with_stored_rotations"], TOKENS)}
    for name, rotation in (("checkpoint", None), ("checkpoint-rotated", 16)):
        nvfp4.save_model(model := _quantised(rotation=rotation), folder / name)
        logits[name] = output(model, TOKENS)
    torch.save(logits, folder / "checkpoint_logits.pt")

    command = [sys.executable, "-m", "ridgeline", "bench", "hadamard", "mlp", "--quick"]
    subprocess.run([*command, "--json", folder / "benchmark.json"], check=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.path += [str(Path(__file__).parents[2] / name) for name in ("", "examples")]
    write(Path(sys.argv[1]))
