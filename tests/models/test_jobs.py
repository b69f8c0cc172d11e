"""Scores, variants and embeddings, against the float64 model on each sequence alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ridgeline.models import Evo2
from ridgeline.models.evo2 import model as network
from ridgeline.models.evo2 import passes
from tests.models import arc
from tests.models.test_model import assert_near

FEWER = settings(max_examples=max(settings().max_examples // 3, 1))
LENGTHS = st.lists(st.sampled_from([2, 3, 17, 17, 64, 150]), min_size=1, max_size=4)


@FEWER
@given(lengths=LENGTHS, chunk_size=st.sampled_from([None, 40, 130]))
def test_a_score_depends_on_neither_its_batch_nor_its_chunks(load, stored, monkeypatch, lengths, chunk_size):
    monkeypatch.setattr(passes, "_GROUP_BYTES", 1)
    model, sequences = load(), [arc.dna(length, seed) for seed, length in enumerate(lengths)]
    terms = [arc.log_probs(stored, sequence) for sequence in sequences]
    assert_near(model.log_probs(sequences[0], chunk_size=chunk_size), terms[0])
    for reduce in ("mean", "sum"):
        found = model.score(sequences, reduce=reduce, chunk_size=chunk_size)
        assert found.dtype == torch.float32
        assert_near(found, torch.stack([getattr(each, reduce)() for each in terms]))


@pytest.mark.parametrize("hooked", [None, "embedding_layer", "blocks.0.pre_norm", "blocks.0.projections"])
def test_many_tokens_take_block_0_s_projection_from_a_table(load, monkeypatch, hooked):
    model, sequences, normed = load(), [arc.dna(60), arc.dna(31)], []
    if hooked:
        model.get_submodule(hooked).register_forward_hook(lambda _, __, y: y + y.mean(1, True))
    expected, norm = model.score(sequences), network.rms_norm
    monkeypatch.setattr(network, "_TABLE_TOKENS", 91)
    monkeypatch.setattr(network, "rms_norm", lambda x, *rest, **options: normed.append(x) or norm(x, *rest, **options))
    assert_near(model.score(sequences), expected)
    assert (normed[0] is model.embedding_layer.weight) == (hooked is None)


def test_both_strands(load):
    model = load()
    assert_near(model.score(["AACGNt"], both_strands=True), model.score(["AACGNt", "aNCGTT"]).mean()[None])
    assert model.score([]).shape == model.log_probs("A").shape == (0,)


@pytest.mark.parametrize("length", [5, 20, 21, 34, 35])
def test_windows_beyond_the_context(load, stored, length):
    sequence = arc.dna(length)
    starts = [0 if base < 20 else (base - 6) // 14 * 14 for base in range(length)]
    expected = torch.stack([arc.log_probs(stored, sequence[starts[i] : i + 1])[-1] for i in range(1, length)])
    assert_near(load(max_seqlen=20).log_probs(sequence, overlap=6), expected)


@pytest.mark.parametrize(("window", "context", "chunk_size"), [(40, 100, None), (41, 41, 16)])
def test_variants_equal_whole_windows(load, stored, window, context, chunk_size):
    reference = arc.dna(90)
    edits = [(1, 1, "N"), (2, 1, "N"), (45, 1, "A"), (90, 1, "NN"), (45, 1, "C"), (45, 4, "G"), (45, 1, "GATTACA")]
    variants = [(position, reference[position - 1 :][:count], alt) for position, count, alt in edits]

    def effect(position, ref, alt):
        start, site, end = max(position - 1 - window // 2, 0), position - 1, position - 1 - window // 2 + window
        changed = (reference[start:site] + alt + reference[site + len(ref) : end])[:context]
        return arc.log_probs(stored, changed).mean() - arc.log_probs(stored, reference[start:end]).mean()

    found = load(max_seqlen=context).score_variants(reference, variants, window=window, chunk_size=chunk_size)
    assert_near(found, torch.stack([effect(*variant) for variant in variants]))


def test_a_site_s_alleles_share_its_prefix_and_its_reference(load):
    model, counts = load(), []
    model.embedding_layer.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    effects = model.score_variants("A" * 100, [(50, "A", alt) for alt in "CGTA"], window=40)
    assert counts == [20, 4 * 20] and effects[-1] == 0


@FEWER
@given(
    lengths=LENGTHS,
    chunk_size=st.sampled_from([None, 40]),
    layers=st.sets(st.sampled_from(["blocks.1.mlp.l3", "blocks.2.post_norm", "blocks.3", "norm"]), min_size=1),
)
def test_embeddings(load, stored, lengths, chunk_size, layers):
    model, sequences = load(), [arc.dna(length, seed) for seed, length in enumerate(lengths)]
    outputs = [arc.outputs(stored, sequence) for sequence in sequences]
    mean, last, each = (model.embed(sequences, layers, pool=p, chunk_size=chunk_size) for p in ("mean", "last", None))
    for layer in layers:
        assert_near(mean[layer], torch.stack([own[layer].mean(0) for own in outputs]))
        assert_near(last[layer], torch.stack([own[layer][-1] for own in outputs]))
        assert [len(rows) for rows in each[layer]] == lengths
        assert_near(torch.cat(each[layer]), torch.cat([own[layer] for own in outputs]))
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("name", ["pre_norm", "inner_mha_cls.Wqkv", "inner_mha_cls.out_proj"])
def test_a_hook_has_its_effect_on_a_long_sequence_too(load, name):
    model, sequence = load(), arc.dna(90)
    before = model.log_probs(sequence)
    model.blocks[3].get_submodule(name).register_forward_hook(lambda _, __, output: 0.5 * output)
    assert_near(model.log_probs(sequence, chunk_size=40), model.log_probs(sequence))
    assert not torch.allclose(model.log_probs(sequence), before, atol=1e-2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model.score("ACGT"), TypeError, "one string"),
        (lambda model: model.score(["AC", "A"]), ValueError, "sequence 1 has a length of 1"),
        (lambda model: model.score(["AC"], reduce="max"), ValueError, "reduce is"),
        (lambda model: model.score(["ACU"], both_strands=True), ValueError, "'U', which is no DNA base"),
        (lambda model: model.score(["A" * 21]), ValueError, "trained on 20; pass overlap="),
        (lambda model: model.score(["A" * 21], overlap=20), ValueError, "overlap is 20"),
        (lambda model: model.embed(["A" * 21], "norm"), ValueError, "trained on 20"),
        (lambda model: model.embed(["A"], "blocks.4"), ValueError, "no layer 'blocks.4'"),
        (lambda model: model.embed(["A"], "norm", pool="max"), ValueError, "pool is"),
        (lambda model: model.score_variants("ACGT", []), ValueError, "window is 8,192"),
        (lambda model: model.score_variants("ACGT", [(0, "A", "C")], window=4), ValueError, "counted from 1"),
        (
            lambda model: model.score_variants("ACGT", [(1, "C", "A")], window=4),
            ValueError,
            "reference has A; positions",
        ),
        (lambda model: model.score_variants("acgt", [(1, "A", "C")], window=4), ValueError, "letter case counts"),
        (lambda model: model.score_variants("ACGT", [(5, "A", "C")], window=4), ValueError, "beyond the reference"),
        (lambda model: model.score_variants("ACGT", [(1, "A", "<DEL>")], window=4), ValueError, "symbolic"),
        (lambda model: model.score_variants("ACGT", [(1, "ACG", "A")], window=4), ValueError, "widen the window"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(Evo2.random(arc.keys(max_seqlen=20), device="cpu"))


@pytest.mark.gpu
def test_bf16_in_chunks_is_as_accurate_as_one_pass():
    model, sequence = Evo2.random(arc.keys(hidden_size=256), device="cuda"), arc.dna(20000)
    passes_found = [model.log_probs(sequence, chunk_size=size) for size in (20000, 3000)]
    exact = model.float().log_probs(sequence)
    whole, chunked = ((found - exact).norm() / exact.norm() for found in passes_found)
    assert whole < 0.02 and chunked < 1.2 * whole
