"""Inputs and routes for the family's tests."""

import torch

from ridgeline.ops.ssd import routes


def inputs(
    device, dtype=torch.bfloat16, batch=1, length=150, heads=2, channels=16, groups=1, states=16, sequences=None
):
    def activation(*shape):
        return torch.randn(batch, length, *shape).to(device, dtype)

    found = {
        "x": activation(heads, channels),
        "dt": activation(heads),
        "A": -torch.logspace(-1.5, 1, heads, device=device),
    }
    found |= {"B": activation(groups, states), "C": activation(groups, states), "D": torch.randn(heads, device=device)}
    found |= {"dt_bias": torch.randn(heads, device=device) - 2, "dt_softplus": True}
    return found | {"initial_state": torch.randn(sequences or batch, heads, channels, states, device=device)}


def force(monkeypatch, **changes):
    choose = routes.choose
    monkeypatch.setattr(routes, "choose", lambda *arguments: choose(*arguments)._replace(**changes))
