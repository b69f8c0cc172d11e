"""What decides the result of a run."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ridgeline.runtime.checks import integer

_LEARNING_RATES = {"lora": 2e-4, "full": 1e-5}
_WARM_UP_SHARE, _LAST_SHARE = 0.05, 0.1  # of the steps; of the learning rate


@dataclass(frozen=True, kw_only=True)
class Training:
    """The options of `finetune` that decide its result.

    Attributes:
        method: `"lora"` trains adapters on the linear layers, and `"full"` all weights.
        rank: Of the adapters, 16 by default. Their `lora_alpha` is twice that.
        length: The most bases of a window. Longer records are cut, and shorter ones are packed.
        batch_size: The windows of a step, over all ranks.
        epochs: Passes over the training records, 1 by default.
        steps: In place of `epochs`.
        learning_rate: AdamW's highest, by default 2e-4 for LoRA and 1e-5 for all weights. It rises for 5% of the steps,
            and then falls to a tenth along a cosine.
        both_strands: Also train on each record's reverse complement.
        repeat_weight: In the loss, of a base in lower case. Arc used 0.1 for repeats.
        held_out: The share of the records that is kept for validation, at least one. Of a single record, its end is.
        seed: Of the adapters' first values, the held-out records and the order of the windows.
    """

    method: str = "lora"
    rank: int | None = None
    length: int = 8192
    batch_size: int = 4
    epochs: int | None = None
    steps: int | None = None
    learning_rate: float | None = None
    both_strands: bool = True
    repeat_weight: float = 1.0
    held_out: float = 0.05
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in _LEARNING_RATES:
            raise ValueError(f"method is {self.method!r}, expected 'lora' or 'full'")
        for name, least in {"rank": 1, "length": 2, "batch_size": 1, "epochs": 1, "steps": 1, "seed": 0}.items():
            if (value := getattr(self, name)) is not None:
                integer(name, value, least)
        if self.rank is not None and self.method == "full":
            raise ValueError("rank belongs to LoRA, and the method is 'full'")
        if self.epochs is not None and self.steps is not None:
            raise ValueError("give either epochs or steps")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate is {self.learning_rate}, expected a positive number")
        if not 0 <= self.repeat_weight <= 1:
            raise ValueError(f"repeat_weight is {self.repeat_weight}, expected from 0 to 1")
        if not 0 < self.held_out < 1:
            raise ValueError(f"held_out is {self.held_out}, expected a share between 0 and 1")

    def _rate(self, step: int, steps: int) -> float:
        """Return the learning rate of a step, counted from 1."""
        highest, rising = self.learning_rate or _LEARNING_RATES[self.method], math.ceil(_WARM_UP_SHARE * steps)
        if step <= rising:
            return highest * step / rising
        cosine = (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
        return highest * (_LAST_SHARE + (1 - _LAST_SHARE) * cosine)
