"""Answer the imports of three packages with Ridgeline's stand-ins."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ridgeline.compat import causal_conv1d, fast_hadamard_transform, mamba_ssm
from ridgeline.compat.mamba_ssm import models

_VERSIONS = {"mamba_ssm": "2.3.2", "causal_conv1d": "1.7.0", "fast_hadamard_transform": "1.0.4"}
# Python shows a module's file when it lacks a name that is imported from it.
_ORIGIN = "Ridgeline's stand-in, which has only some of that package's names"


def _from(module: ModuleType, names: str = "") -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split() or module.__all__}


def _lacking(names: str) -> dict[str, Callable[..., NoReturn]]:
    """Copies of `mamba-ssm`'s files import these without using them, so only a use is an error."""

    def refusal(name: str) -> Callable[..., NoReturn]:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise NotImplementedError(f"Ridgeline stands in for mamba_ssm, and lacks its {name}")

        return refuse

    return {name: refusal(name) for name in names.split()}


_NORMS = _from(mamba_ssm, "RMSNorm layer_norm_fn rms_norm_fn")
_MODULES: dict[str, dict[str, Any]] = {
    "causal_conv1d": _from(causal_conv1d),
    "causal_conv1d.causal_conv1d_interface": _from(causal_conv1d),
    "fast_hadamard_transform": _from(fast_hadamard_transform),
    "fast_hadamard_transform.fast_hadamard_transform_interface": _from(fast_hadamard_transform),
    "mamba_ssm": _from(mamba_ssm, "Mamba Mamba2 MambaLMHeadModel mamba_inner_fn selective_scan_fn"),
    **{f"mamba_ssm.{name}": {} for name in ("distributed", "models", "modules", "ops", "ops.triton", "utils")},
    "mamba_ssm.distributed.distributed_utils": _lacking("all_reduce reduce_scatter"),
    "mamba_ssm.distributed.tensor_parallel": _lacking("ColumnParallelLinear RowParallelLinear"),
    "mamba_ssm.models.config_mamba": _from(mamba_ssm, "MambaConfig"),
    "mamba_ssm.models.mixer_seq_simple": _from(mamba_ssm, "Block Mamba Mamba2 MambaConfig MambaLMHeadModel MixerModel")
    | {"create_block": models.create_block, "_init_weights": models.init_weights, **_NORMS},
    "mamba_ssm.modules.block": _from(mamba_ssm, "Block"),
    "mamba_ssm.modules.mamba2": _from(mamba_ssm, "Mamba2"),
    "mamba_ssm.modules.mamba_simple": _from(mamba_ssm, "Mamba") | {"Block": models.BlockWithoutMLP, **_NORMS},
    "mamba_ssm.modules.mha": _lacking("MHA"),
    "mamba_ssm.modules.mlp": _from(mamba_ssm, "GatedMLP"),
    "mamba_ssm.ops.selective_scan_interface": _from(
        mamba_ssm, "mamba_inner_fn mamba_inner_fn_no_out_proj selective_scan_fn"
    )
    | {"mamba_inner_ref": mamba_ssm.mamba_inner_fn, "selective_scan_ref": mamba_ssm.selective_scan_fn}
    | _lacking("bimamba_inner_fn"),
    "mamba_ssm.ops.triton.layer_norm": _NORMS,
    "mamba_ssm.ops.triton.layernorm": _NORMS,  # its name before version 2
    "mamba_ssm.ops.triton.layernorm_gated": _from(mamba_ssm, "layernorm_fn rmsnorm_fn")
    | {"LayerNorm": mamba_ssm.LayerNormGated, "RMSNorm": mamba_ssm.RMSNormGated},
    "mamba_ssm.ops.triton.selective_state_update": _from(mamba_ssm, "selective_state_update"),
    "mamba_ssm.ops.triton.ssd_combined": _from(mamba_ssm, "mamba_chunk_scan_combined mamba_split_conv1d_scan_combined"),
    "mamba_ssm.utils.generation": _from(mamba_ssm, "GenerationMixin InferenceParams"),
    "mamba_ssm.utils.hf": _from(mamba_ssm, "load_config_hf load_state_dict_hf"),
}


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if (package := fullname.partition(".")[0]) not in _VERSIONS:
            return None
        if fullname not in _MODULES:
            raise ModuleNotFoundError(f"Ridgeline stands in for {package}, and lacks {fullname}", name=fullname)
        spec = ModuleSpec(fullname, self, origin=_ORIGIN, is_package=True)
        spec.has_location = True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> NoReturn:
            raise AttributeError(f"Ridgeline stands in for {module.__name__}, and lacks its {name}")

        vars(module).update(_MODULES[module.__name__], __getattr__=missing)
        if module.__name__ in _VERSIONS:
            vars(module)["__version__"] = f"{_VERSIONS[module.__name__]}+ridgeline"
            # Each package has imported its own parts, and some code reaches them as attributes.
            for name in _MODULES:
                if name.startswith(f"{module.__name__}."):
                    __import__(name)


_IMPORTER = _Importer()


def is_stand_in(module: Any) -> bool:
    return getattr(module, "__loader__", None) is _IMPORTER


def install() -> None:
    """Make `import mamba_ssm`, `causal_conv1d` and `fast_hadamard_transform` give Ridgeline's, in this process.

    Call it before those imports. It hides the real packages if they are installed. A second call changes nothing.

    Raises:
        RuntimeError: If one of the real packages has already been imported.
    """
    for name in _VERSIONS:
        if (module := sys.modules.get(name)) is not None and not is_stand_in(module):
            raise RuntimeError(
                f"the real {name} has already been imported; call ridgeline.compat.install() before that"
            )
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)


def uninstall() -> None:
    """Undo `install`. Code that has imported a stand-in keeps it."""
    if _IMPORTER in sys.meta_path:
        sys.meta_path.remove(_IMPORTER)
    for name in _MODULES:
        if is_stand_in(sys.modules.get(name)):
            del sys.modules[name]
