"""Make the GPU play another one: `make test-gpu ARCH=89`. This checks values, and says nothing about speed.

Routes see the other GPU's architecture, SMs and shared memory, and the driver compiles that architecture's PTX. Where
it is newer than the real one, the real one's code stands in, with Blackwell's FP4 conversions emulated.
"""

from dataclasses import replace
from pathlib import Path

import torch

from ridgeline.runtime import device as devices
from ridgeline.runtime import driver, nvrtc
from tests.common import ALL_GPUS

# The sources differ only from these architectures on, so the others can share their compiled kernels.
BRANCHES = (80, 89, 90)
_E2M1 = Path(__file__).parent / "emulator" / "e2m1.cuh"


class _GivingPtx:
    """NVRTC's bindings, with PTX in place of machine code."""

    def __init__(self, bindings):
        self._bindings = bindings

    def __getattr__(self, name):
        return getattr(self._bindings, name.replace("CUBIN", "PTX"))


def play(architecture):
    """Return the `Gpu` that this process sees from now on."""
    gpu = {each.architecture: each for each in ALL_GPUS}[architecture]
    real = devices.gpu(torch.device("cuda", 0))
    if real.architecture != devices.HOPPER:
        raise RuntimeError(f"only Hopper can play the other GPUs, and this is sm_{real.architecture}")
    target = max(each for each in BRANCHES if each <= architecture)
    load, flags, headers = driver.load, nvrtc._flags, nvrtc.Variant.headers

    def checked_load(variant, threads, shared_bytes, device):
        parameters = dict(variant.parameters)
        assert shared_bytes <= gpu.shared_bytes, f"{variant.name} needs {shared_bytes} bytes of shared memory"
        if parameters.get("FP4_HARDWARE"):
            assert architecture >= devices.BLACKWELL, f"{variant.name} needs Blackwell"
            variant = replace(variant, parameters=tuple((parameters | {"ARCHITECTURE_SPECIFIC": 0}).items()))
        elif parameters.get("ARCHITECTURE_SPECIFIC"):
            assert architecture == devices.HOPPER, f"{variant.name} needs Hopper"
        return load(variant, threads, shared_bytes, device)

    def own_flags(variant, _):
        kind = "sm_" if target == real.architecture else "compute_"
        return [flag.replace("-arch=sm_", f"-arch={kind}") for flag in flags(variant, target)]

    def own_headers(variant):
        emulates = ("FP4_HARDWARE", 1) in variant.parameters
        return [_E2M1 if emulates and path.name == _E2M1.name else path for path in headers(variant)]

    if target != real.architecture:
        bindings = _GivingPtx(nvrtc._bindings())
        nvrtc._bindings = lambda: bindings
    devices.gpu, driver.load = lambda device: gpu, checked_load
    nvrtc._flags, nvrtc.Variant.headers = own_flags, own_headers
    return gpu


def preamble(config):
    """Return the code that makes a new process play the same GPU as this one."""
    root, architecture = str(Path(__file__).parents[1]), config.getoption("arch")
    code = f"import sys; sys.path.append({root!r}); from tests import other_gpus; other_gpus.play({architecture})\n"
    return code if architecture else ""
