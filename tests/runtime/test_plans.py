"""A plan serves only calls like the one that it was made for, also by way of its shortcut."""

from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from ridgeline.runtime import plans


class Call(NamedTuple):
    x: Any
    weight: Any = None
    flag: Any = False


X, WEIGHT = torch.ones(4, 6), torch.ones(6, 6)
OTHERS = {
    "shape": Call(X, torch.ones(6, 7)),
    "strides": Call(X, WEIGHT.T),
    "dtype": Call(X, WEIGHT.half()),
    "device": Call(X, WEIGHT.to("meta")),
    "gradient": Call(X, WEIGHT.clone().requires_grad_()),
    "subclass": Call(X, WEIGHT.as_subclass(type("Other", (torch.Tensor,), {}))),
    "sparse": Call(X, WEIGHT.to_sparse_csr()),
    "negated": Call(X, torch._neg_view(WEIGHT)),
    "zeros without memory": Call(X, torch._efficientzerotensor(6, 6)),
    "array": Call(X, WEIGHT, np.ones(2)),
    "absent": Call(X),
    "list": Call(X, [1]),
    "flag": Call(X, WEIGHT, True),
    "none": Call(X, WEIGHT, None),
    "no tensor": Call(3, WEIGHT),
}


@pytest.fixture(params=["guards", "signatures"])
def known(request, monkeypatch):
    if request.param == "signatures":
        monkeypatch.setattr(plans, "TensorGuards", None)
    found = plans.Plans()
    for _ in range(3):
        assert found.get("variant", Call(X, WEIGHT), lambda: "plan") == "plan"
    return found


@pytest.mark.parametrize("change", OTHERS)
def test_any_difference_finds_nothing(known, change):
    assert known.find("variant", OTHERS[change]) is None


def test_other_addresses_find_it_and_other_variants_do_not(known):
    assert known.find("variant", Call(X.clone(), torch.ones(37)[1:].view(6, 6))) == "plan"
    assert known.find("other", Call(X, WEIGHT)) is None
    known.clear()
    assert known.find("variant", Call(X, WEIGHT)) is None


def test_a_plan_without_gradients_is_not_taken_with_them():
    found, call = plans.Plans(), Call(X, WEIGHT.clone().requires_grad_())
    with torch.no_grad():
        assert [found.get(0, call, lambda: "plan") for _ in range(3)] == ["plan"] * 3
    assert found.find(0, call) is None


def test_a_repeated_call_takes_the_shortcut(monkeypatch):
    found = plans.Plans()
    for _ in range(2):
        found.get(0, Call(X, WEIGHT), lambda: "plan")
    monkeypatch.setattr(plans, "_signature", None)
    assert found.find(0, Call(X, WEIGHT)) == "plan"
