"""Time a Llama with random weights on a GPU, as it is, after quantize_model, and after accelerate as well.

Decoding runs under torch.compile with CUDA graphs and a static cache, with the same settings each time.

python examples/nvfp4_speed.py --size 8b
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from options import check_outputs, import_transformers
from torch import Tensor

from ridgeline import accelerate, nvfp4

transformers = import_transformers()

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES = {"8b": (4096, 14336, 32, 32, 8), "1b": (2048, 8192, 16, 32, 8), "tiny": (128, 256, 2, 4, 2)}
_VOCABULARY = 128256
_ROUNDS = 5
_GIB = 2**30


def _seconds(work: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@torch.no_grad()
def measure(model: Any, prompt: Tensor, tokens: int) -> dict[str, float]:
    """Return the median speeds of an eager prefill and of compiled greedy decoding, and the memory."""
    cache = transformers.StaticCache(model.config, max_cache_len=prompt.shape[1] + tokens)

    def predict(ids: Tensor) -> Tensor:
        return model(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

    def decode(step: Callable[[Tensor], Tensor]) -> None:
        token = prompt[:, -1:]
        for _ in range(tokens):
            token = step(token.clone(memory_format=torch.contiguous_format))  # a replay overwrites its last result

    torch.compiler.reset()
    compiled, rounds = torch.compile(predict, mode="reduce-overhead", fullgraph=True), []
    for _ in range(1 + _ROUNDS):  # the first compiles
        cache.reset()
        torch.cuda.reset_peak_memory_stats()
        rounds.append((_seconds(lambda: predict(prompt)), _seconds(lambda: decode(compiled))))
    prefill, decoding = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
    return {
        "prefill_ms": 1e3 * prefill,
        "decode_tokens_s": len(prompt) * tokens / decoding,
        "weights_gib": model.get_memory_footprint() / _GIB,
        "peak_gib": torch.cuda.max_memory_allocated() / _GIB,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="8b")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=128, help="its length (%(default)s)")
    parser.add_argument("--tokens", type=int, default=128, help="to decode (%(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    arguments = parser.parse_args(argv)
    check_outputs(parser, [arguments.json])
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")

    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, **dict(zip(_KEYS, SIZES[arguments.size], strict=True)))
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(_VOCABULARY, (arguments.batch, arguments.prompt))
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    settings = {name: value for name, value in vars(arguments).items() if name != "json"}
    results: dict[str, Any] = {"format": 1, "device": torch.cuda.get_device_name(), "versions": versions, **settings}
    for name in ("bfloat16", "nvfp4", "nvfp4_fused"):
        if name == "nvfp4":
            results["quantize_s"] = round(_seconds(lambda: nvfp4.quantize_model(model)), 2)
        elif name == "nvfp4_fused":
            accelerate(model)
        results[name] = {key: round(value, 2) for key, value in measure(model, prompt, arguments.tokens).items()}
        print(f"{name:<12}", *(f"{key} {value:,}" for key, value in results[name].items()), sep="  ", flush=True)
    speed = results["nvfp4_fused"]["decode_tokens_s"] / results["bfloat16"]["decode_tokens_s"]
    print(f"Decoding is {speed:.2f}x as fast.")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
