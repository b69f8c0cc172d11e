"""ridgeline verify, on a small model that stands in for a released one."""

import pytest
import torch

from ridgeline import cli
from ridgeline.models import Evo2
from ridgeline.models.evo2 import config, verification
from tests.models import arc


def test_arc_s_sequences():
    assert [len(sequence) for sequence in verification.sequences().values()] == [6538, 7056, 6160, 7616]


@pytest.mark.parametrize(("offset", "status", "word"), [(0.0009, 0, "PASS"), (-0.0011, 1, "FAIL")])
def test_the_loss_beside_arc_s(tmp_path, monkeypatch, capsys, offset, status, word):
    stored, sequences = arc.checkpoint(), {"first": arc.dna(40), "second": arc.dna(90)}
    torch.save(stored, path := tmp_path / "evo2_7b.pt")
    loss = sum(-arc.log_probs(stored, each).mean().bfloat16().item() for each in sequences.values()) / 2
    monkeypatch.setitem(config.RELEASED, "evo2_7b", config.read(arc.keys()))
    monkeypatch.setitem(verification.ARC_LOSSES, "evo2_7b", loss + offset)
    monkeypatch.setattr(verification, "sequences", lambda: sequences)
    Evo2.from_pretrained(path, device="cpu").save_pretrained(tmp_path / "evo2_7b")
    (renamed := tmp_path / "mine.pt").symlink_to(path)
    for source in ([path], [tmp_path / "evo2_7b"], [renamed, "--config", "evo2_7b"]):
        assert cli.main(["verify", "--model", *map(str, source), "--device", "cpu", "--loss-only"]) == status
        assert f"{word}: the loss of evo2_7b is {loss:.4f}, and Arc's {loss + offset:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(("arc_s", "status", "word"), [(77.9, 0, "PASS"), (71.9, 1, "FAIL")])
def test_generation_beside_arc_s(tmp_path, monkeypatch, capsys, arc_s, status, word):
    """One sequence goes on as the model would, and the other does so at half of its positions."""
    stored = arc.checkpoint()
    stored["embedding_layer.weight"][:, :] *= torch.tensor([chr(i) in "ACGT" for i in range(512)])[:, None]
    torch.save(stored, path := tmp_path / "evo2_7b.pt")
    monkeypatch.setitem(config.RELEASED, "evo2_7b", config.read(arc.keys()))
    model, prompts = Evo2.from_pretrained(path, device="cpu"), [arc.dna(10), arc.dna(12, 1)]
    first, second = model.generate(prompts, 8, top_k=1).sequences
    sequences = {"a": prompts[0] + first + "NNN", "b": prompts[1] + second[:4] + "N" * 8}
    monkeypatch.setitem(verification.ARC_LOSSES, "evo2_7b", -model.score(sequences.values()).bfloat16().float().mean())
    monkeypatch.setitem(verification.ARC_MATCHES, "evo2_7b", arc_s)
    monkeypatch.setattr(verification, "sequences", lambda: sequences)
    monkeypatch.setattr(verification, "_NEW_BASES", 8)
    assert cli.main(["verify", "--model", str(path), "--device", "cpu"]) == status
    assert f"{word}: 75.00% of generated bases match, and Arc's {arc_s}" in capsys.readouterr().out


def test_a_model_without_a_published_loss_does_not_pass(monkeypatch, capsys):
    monkeypatch.setattr(verification, "sequences", lambda: {"first": arc.dna(40)})
    assert cli.main(["verify", "--model", "random:tiny", "--device", "cpu"]) == 1
    assert "NOT VERIFIED: the loss of random:tiny is" in capsys.readouterr().out


def test_a_mistake_is_named_before_any_download(capsys):
    with pytest.raises(SystemExit):
        cli.main(["verify", "--device", "gpu"])
    assert "the device 'gpu'" in capsys.readouterr().err
