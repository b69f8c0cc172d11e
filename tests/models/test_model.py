"""The network's logits, against a float64 model and against vortex."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline.bench.evo2_baselines import vortex_on
from ridgeline.models import Evo2, Evo2Cache
from ridgeline.models.evo2 import fp8
from tests import vortex_models
from tests.common import is_hopper
from tests.models import arc


def tokens(sequence, device):
    return torch.tensor([list(sequence.encode())], device=device)


def assert_near(found, expected, tolerance=1e-4):
    torch.testing.assert_close(
        found.cpu().double(), expected.cpu().double(), rtol=0, atol=tolerance * float(expected.abs().max())
    )


def test_logits_are_the_definition_s(file, stored, device):
    model, sequence = Evo2.from_pretrained(file, config=arc.keys(), device=device, dtype=torch.float32), arc.dna(150)
    assert_near(model(tokens(sequence, device))[0], arc.outputs(stored, sequence)["logits"])


def test_logits_are_vortex_s(vortex, file, load, real_device):
    given = tokens(arc.dna(200), real_device)
    with vortex_on(real_device), torch.backends.cudnn.flags(allow_tf32=False):
        theirs = vortex_models.load(file, arc.keys(use_hcs_kernel=False, use_hcm_kernel=False, use_hcl_kernel=False))
        narrow = theirs(given)[0].float()
        theirs.blocks[3].inner_mha_cls.rotary_emb._seq_len_cached = 0
        expected = theirs.float()(given)[0]
    assert_near(load()(given), expected)
    assert (load(torch.bfloat16)(given) - expected).norm() < 1.2 * (narrow - expected).norm()


@given(lengths=st.lists(st.integers(0, 140), min_size=1, max_size=4).filter(any))
def test_chunks_and_packing_equal_single_passes(load, real_device, lengths):
    model, cache, whole = load(), Evo2Cache(), tokens(arc.dna(sum(lengths)), real_device)
    parts = [part for part in whole.split(lengths, 1) if part.numel()]
    assert_near(torch.cat([model(part, cache=cache) for part in parts], 1), model(whole))
    assert cache.length == sum(lengths)
    packed = model(whole, cu_seqlens=torch.tensor([0, *lengths], device=real_device).cumsum(0))
    assert_near(packed, torch.cat([model(part) for part in parts], 1))


def test_forks_go_on_apart_and_a_failed_call_changes_nothing(load, real_device):
    model, cache, prefix = load(), Evo2Cache(), arc.dna(40)
    model(tokens(prefix, real_device), cache=cache)
    with model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(tokens("TTTT", real_device), cache=cache)
    for own, rest in ((cache.fork(), "GATTACA"), (cache.fork(), "C"), (cache, "CCAT")):
        found = [model(tokens(rest[a:b], real_device), cache=own) for a, b in pairwise(sorted({0, 1, len(rest)}))]
        assert_near(torch.cat(found, 1), model(tokens(prefix + rest, real_device))[:, len(prefix) :])


def test_gradients(load, stored, real_device):
    model, sequence, name = load().requires_grad_(), arc.dna(50), "blocks.2.filter.residues"
    model(tokens(sequence, real_device))[0, -1, 65].backward()
    leaf = stored[name].clone().requires_grad_()
    arc.outputs(stored | {name: leaf}, sequence)["logits"][-1, 65].backward()
    assert_near(model.get_parameter(name).grad, leaf.grad, 1e-3)
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_what_is_refused(load, real_device):
    model, given, cache = load(max_seqlen=8), tokens("ACGTAC", real_device), Evo2Cache()
    model(given, cache=cache)
    for call, error, message in (
        (lambda: model(given, cache=cache), ValueError, "12 tokens, and the model was trained on 8"),
        (lambda: model(given[:, :1].repeat(2, 1), cache=cache), ValueError, "expected the cache's 1"),
        (lambda: model(given, cache=Evo2Cache(), cu_seqlens=torch.tensor([0, 6])), ValueError, "cannot go with"),
        (lambda: model(given, cu_seqlens=torch.tensor([0, 5], device=real_device)), ValueError, "runs from 0 to 5"),
        (lambda: model(given.float()), TypeError, "tokens has dtype"),
        (lambda: model(given[0]), ValueError, "tokens has shape"),
        (lambda: load(torch.float16), TypeError, "float16 cannot hold"),
        (lambda: load().half()(given), TypeError, "float16 cannot hold"),
        (
            lambda: torch.autocast(real_device.type, torch.float16)(model.forward)(given),
            TypeError,
            "float16 cannot hold",
        ),
        (lambda: load().bfloat16().embed(["AC"], "blocks.2"), TypeError, "load it with dtype="),
        (lambda: load(use_fp8_input_projections=True).requires_grad_()(given), RuntimeError, "no gradients"),
    ):
        with pytest.raises(error, match=message):
            call()


def test_fp8_projections(load, stored, real_device):
    model, sequence = load(use_fp8_input_projections=True), arc.dna(60)
    table = model.blocks[0].projections.table.cpu().double()[list(sequence.encode())]

    def rounded(x, scale):
        return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() / scale

    def project(index, x, weight):
        product = (rounded(x, 50 + index) if is_hopper(real_device) or index == 0 else x) @ rounded(
            weight, 300 + index
        ).T
        if index == 0:  # whose norm is in bf16, which moves some inputs to the next E4M3 value
            assert (table - product).norm() < 0.03 * product.norm()
        return table if index == 0 else product

    found, expected = model(tokens(sequence, real_device))[0].cpu(), arc.outputs(stored, sequence, project)["logits"]
    dense = arc.outputs(stored, sequence)["logits"]
    assert (found - expected).norm() < (0.3 if is_hopper(real_device) else 1e-3) * (dense - expected).norm()


def test_hopper_s_accumulator_by_hand():
    def product(a, b):
        return fp8.hopper_matmul(*(torch.tensor([each]).to(fp8.E4M3) for each in (a, b))).item()

    # Beside 2^16 the unit is 8, so 7 is lost and -9 is cut toward zero.
    assert product([256.0, 7, -9], [256.0, 1, 1]) == 2**16 - 8
    # Small products survive together in a step of their own, but not one by one after a large sum.
    assert product([1.0] * 32 + [256], [1.0] * 32 + [256]) == 2**16 + 32
    assert product([256] + [1.0] * 63, [256] + [1.0] * 63) == 2**16


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1920, 4096])
def test_the_emulated_accumulator_is_hopper_s_bit_for_bit(width):
    if not is_hopper(torch.device("cuda:0")):
        pytest.skip("needs Hopper")
    one = torch.ones((), device="cuda")
    a, b = (fp8.to_e4m3(torch.randn(rows, width, device="cuda") ** 3, 8 * one) for rows in (512, 3 * width))
    expected = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=True)
    assert torch.equal(fp8.hopper_matmul(a, b), expected)
    assert torch.equal(fp8.hopper_matmul(a[:2].cpu(), b.cpu()), expected[:2].cpu())
