"""Recognise a gated MLP by what it computes.

Its `forward` runs once on a symbol, with stand-ins for its layers. The graph that this gives must be
`down(activation(gate(x)) * up(x))` and nothing else, where gate and up may be the halves of one layer.
"""

from __future__ import annotations

import copy
import operator
import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

_PRODUCTS = (operator.mul, torch.mul, "mul")
_FUNCTIONS = {nn.functional.silu: "silu", nn.functional.gelu: "gelu"}


class Layout(NamedTuple):
    layers: tuple[str, ...]  # gate, up and down, or the first two as one
    attribute: str | None  # that holds the activation
    function: str | None = None  # or the activation's name, if `forward` spells it out


def is_linear(layer: Any) -> bool:
    return hasattr(layer, "in_features") and hasattr(layer, "out_features")


def may_be_mlp(module: nn.Module) -> bool:
    return sum(map(is_linear, module.children())) in (2, 3) and not hasattr(module, "in_features")


def _part(x: torch.Tensor, index: int, chunks: int, dim: int) -> torch.Tensor:
    return x.chunk(chunks, dim)[index]


class _Symbol(Proxy):
    """Code that asks whether it has a tensor must take the branch that it does take."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Tensor

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Proxy, ...]:
        """A plain symbol would not know how many there are."""
        return tuple(
            self.tracer.create_proxy("call_function", _part, (self, i, chunks, dim), {}) for i in range(chunks)
        )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = None, kwargs: Any = None) -> Any:
        if function is torch.chunk:
            return cls.chunk(*args, **kwargs or {})
        return super().__torch_function__(function, types, args, kwargs)


class _Tracer(GraphAppendingTracer):
    def __init__(self) -> None:
        super().__init__(Graph())
        self.symbols: list[weakref.ref[Proxy]] = []

    def proxy(self, node: Node) -> Proxy:
        self.symbols.append(weakref.ref(symbol := _Symbol(node, self)))
        return symbol

    def call(self, name: str, *args: Any, **keywords: Any) -> Proxy:
        return self.create_proxy("call_module", name, args, keywords)

    def create_arg(self, a: Any) -> Any:
        return a.node if type(a) is _Symbol else super().create_arg(a)


def _trace(module: nn.Module, training: bool) -> Graph | None:
    """Return None if `forward` needs real values, or keeps anything. The module itself is not touched."""
    tracer, stand_in = _Tracer(), object.__new__(type(module))
    names = [*(name for name, _ in module.named_children()), *(n for n, v in vars(module).items() if _is_function(v))]
    before = {name: copy.copy(v) if type(v) in (list, dict, set) else v for name, v in vars(module).items()}
    before |= {name: partial(tracer.call, name) for name in names} | {"training": training, "_modules": {}}
    vars(stand_in).update(before)
    try:
        result = type(module).forward(stand_in, tracer.create_proxy("placeholder", "x", (), {})).node
    except Exception:  # anyone's code, which a symbol need not suit
        return None
    tracer.graph.output(result)
    is_unchanged = vars(stand_in).keys() == before.keys() and all(vars(stand_in)[n] is v for n, v in before.items())
    return tracer.graph if is_unchanged and all(symbol() is None for symbol in tracer.symbols) else None


def _is_function(value: Any) -> bool:
    return any(value is function for function in _FUNCTIONS)


def _input_of(node: Any) -> Any:
    """Return the one argument of a call."""
    return node.args[0] if isinstance(node, Node) and len(node.args) == 1 and not node.kwargs else None


def _halved(node: Any, index: int) -> Any:
    """Return what `node` is that half of, along the last axis."""
    is_half = isinstance(node, Node) and node.target is _part and node.args[1:] == (index, 2, -1)
    return node.args[0] if is_half else None


def _layout(module: nn.Module, graph: Graph) -> Layout | None:
    x, *nodes, output = graph.nodes

    def is_layer(node: Any, source: Any) -> bool:
        is_call = source is not None and _input_of(node) is source and node.op == "call_module"
        return is_call and is_linear(getattr(module, node.target))

    down: Any = output.args[0]
    product = _input_of(down)
    if not (is_layer(down, product) and product.op != "call_module" and product.target in _PRODUCTS):
        return None
    for activated, up in (product.args, product.args[::-1]) if len(product.args) == 2 and not product.kwargs else ():
        if not isinstance(activated, Node) or any(activated.kwargs.values()) or len(activated.args) != 1:
            continue
        gate, both = activated.args[0], _halved(up, 1)
        if is_layer(gate, x) and is_layer(up, x) and len(nodes) == 5:
            layers: list[Any] = [gate, up, down]
        elif both is not None and _halved(gate, 0) is both and is_layer(both, x) and len(nodes) == 6:
            layers = [both, down]
        else:
            continue
        names = tuple(layer.target for layer in layers)
        if len(set(names)) < len(names):
            return None
        if activated.op == "call_module":
            return Layout(names, str(activated.target))
        if activated.target in _FUNCTIONS:
            return Layout(names, None, _FUNCTIONS[activated.target])  # type: ignore[index]
    return None


def find(module: nn.Module) -> Layout | None:
    """It must be the same in training and in evaluation."""
    graphs = [_trace(module, training) for training in (False, True)]
    found = {None if graph is None else _layout(module, graph) for graph in graphs}
    return found.pop() if len(found) == 1 else None
