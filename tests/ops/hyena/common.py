"""Inputs and comparisons that the Hyena tests share."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from hypothesis import strategies as st

import ridgeline
from ridgeline.ops.hyena import reference
from tests.common import assert_accurate, assert_gradients, sequence


def streams(*args, **kwargs):
    return [sequence(*args, **kwargs) for _ in range(3)]


def random_log_poles(groups, modes):
    log_poles = -torch.empty(groups, modes).uniform_(math.log(1e-6), math.log(30)).exp()
    log_poles[0, 0] = 0
    return log_poles


@dataclass
class Filter:
    """Random weights of either kind, with the calls that go with them."""

    weights: tuple
    skip: torch.Tensor

    @classmethod
    def make(cls, kind, channels, groups, device):
        """`kind` is like "fir7" or "modal16"."""
        size = int(kind.lstrip("firmodal"))
        weights = [torch.randn(groups, size) / size**0.5]
        if kind.startswith("modal"):
            weights.append(random_log_poles(groups, size))
            weights[0] *= (1e-3 - weights[1]).clamp(max=1).sqrt()  # so that slow modes do not drown the rest
        return cls(tuple(w.to(device) for w in weights), torch.randn(channels).to(device))

    @property
    def modal(self):
        return len(self.weights) == 2

    def __call__(self, x1, x2, v, **options):
        function = ridgeline.hyena_modal if self.modal else ridgeline.hyena_fir
        return function(x1, x2, v, *self.weights, self.skip, **options)

    def step(self, x1, x2, v, state):
        function = ridgeline.hyena_modal_step if self.modal else ridgeline.hyena_fir_step
        return function(x1, x2, v, *self.weights, self.skip, state=state)

    def reference(self, x1, x2, v, state=None, dtype=torch.float64):
        function = reference.hyena_modal if self.modal else reference.hyena_fir
        return function(x1, x2, v, *self.weights, self.skip, state, dtype)

    def state(self, sequences, dtype=torch.float32):
        size = self.weights[0].shape[1] - (not self.modal)
        return torch.randn(sequences, len(self.skip), size).to(self.skip.device, torch.float32 if self.modal else dtype)

    def check(self, x1, x2, v, state=None):
        found = self(x1, x2, v, initial_state=state, return_final_state=True)
        assert found[0].dtype == x1.dtype
        assert found[1].dtype == (torch.float32 if self.modal else x1.dtype)
        exact, plain = self.reference(x1, x2, v, state), self.reference(x1, x2, v, state, x1.dtype)
        for triple in zip(found, exact, plain, strict=True):
            assert_accurate(*triple)
        return found


def make_mixer(kind, channels, device, dtype=torch.float32, **options):
    size = {"modes" if kind.startswith("modal") else "taps": int(kind.lstrip("firmodal"))}
    mixer = ridgeline.nn.HyenaMixer(channels, **size, **options, dtype=dtype).requires_grad_(False)
    for parameter in (mixer.short_bias, mixer.skip):
        if parameter is not None:
            parameter.normal_()
    return mixer.to(device)


def mixer_reference(mixer, z, dtype=torch.float64, lengths=None):
    short, bias = mixer.short_weight, mixer.short_bias
    if not mixer.interleaved:
        order = torch.arange(z.shape[-1], device=z.device).view(3, -1).T.flatten()
        z, short, bias = z[..., order], short[order], None if bias is None else bias[order]
    weights = mixer.residues if mixer.taps is None else mixer.taps
    parameters = [short, bias, weights, mixer.log_poles, mixer.skip]
    if lengths is None:
        return reference.block(z, *parameters, dtype)
    # Widened once for all sequences, or autograd would round each one's gradients and add them in 16 bits.
    wide = [each if each is None else each.to(torch.promote_types(each.dtype, dtype)) for each in parameters]
    return torch.cat([reference.block(part, *wide, dtype) for part in z.split(lengths, 1) if part.numel()], 1)


@st.composite
def views(draw, shape, device):
    """A tensor of `shape` with any axis order, gaps and offset. What lies round it is NaN."""
    order = draw(st.sampled_from([(0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 0, 2)]))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    margins = [draw(st.sampled_from([0, 0, 1, 4])) for _ in shape]
    sizes = [size * step + 2 * margin for size, step, margin in zip(shape, steps, margins, strict=True)]
    base = torch.full([sizes[axis] for axis in order], math.nan, device=device)
    cuts = tuple(slice(m, m + size * step, step) for size, step, m in zip(shape, steps, margins, strict=True))
    return base.permute([order.index(axis) for axis in range(3)])[cuts].copy_(torch.randn(shape))


def check_gradients(inner, inputs, state=None, lengths=None, mask=None):
    """With a state, the final state has a gradient too."""
    bounds = torch.tensor([0, *lengths]).cumsum(0) if lengths else None

    def run():
        options = {"cu_seqlens": bounds.to(inputs[0].device)} if lengths else {}
        found = inner(*inputs, initial_state=state, return_final_state=True, padding_mask=mask, **options)
        return found[: 1 + (state is not None)]

    def exact(dtype):
        kept = inputs if mask is None else [torch.where(mask[:, None], x, 0) for x in inputs]
        if lengths:
            parts = [
                inner.reference(*(x[..., start:end] for x in kept), None if state is None else state[i, None], dtype)
                for i, (start, end) in enumerate(pairwise(bounds.tolist()))
            ]
            found = torch.cat([y for y, _ in parts], 2), torch.cat([final for _, final in parts])
        else:
            found = inner.reference(*kept, state, dtype)
        return found[: 1 + (state is not None)]

    return assert_gradients(run, exact, [*inputs, *inner.weights, inner.skip, state])
