"""Replace and restore the `forward` of the modules that an integration knows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any

from torch import nn

from ridgeline.integrations import leftovers, mlp, norms, packed, short_conv, transformers, vortex
from ridgeline.integrations.decisions import known_base
from ridgeline.integrations.generate import api as generate
from ridgeline.nn import layers

_NAMES_SHOWN = 3
_HOOKED_FORWARD = "_old_forward"  # what a hook of Hugging Face's accelerate calls


@dataclass(frozen=True)
class Report:
    """What `accelerate`, `restore` or `quantize_model` did. Each dictionary maps a module's name to a description.

    Attributes:
        replaced: Modules that run on Ridgeline, and as what.
        restored: Modules that have their own `forward` back.
        left: Modules that were left alone, and why.
        generation: Models whose `generate` takes the fast loop where a call allows it, or why it never does.
        parameters: From `quantize_model`: the number of values that each module's own weights have or stand for.
        norms: transformers' RMSNorms that now run on Ridgeline, or that `restore` has given their own `forward` back.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    restored: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    generation: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, int] | None = None
    norms: tuple[str, ...] = ()

    def _share(self, names: Iterable[str]) -> float:
        counts = self.parameters or {}
        return sum(counts.get(name, 0) for name in names) / max(sum(counts.values()), 1)

    @property
    def converted_share(self) -> float:
        """The share of all parameters that is quantised, from 0 to 1."""
        return self._share(self.replaced)

    def __str__(self) -> str:
        lines = []
        for title, entries in (("Replaced", self.replaced), ("Restored", self.restored), ("Left alone", self.left)):
            if entries:
                lines.append(f"{title}: {len(entries)}")
            for description in dict.fromkeys(entries.values()):
                names = [name or "(the model)" for name, text in entries.items() if text == description]
                more = ", ..." if len(names) > _NAMES_SHOWN else ""
                if self.parameters:
                    names.sort(key=lambda name: -(self.parameters or {}).get(name, 0))
                    description += f" ({self._share(names):.1%})"
                lines += [f"  {len(names)} x {description}", f"      {', '.join(names[:_NAMES_SHOWN])}{more}"]
        if self.norms:
            lines.append(f"RMSNorms: {len(self.norms)}")
        if self.parameters and lines:
            lines.append(f"Quantised: {self.converted_share:.1%} of {sum(self.parameters.values()):,} parameters")
        lines += [f"Generation{name and f' by {name}'}: {text}" for name, text in self.generation.items()]
        return "\n".join(lines) or "Nothing changed."

    __repr__ = __str__


class Forward:
    """An instance's replacement `forward`. Unlike a closure, it follows its module through copies.

    Pickled models name this class and the function that it holds, so neither may move.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function = function
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)


def named_modules(model: Any) -> Iterable[tuple[str, nn.Module]]:
    # evo2.Evo2 is a plain object round its module.
    root = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    if not isinstance(root, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module or an evo2.Evo2, got {type(model).__name__}")
    return root.named_modules()


def innermost_forward(module: nn.Module) -> tuple[str, Any]:
    """Return the attribute to replace, and what already stands there in place of the class's own forward."""
    slot = _HOOKED_FORWARD if {"_hf_hook", _HOOKED_FORWARD} <= vars(module).keys() else "forward"
    return slot, layers.replaced_forward(module, slot)


def _put_back(module: nn.Module, slot: str, forward: Any = None) -> None:
    del vars(module)[slot]
    if forward is not None or slot == _HOOKED_FORWARD:
        vars(module)[slot] = MethodType(type(module).forward, module) if forward is None else forward


def _pass_packing_on(model: nn.Module) -> None:
    """Make a transformers model tell its accelerated mixers where a packed batch's texts start."""
    mixers = {name: module for name, module in model.named_modules() if transformers.is_mixer(module)}
    left = [name for name, mixer in mixers.items() if not isinstance(innermost_forward(mixer)[1], Forward)]
    if len(left) < len(mixers):
        slot, current = innermost_forward(model)
        inner = current.inner if isinstance(current, packed.ModelForward) else current
        vars(model)[slot] = packed.ModelForward(model, inner, f"{left[0]} was left alone" if left else None)


def _replace_norms(modules: dict[str, nn.Module]) -> Iterator[str]:
    for name in norms.find(modules):
        slot, current = innermost_forward(modules[name])
        if current is None or isinstance(current, Forward):
            vars(modules[name])[slot] = current or Forward(norms.forward, modules[name])
            yield name


def accelerate(model: Any, *, recompute: bool = False) -> Report:
    """Make the layers that Ridgeline knows run on its kernels, in place, and report what was done.

    Parameters, forward hooks and the `state_dict` stay as they are, though an MLP's gate and up weights move into one
    allocation. A transformers model's `generate` takes the fast loop. A second call changes nothing.

    Args:
        model: Any module, or an `evo2.Evo2`. Ridgeline knows vortex's Hyena layers, transformers' Mamba and Mamba-2
            mixers, its RMSNorms and some of its short convolutions, and gated MLPs of any class.
        recompute: MLPs keep no intermediate activations for the backward pass; see `gated_mlp`.
    """
    modules, layouts = dict(named_modules(model)), dict[nn.Module, Any]()
    report = Report()
    for name, module in modules.items():
        decision = vortex.inspect(module) or transformers.inspect(module) or short_conv.inspect(module)
        decision = decision or mlp.inspect(module, recompute, layouts)
        if decision is None:
            continue
        description, function = decision
        slot, current = innermost_forward(module)
        if function is None:
            report.left[name] = description
        elif current is not None and not isinstance(current, Forward):
            report.left[name] = f"{type(module).__name__}: something else has replaced its forward"
        else:
            vars(module)[slot] = current if current and current.function is function else Forward(function, module)
            report.replaced[name] = description
    report = replace(report, norms=tuple(_replace_norms(modules)))
    replaced = (modules[name] for name in report.replaced)
    mlp.lay_out({module: layouts[module] for module in replaced if module in layouts}, modules.values())
    for module in modules.values():
        if known_base(module, packed.MODELS):
            _pass_packing_on(module)
    for name, module in modules.items():
        if loop := generate.install(module):
            report.generation[name] = loop
    large = leftovers.find(modules, [*report.replaced, *report.left])
    if not (report.replaced or report.norms or report.left):
        report.left[""] = f"{type(model).__name__}: it has no layer that Ridgeline knows"
    report.left.update(large | report.left)
    return report


def restore(model: Any) -> Report:
    """Undo `accelerate`, in place, and report what was done."""
    report = Report()
    for name, module in named_modules(model):
        generate.uninstall(module)
        slot, current = innermost_forward(module)
        if isinstance(current, packed.ModelForward):
            _put_back(module, slot, current.inner)
        elif isinstance(current, Forward) and current.function is norms.forward:
            _put_back(module, slot)
            report = replace(report, norms=(*report.norms, name))
        elif isinstance(current, Forward):
            _put_back(module, slot)
            if current.function in mlp.FORWARDS:
                mlp.undo_layout(module)
            report.restored[name] = type(module).__name__
        elif current is not None and any(isinstance(value, Forward) for value in vars(module).values()):
            report.left[name] = f"{type(module).__name__}: a hook has wrapped Ridgeline's forward; remove it first"
    return report


def generation_fallback(model: Any) -> str | None:
    """Return why the last `generate` of an accelerated transformers model took transformers' loop, or else None."""
    for _, module in named_modules(model):
        if isinstance(own := vars(module).get("generate"), generate.Generate):
            return own.fallback
    return "accelerate has not given this model the fast loop; its report says why"
