"""Draw the log-likelihood along the longest records."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ridgeline.io import outputs
from ridgeline.runtime.launch import ceil_div

_MOST_PANELS, _MOST_POINTS = 16, 400
_LONGEST_LABEL = 60


class _Panel(NamedTuple):
    name: str
    length: int
    step: int  # the bases of a point
    positions: list[float]
    means: list[float]


def _label(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else f"...{text[-_LONGEST_LABEL:]}"


class Plot:
    def __init__(self) -> None:
        self._panels: list[_Panel] = []
        self._records = 0

    def add(self, name: str, start: int, values: Tensor) -> None:
        self._records += 1
        length, step = start + len(values), ceil_div(len(values), _MOST_POINTS)
        if len(self._panels) == _MOST_PANELS:
            shortest = min(reversed(self._panels), key=lambda panel: panel.length)
            if length <= shortest.length:
                return
            self._panels.remove(shortest)
        bins = values.split(step)
        middles = [start + i * step + (len(own) + 1) / 2 for i, own in enumerate(bins)]
        self._panels.append(_Panel(name, length, step, middles, torch.stack([own.mean() for own in bins]).tolist()))

    def save(self, path: Path, model: str) -> None:
        from matplotlib.figure import Figure

        rows = max(len(self._panels), 1)
        figure = Figure(figsize=(10, 1 + 1.6 * rows), layout="constrained")
        for axes, panel in zip(figure.subplots(rows, sharey=True, squeeze=False)[:, 0], self._panels, strict=False):
            axes.plot(panel.positions, panel.means, linewidth=0.9)
            averaged = f", means of {panel.step:,} bases" if panel.step > 1 else ""
            axes.set_title(_label(panel.name) + averaged, loc="left", fontsize=10, parse_math=False)
            axes.set_xlim(0, panel.length + 1)
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.spines[["top", "right"]].set_visible(False)
        chosen = f", the {len(self._panels)} longest of {self._records:,} records" if self._records > rows else ""
        figure.suptitle(f"Log-likelihood under {_label(model)}{chosen}", parse_math=False)
        figure.supxlabel("position", fontsize=10)
        figure.supylabel("nats a base", fontsize=10)
        with outputs.replacing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=130)
