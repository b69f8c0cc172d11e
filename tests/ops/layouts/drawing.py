"""Seeded draws of sizes, dtypes and memory layouts."""

import math
import random

import torch

from tests.common import DTYPES

_FP8_NAN = 0x7F  # as a pair of codes it is far from zero too


def poisoned(count, dtype, device):
    """Return memory whose values spoil any result that they reach."""
    if dtype.itemsize == 1:
        return torch.full((count,), 1 if dtype == torch.bool else _FP8_NAN, dtype=torch.uint8, device=device).view(
            dtype
        )
    return torch.full((count,), math.nan if dtype.is_floating_point else 2**30, dtype=dtype, device=device)


class Draw:
    """All choices of one case. No tensor has many more than `most` elements."""

    def __init__(self, seed, device, most):
        self.random, self.device, self.most = random.Random(seed), device, most
        torch.manual_seed(self.random.getrandbits(32))
        self.dtype = self.one_of(torch.bfloat16, *DTYPES)
        # The fast routes want usual operands, so many cases have just one or two that are not.
        self.unusual_share, self.channel_last = self.one_of(0.15, 0.4, 1), self.flip()

    def one_of(self, *options):
        return self.random.choice(options)

    def flip(self, chance=0.5):
        return self.random.random() < chance

    def sizes(self, *options, cost=1):
        """Return a size from each tuple, the earlier ones first, whose product with `cost` is within `most`."""
        found = []
        for sizes in options:
            fitting = [size for size in sizes if size * cost * math.prod(found) <= self.most]
            found.append(self.one_of(*fitting or [min(sizes)]))
        return found

    def divisor(self, number):
        return self.one_of(1, number, *(each for each in range(1, number + 1) if number % each == 0))

    def activation(self, *shape):
        """A sequence's usual layout is the case's, which is channel-last or not."""
        return self.laid_out(torch.randn(shape).to(self.dtype), swapped=self.channel_last and len(shape) > 2)

    def parameter(self, values, **options):
        return self.laid_out(values.to(self.one_of(torch.float32, self.dtype, *DTYPES)), **options)

    def optional(self, *shape):
        return self.parameter(torch.randn(shape)) if self.flip(0.7) else None

    def laid_out(self, values, swapped=False, overlaps=True):
        """Return `values` on the device with their own axis order, gaps and offset, amid poison.

        If it `overlaps`, an axis may instead repeat its first slice through a stride of 0.
        """
        axes, is_unusual = list(range(values.dim())), self.flip(self.unusual_share)

        def rarely(usual, *others):
            return self.one_of(*others) if is_unusual and self.flip(0.3) else usual

        if swapped != rarely(False, True):
            axes[-2:] = reversed(axes[-2:])
        axes = rarely(axes, axes, self.random.sample(axes, len(axes)))
        repeated = rarely(None, None, *axes) if overlaps and values.numel() else None
        stored = values if repeated is None else values.narrow(repeated, 0, 1)
        strides, span = [0] * len(axes), rarely(1, 2, 3)
        for axis in reversed(axes):
            strides[axis] = span
            span = span * max(stored.shape[axis], 1) + rarely(0, 1, 2, 4, 8, 16)
        offset = rarely(0, 1, 2, 3, 4, 8, 16)
        memory = poisoned(offset + span + 16, values.dtype, self.device)
        return memory.as_strided(stored.shape, strides, offset).copy_(stored).expand(values.shape)

    def boundaries(self, batch, length):
        """Return `cu_seqlens` or None, and the number of sequences."""
        if batch > 1 or self.flip(0.6):
            return None, batch
        cuts = sorted(self.random.choices(range(length + 1), k=self.one_of(0, 1, 3, 9)))
        bounds = torch.tensor([0, *cuts, length], dtype=self.one_of(torch.int32, torch.int64))
        return self.laid_out(bounds, overlaps=False), len(cuts) + 1

    def mask(self, batch, length):
        dtype = self.one_of(torch.bool, torch.int64, self.dtype)
        return self.laid_out((torch.rand(batch, length) < 0.8).to(dtype)) if self.flip(0.2) else None
