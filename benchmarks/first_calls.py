"""Time each family's first call in a new process, with an empty kernel cache and then with a filled one."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import ridgeline
from ridgeline import nvfp4
from ridgeline.bench import generation


def new(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def mixer(name: str, width: int, **options: Any) -> Callable[[], Any]:
    module = getattr(ridgeline.nn, name)(4096, **options, device="cuda", dtype=torch.bfloat16)
    return partial(module, new(1, 8192, width))


def packed() -> nvfp4.NVFP4Tensor:
    return nvfp4.quantize(torch.randn(4096, 4096)).to("cuda")


def generating(name: str) -> Callable[[], Any]:
    """Return the whole of a benchmark's call, for 20 new tokens."""
    if name == "Evo2":
        return partial(ridgeline.models.Evo2.random("7b").generate, ["ACGT" * 256], 20)
    sizes = generation.GPU_SIZES._replace(new_tokens=20)
    return generation.prepare_transformers(torch.device("cuda"), sizes, name.split("-")[0], "-" in name).own.run


CALLS: dict[str, Callable[[], Callable[[], Any]]] = {
    "HyenaMixer": lambda: mixer("HyenaMixer", 3 * 4096, modes=16),
    "fft_conv": lambda: partial(ridgeline.fft_conv, new(1, 256, 65536), new(256, 65536)),
    "MambaMixer": lambda: mixer("MambaMixer", 4096),
    "gated_mlp": lambda: partial(
        ridgeline.gated_mlp, new(64, 4096), new(14336, 4096), new(14336, 4096), new(4096, 14336)
    ),
    "nvfp4.linear": lambda: partial(nvfp4.linear, new(64, 4096), packed()),
    "hadamard": lambda: partial(ridgeline.hadamard, new(64, 14336)),
}
CALLS |= {f"generate.{name}": partial(generating, name) for name in ("Evo2", "Llama", "Llama-NVFP4", "Mamba")}


def measure(name: str) -> None:
    call = CALLS[name]()
    new(64, 64) @ new(64, 64)  # starts CUDA and cuBLAS, as any model has
    torch.cuda.synchronize()
    start = time.perf_counter()
    with torch.no_grad():
        call()
    torch.cuda.synchronize()
    print(f"{time.perf_counter() - start:.2f}")


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this needs an NVIDIA GPU")
    if sys.argv[1:] and sys.argv[1] == "--measure":
        return measure(sys.argv[2])
    for name in sys.argv[1:] or CALLS:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {
                "RIDGELINE_CACHE_DIR": cache,
                "RIDGELINE_STRICT": "1",
                "CUDA_CACHE_DISABLE": "1",
            }
            command = [sys.executable, __file__, "--measure", name]
            cold, warm = (subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2))
        print(f"{name}: {cold} s cold, {warm} s warm")


if __name__ == "__main__":
    main()
