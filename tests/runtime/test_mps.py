"""The PyTorch fallbacks and Evo 2 use no dtype that Apple's MPS lacks. This watches each operator on the CPU."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ridgeline import nvfp4
from ridgeline.models import Evo2
from ridgeline.ops.norm.api import to_fp8
from ridgeline.runtime import dispatch, e4m3
from tests.models import arc
from tests.ops.layouts.cases import CASES
from tests.ops.layouts.drawing import Draw
from tests.ops.layouts.test_layouts import differentiable, outcome

CPU = torch.device("cpu")
FP8_ACTIVATIONS = ("to_fp8", "rms_norm_fp8")  # only for fp8="all", which MPS is refused


class LikeMps(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        dtypes = {each.dtype for each in tree_leaves((args, kwargs, results)) if isinstance(each, torch.Tensor)}
        lacking = {torch.float64, torch.complex128} | (set() if operator.is_view else {e4m3.E4M3})
        assert not dtypes & lacking, f"{operator} takes or gives {dtypes & lacking}"
        return results


@pytest.fixture(autouse=True)
def _see_inside_operations(monkeypatch):
    """A dispatch mode otherwise sees each as one opaque operator."""
    monkeypatch.setattr(dispatch, "is_eager", lambda: True)


@pytest.fixture
def no_casts(monkeypatch):
    monkeypatch.setattr(e4m3, "has_casts", lambda device: False)


@pytest.mark.parametrize("cast", [torch.Tensor.double, to_fp8])
def test_the_watch_sees_a_cast(cast):
    with pytest.raises(AssertionError, match=r"aten\._to_copy"), LikeMps():
        cast(torch.ones(3, 16))


def test_conversions_by_arithmetic_equal_the_casts(no_casts):
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.view(e4m3.E4M3).float()
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        torch.testing.assert_close(e4m3.widened(codes, dtype), values.to(dtype), rtol=0, atol=0, equal_nan=True)
    ties = (values[:126] + values[1:127]) / 2
    sizes = torch.cat([values[:127], ties, ties.nextafter(0 * ties), ties.nextafter(2 * ties)])
    given = torch.cat([sizes, -sizes, (12 * torch.rand(9999) - 8).exp(), torch.tensor([1e-40, math.nan])])
    assert torch.equal(e4m3.rounded(given).view(torch.uint8), given.to(e4m3.E4M3).view(torch.uint8))


@pytest.mark.parametrize("name", [name for name in CASES if name not in FP8_ACTIVATIONS])
def test_operations(no_casts, name):
    checked = 0
    for seed in range(8):
        case = CASES[name](Draw(f"{name} {seed}", CPU, 2**9))
        if any(getattr(each, "dtype", None) is torch.float64 for each in case.operands.values()):
            continue
        with LikeMps():
            checked += len(outcome(case, case.operands, differentiable(case), lambda _, y: torch.ones_like(y)))
    assert checked


def test_moving_packed_weights():
    packed = nvfp4.quantize(torch.randn(4, 32))
    with LikeMps():
        assert packed.to("meta").scales.dtype is e4m3.E4M3


@pytest.mark.parametrize("weights", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize("needs_fp8", [False, True])
def test_evo2(monkeypatch, tmp_path, weights, needs_fp8):
    def jobs():
        config = arc.keys(use_fp8_input_projections=needs_fp8)
        model = Evo2.from_pretrained(tmp_path / "arc.pt", config=config, device=CPU, weights=weights)
        return model.score([arc.dna(50)]), model.generate([arc.dna(20)], 3, seed=0).sequences

    torch.save(arc.checkpoint(), tmp_path / "arc.pt")
    scores, drawn = jobs()
    monkeypatch.setattr(e4m3, "has_casts", lambda device: False)
    with LikeMps():
        found = jobs()
    assert torch.equal(found[0], scores) and found[1] == drawn
