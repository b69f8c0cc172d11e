"""Generate text with 4-bit weights, on a GPU if there is one.

python examples/generate_nvfp4.py "Why is the sky blue?"
python examples/generate_nvfp4.py "Why is the sky blue?" --checkpoint FOLDER    # from `ridgeline quantize`
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence

import torch
from options import import_transformers

from ridgeline import accelerate, nvfp4

transformers = import_transformers()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="to quantise (%(default)s)")
    source.add_argument("--checkpoint", help="an NVFP4 checkpoint to load instead")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate (%(default)s)")
    arguments = parser.parse_args(argv)

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    if arguments.checkpoint:
        model = nvfp4.load_model(arguments.checkpoint, device=device, dtype=dtype)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
        print(nvfp4.quantize_model(model))
    accelerate(model)

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.checkpoint or arguments.model)
    prompt = arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").to(device)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False, streamer=streamer)
    count, seconds = output.shape[1] - inputs.input_ids.shape[1], time.perf_counter() - start
    mib = model.get_memory_footprint() / 2**20
    print(f"\n{count} tokens in {seconds:.1f} s on {device}, with {mib:.0f} MiB of weights")


if __name__ == "__main__":
    main()
