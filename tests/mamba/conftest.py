"""transformers is the oracle on the CPU, but it binds to mamba-ssm's CUDA kernels at import if they are installed."""

import contextlib
import importlib
import sys

with contextlib.ExitStack() as stack, contextlib.suppress(ImportError):
    for package in {"mamba_ssm", "causal_conv1d"} - sys.modules.keys():
        sys.modules[package] = None
        stack.callback(sys.modules.pop, package)
    for family in ("mamba", "falcon_mamba", "jamba"):
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
