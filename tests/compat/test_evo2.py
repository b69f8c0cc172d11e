"""The evo2 package's calls, as its README and notebooks make them."""

import pytest
import torch

from ridgeline.compat.evo2 import Evo2
from ridgeline.models.evo2 import config
from tests.models import arc
from tests.models.test_model import assert_near

STORED = arc.checkpoint()


@pytest.fixture
def model(tmp_path, monkeypatch):
    torch.save(STORED, path := tmp_path / "any name.pt")
    monkeypatch.setitem(config.RELEASED, "evo2_7b", config.read(arc.keys()))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return Evo2("evo2_7b", local_path=str(path))


def test_logits_and_embeddings(model):
    sequence = arc.dna(30)
    expected, input_ids = (
        arc.outputs(STORED, sequence),
        torch.tensor(model.tokenizer.tokenize(sequence), dtype=torch.int)[None],
    )
    outputs, nothing = model(input_ids)
    assert nothing is None and outputs[0].equal(model.model(input_ids)[0])
    assert_near(outputs[0][0], expected["logits"])
    _, embeddings = model(input_ids, return_embeddings=True, layer_names=["blocks.2.mlp.l3", "blocks.3"])
    assert list(embeddings) == ["blocks.2.mlp.l3", "blocks.3"]
    for name, found in embeddings.items():
        assert_near(found[0], expected[name])
    with pytest.raises(ValueError, match="expected one name or more"):
        model(input_ids, return_embeddings=True)


@pytest.mark.parametrize("start", ["", "\0"])
@pytest.mark.parametrize("reduce", ["mean", "sum"])
def test_scores(model, start, reduce):
    def expected(*sequences):
        return torch.stack([getattr(arc.log_probs(STORED, start + each), reduce)() for each in sequences])

    options = {"batch_size": 2, "prepend_bos": bool(start), "reduce_method": reduce}
    assert_near(torch.tensor(model.score_sequences(["AACGT", "GGA"], **options)), expected("AACGT", "GGA"))
    both = model.score_sequences(["AACG"], average_reverse_complement=True, **options)
    assert_near(torch.tensor(both), expected("AACG", "CGTT").mean()[None])


def test_the_model_still_scores_variants(model):
    expected = arc.log_probs(STORED, "GATAACA").mean() - arc.log_probs(STORED, "GATTACA").mean()
    assert_near(model.model.score_variants("GATTACA", [(4, "T", "A")]), expected[None])


def test_the_tokenizer_equals_vortex_s(model, vortex):
    from vortex.model.tokenizer import CharLevelTokenizer

    def uses(tokenizer):
        ids = [0, 1, 65, 255, 511]
        texts = (
            tokenizer.detokenize(ids),
            tokenizer.detokenize_batch([ids]),
            tokenizer.detokenize_batch(torch.tensor([ids])),
        )
        special = (
            tokenizer.eod_id,
            tokenizer.eos_id,
            tokenizer.eod,
            tokenizer.eos,
            tokenizer.pad_id,
            tokenizer.vocab_size,
        )
        return texts, special, tokenizer.tokenize_batch(["|D__\xe9", "ac"]), tokenizer.tokenize_batch("AC")

    assert uses(model.tokenizer) == uses(CharLevelTokenizer(512))


def test_an_unknown_name():
    with pytest.raises(ValueError, match="expected one of evo2_1b_base"):
        Evo2("7b")


@pytest.mark.parametrize(
    ("prompts", "batched", "rows"),
    [(["ACGT", "TTGA"], True, [2]), (["ACGT", "TTGA"], False, [1, 1]), (["A", "TTG"], True, [1, 1])],
)
def test_generation(model, capsys, prompts, batched, rows):
    output = model.generate(prompt_seqs=prompts, n_tokens=4, top_k=1, batched=batched)
    assert [each.shape for each in output.logits] == [(count, 4, 512) for count in rows]
    printed = capsys.readouterr().out
    for prompt, new, logits, mean in zip(
        prompts, output.sequences, torch.cat(output.logits), output.logprobs_mean, strict=True
    ):
        tokens = torch.tensor([*prompt.encode(), *logits.argmax(1)])
        assert_near(logits, model(tokens[None, :-1])[0][0][0, -4:])
        assert new == model.tokenizer.detokenize(tokens[-4:]) and new in printed
        assert mean == pytest.approx(float(logits.log_softmax(1).amax(1).mean()), abs=1e-5)
