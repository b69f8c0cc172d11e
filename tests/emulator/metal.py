"""Stand in for `torch.mps.compile_shader`, by compiling the shader as C++ against `metal_stdlib` in this folder."""

import ctypes
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

from tests import emulator

# PyTorch binds a tensor as a buffer, an int as 64 bits, and a float as 32.
LAUNCHER = """
static struct { void *x, *y, *signs; long count, sign_count; float first, last; } given;
extern "C" const char* emulate(int groups, int threads, void* x, void* y, void* signs, long count, long sign_count,
                               float first, float last) {
  alignas(1024) static char unused[128];
  if (threads != THREADS || threads % 32 || threads > 1024 || TILE * 4 > 32768) return "no threadgroup is like that";
  given = {x, y, signs, count, sign_count, first, last};
  const auto run = [] {
    hadamard(static_cast<ELEMENT*>(given.x), static_cast<ELEMENT*>(given.y), static_cast<float*>(given.signs),
             given.count, given.sign_count, given.first, given.last, blockIdx.x, threadIdx.x);
  };
  return emulator::run(run, groups, threads, unused, 0);
}
"""
BOUND = {torch.Tensor: lambda x: ctypes.c_void_p(x.data_ptr()), int: ctypes.c_long, float: ctypes.c_float}


def compile_shader(source):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "shader.metal")).write_text(source + LAUNCHER)
        emulate = emulator.build(path, [f"-I{emulator.HERE}"])

    def hadamard(*arguments, threads, group_size):
        assert threads % group_size == 0 and all(x.is_contiguous() for x in arguments if torch.is_tensor(x))
        bound = [BOUND[torch.Tensor if torch.is_tensor(x) else type(x)](x) for x in arguments]
        assert (fault := emulate(threads // group_size, group_size, *bound)) is None, fault

    return SimpleNamespace(hadamard=hadamard)
