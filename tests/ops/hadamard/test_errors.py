"""Bad input is refused by name."""

import re

import pytest
import torch

from ridgeline import hadamard, nvfp4
from ridgeline.compat.fast_hadamard_transform import hadamard_transform_28N
from ridgeline.nn import Hadamard, NVFP4Linear

X = torch.ones(2, 64)
CASES = [
    (lambda: hadamard(torch.ones(13696)), ValueError, "pass block_size=128 to transform it in blocks"),
    (lambda: hadamard(torch.ones(576)), ValueError, "pass block_size=192"),
    (lambda: hadamard(torch.ones(2**21)), ValueError, "pass block_size=1048576"),
    (lambda: hadamard(torch.ones(7)), ValueError, "x has width 7, expected a power of two, or 12, 20 or 28 times one"),
    (lambda: hadamard(torch.ones(6)), ValueError, "pass block_size=2"),
    (lambda: hadamard(X, block_size=6), ValueError, "block_size is 6, expected a power of two"),
    (lambda: hadamard(X, block_size=12), ValueError, "does not divide the width of x, 64; the largest that does is 64"),
    (lambda: hadamard(X, block_size=0), ValueError, "block_size is 0, expected 1 or more"),
    (lambda: hadamard(X, block_size=16.0), TypeError, "block_size must be an integer"),
    (lambda: hadamard(torch.ones(())), ValueError, "x has shape ()"),
    (lambda: hadamard([1.0, 2.0]), TypeError, "x must be a tensor, got list"),
    (lambda: hadamard(X.long()), TypeError, "x has dtype torch.int64"),
    (lambda: hadamard(X, torch.ones(())), TypeError, "scale must be a number or None, got Tensor"),
    (lambda: hadamard(X, torch.nan), ValueError, "scale is nan"),
    (lambda: hadamard(X, 1e39), ValueError, "expected a number that is finite in float32"),
    (lambda: hadamard(X, signs=X), ValueError, "signs has shape (2, 64), expected (64,)"),
    (
        lambda: hadamard(X, block_size=16, signs=X[0, :32]),
        ValueError,
        "expected (64,) or, for every block alike, (16,)",
    ),
    (lambda: hadamard(X, signs=X[0].bool()), TypeError, "signs has dtype torch.bool"),
    (lambda: hadamard(X, signs=True), TypeError, "signs must be a tensor, got bool"),
    (lambda: hadamard(X, signs=X[0].to("meta")), ValueError, "signs is on meta"),
    (lambda: hadamard(X, signs=torch.ones(64, requires_grad=True)), ValueError, "signs requires a gradient"),
    (lambda: Hadamard(13696), ValueError, "pass block_size=128"),
    (lambda: Hadamard(block_size=7), ValueError, "block_size is 7"),
    (lambda: Hadamard(random_signs=True), ValueError, "random_signs needs width"),
    (lambda: Hadamard(64, seed=1), ValueError, "seed has no use without random_signs"),
    (lambda: Hadamard(32)(X), ValueError, "x has shape (2, 64), expected (..., width) = (2, 32)"),
    (lambda: hadamard_transform_28N(torch.ones(2**20)), ValueError, "needs a transform of 1835008"),
    (lambda: nvfp4.quantize(X, rotation=128), ValueError, "rotation is 128, which does not divide the width of w"),
    (lambda: nvfp4.quantize(X, rotation=True), TypeError, "rotation must be a size such as 16, got True"),
    (lambda: nvfp4.quantize(X, signs=X[0]), ValueError, "signs belong to a rotation"),
    (lambda: nvfp4.quantize(X, rotation=16, signs=X[0, :8]), ValueError, "signs has shape (8,)"),
    (lambda: NVFP4Linear(48, 4, rotation=32), ValueError, "rotation is 32, which does not divide"),
    (lambda: nvfp4.quantize_model(torch.nn.Linear(48, 4), rotation=48), ValueError, "expected a power of two"),
    (lambda: nvfp4.quantize_model(torch.nn.Linear(48, 4), rotation=True), TypeError, "must be a size such as 16"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CASES, ids=[case[2] for case in CASES])
def test_refusals(call, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        call()
