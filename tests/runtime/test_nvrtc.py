"""The compiler and its cache."""

import errno
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ridgeline.runtime import nvrtc, reduction

pytestmark = pytest.mark.skipif(nvrtc.why_unavailable(80) is not None, reason="needs NVRTC")
SOURCE = '#include "value.cuh"\nextern "C" __global__ void kernel(int* out) { *out = BASE + EXTRA; }\n'


@pytest.fixture
def variant(tmp_path, monkeypatch):
    monkeypatch.setenv("RIDGELINE_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "value.cuh").write_text("constexpr int BASE = 1;\n")
    (tmp_path / "toy.cu").write_text(SOURCE)
    return nvrtc.Variant(tmp_path / "toy.cu", (("EXTRA", 10),))


def test_a_second_request_does_not_compile(variant, monkeypatch):
    binary = nvrtc.cubin(variant, 80)
    assert binary.startswith(b"\x7fELF")
    monkeypatch.setattr(nvrtc, "compile_cubin", None)
    assert nvrtc.cubin(variant, 80) == binary


def test_every_input_is_in_the_key(variant, monkeypatch):
    binaries = [nvrtc.cubin(variant, 80), nvrtc.cubin(variant, 90)]
    binaries.append(nvrtc.cubin(nvrtc.Variant(variant.source, (("EXTRA", 20),)), 80))
    variant.source.with_name("value.cuh").write_text("constexpr int BASE = 2;\n")
    binaries.append(nvrtc.cubin(variant, 80))
    variant.source.write_text(SOURCE.replace("+", "-"))
    binaries.append(nvrtc.cubin(variant, 80))
    assert len(set(binaries)) == 5
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    nvrtc.cubin(variant, 80)
    assert len(list(nvrtc.cache_folder().iterdir())) == 6


@pytest.mark.parametrize("kept", [0, 10, -1])
def test_a_damaged_entry_is_replaced(variant, kept):
    binary = nvrtc.cubin(variant, 80)
    (entry,) = nvrtc.cache_folder().iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:kept])
    assert nvrtc.cubin(variant, 80) == binary
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written(variant, monkeypatch):
    monkeypatch.setenv("RIDGELINE_CACHE_DIR", str(variant.source / "below a file"))
    assert nvrtc.cubin(variant, 80).startswith(b"\x7fELF")


def test_concurrent_requests_leave_one_entry(variant):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: nvrtc.cubin(variant, 80), range(8)))) == 1
    assert len(list(nvrtc.cache_folder().iterdir())) == 1


def request_in_a_new_process(variant):
    """Start a process that prints the binary's digest. It loads the module alone, since PyTorch is slow to import."""
    program = (
        "import hashlib, pathlib, sys, types; sys.modules['torch'] = types.ModuleType('torch');"
        "sys.modules['ridgeline'] = package = types.ModuleType('ridgeline'); package.__path__ = [sys.argv[1]];"
        "from ridgeline.runtime import nvrtc; variant = nvrtc.Variant(pathlib.Path(sys.argv[2]), (('EXTRA', 10),));"
        "print(hashlib.sha256(nvrtc.cubin(variant, 80)).hexdigest())"
    )
    command = [sys.executable, "-c", program, nvrtc.INCLUDE.parents[1], variant.source]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def test_concurrent_processes_leave_one_whole_entry(variant, monkeypatch):
    processes = [request_in_a_new_process(variant) for _ in range(4)]
    digests = {process.communicate()[0].decode().strip() for process in processes}
    monkeypatch.setattr(nvrtc, "compile_cubin", None)
    assert digests == {hashlib.sha256(nvrtc.cubin(variant, 80)).hexdigest()}
    assert len(list(nvrtc.cache_folder().iterdir())) == 1


def test_a_read_only_home(variant, monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    for name in ("RIDGELINE_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    stored, other = nvrtc.cubin(variant, 80), nvrtc.Variant(variant.source, (("EXTRA", 20),))
    monkeypatch.setattr(os, "mkdir", refuse)  # permission bits would not stop root
    assert nvrtc.cubin(other, 80).startswith(b"\x7fELF")
    assert len(list((tmp_path / ".cache" / "ridgeline").iterdir())) == 1
    monkeypatch.setattr(nvrtc, "compile_cubin", None)
    assert nvrtc.cubin(variant, 80) == stored


def test_an_error_shows_the_log(variant):
    with pytest.raises(RuntimeError, match=r'(?s)toy\.cu did not compile.*"EXTRA" is undefined'):
        nvrtc.cubin(nvrtc.Variant(variant.source, ()), 80)


def test_reasons_for_having_no_compiler(monkeypatch):
    assert "cannot compile for sm_999" in nvrtc.why_unavailable(999)
    monkeypatch.setattr(torch.version, "cuda", "11.8")
    assert "newer than PyTorch's CUDA" in nvrtc.why_unavailable(80)
    monkeypatch.setattr(nvrtc, "_bindings", lambda: __import__("no_such_bindings"))
    assert "pip install 'cuda-bindings==11.*'" in nvrtc.why_unavailable(80)


def test_a_gpu_newer_than_nvrtc_gets_its_family_s_base(variant, monkeypatch):
    base, bindings = nvrtc.cubin(variant, 80), nvrtc._bindings()
    monkeypatch.setattr(bindings, "nvrtcGetSupportedArchs", lambda: (0, [80, 90]))
    assert nvrtc.why_unavailable(87) is None
    assert nvrtc.compile_cubin(variant, 87)[0] == base
    assert "install a PyTorch that is built for a newer CUDA" in nvrtc.why_unavailable(103)


def test_line_information_names_the_files_on_disk(variant, monkeypatch):
    variant = reduction.NARROW.variant
    plain = nvrtc.cubin(variant, 80)
    monkeypatch.setenv("RIDGELINE_LINEINFO", "1")
    with_lines = nvrtc.cubin(variant, 80)
    for text in (b".debug_line", bytes(variant.source.parent), bytes(nvrtc.INCLUDE)):
        assert text in with_lines and text not in plain
    assert b".text.ridgeline_reduce_partials\0" in plain
