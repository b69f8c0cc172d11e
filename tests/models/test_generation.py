"""Generation, against the float64 model on the whole of each sequence."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline.models import Evo2
from tests.common import skip_without_fp8
from tests.models import arc
from tests.models.test_jobs import FEWER
from tests.models.test_model import assert_near


@FEWER
@given(
    lengths=st.lists(st.sampled_from([1, 2, 17, 17, 64, 150]), min_size=1, max_size=4),
    repeated=st.booleans(),
    chunk_size=st.sampled_from([None, 40, 130]),
)
def test_log_probs_are_those_of_the_whole_sequence(load, stored, lengths, repeated, chunk_size):
    prompts = [arc.dna(length, seed) for seed, length in enumerate(lengths)] * (2 if repeated else 1)
    found = load().generate(prompts, 6, seed=0, alphabet="ACGT", chunk_size=chunk_size)
    assert [len(new) for new in found.sequences] == [6] * len(prompts)
    expected = [arc.log_probs(stored, prompt + new)[-6:] for prompt, new in zip(prompts, found.sequences, strict=True)]
    assert_near(found.log_probs, torch.stack(expected))


@pytest.mark.parametrize("rows", [1, 3, 20])
@pytest.mark.parametrize(("needs_fp8", "fp8"), [(False, "auto"), (True, "auto"), (False, "all")])
def test_16_and_8_bits(file, stored, real_device, rows, needs_fp8, fp8):
    if fp8 == "all":
        skip_without_fp8(real_device)
    keys = arc.keys(use_fp8_input_projections=needs_fp8)
    model = Evo2.from_pretrained(file, config=keys, device=real_device, dtype=torch.bfloat16, fp8=fp8)
    prompts = [arc.dna(20, seed) for seed in range(rows)]
    found = model.generate(prompts, 60 // rows + 6, seed=0, alphabet="ACGT")
    whole, count = [a + b for a, b in zip(prompts, found.sequences, strict=True)], found.log_probs.shape[1]
    exact = torch.stack([arc.log_probs(stored, each)[-count:] for each in whole]).cpu()
    scored = torch.stack([model.log_probs(each)[-count:] for each in whole]).cpu()
    assert (found.log_probs - exact).norm() < 2 * (scored - exact).norm()


def test_greedy_takes_the_likeliest_of_all_tokens(load):
    model, prompt = load(), "|D__BACTERIA;P__X|ACGT"
    tokens = torch.tensor([list(prompt.encode())], device=model.device)
    for _ in range(5):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(2)], 1)
    expected = "".join(chr(max(token, 32)) for token in tokens[0, -5:].tolist())
    assert model.generate([prompt], 5, top_k=1).sequences == [expected]


def test_seeds_streams_and_copies(load):
    model, heard = load(), []
    found = model.generate(["ACGT"] * 2, 20, seed=7, temperature=9, on_bases=heard.append).sequences
    assert found == ["".join(row) for row in zip(*heard, strict=True)]
    assert found[0] != found[1]
    assert pickle.loads(pickle.dumps(model)).generate(["ACGT"] * 2, 20, seed=7, temperature=9).sequences == found


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.register_forward_hook(lambda _, __, x: x.flip(2)),
        lambda block: setattr(block, "mlp", torch.nn.Tanh()),
        lambda block: block.mlp.l3.weight.neg_(),
    ],
)
def test_changes_after_a_call(load, change):
    model, prompts = load(), ["ACGTA", "GG", "ACGTA"]
    before = model.generate(prompts, 5, seed=0, alphabet="ACGT")
    change(model.blocks[1])
    found = model.generate(prompts, 5, seed=0, alphabet="ACGT", chunk_size=3)
    assert not torch.allclose(found.log_probs, before.log_probs)
    for prompt, new, log_probs in zip(prompts, *found, strict=True):
        assert_near(log_probs, model.log_probs(prompt + new)[-5:].cpu())


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("ACGT", 3), {}, "prompts is one string"),
        (([""], 3), {}, "prompt 0 has a length of 0"),
        ((["A"], 0), {}, "max_new_tokens"),
        ((["A", "ACGT"], 17), {}, "prompt 1 has 4 bases.*20"),
        ((["A"], 3), {"top_p": 2}, "top_p"),
        ((["A"], 3), {"alphabet": ""}, "alphabet"),
    ],
)
def test_bad_input(load, arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        load(max_seqlen=20).generate(*arguments, **options)
