"""The manual's runnable snippets, which hold their own assertions."""

import re
from pathlib import Path

import pytest


def run(page):
    text, names = (Path(__file__).parents[1] / "docs" / page).read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def test_the_hyena_page():
    names = run("hyena.md")
    assert names["y"].shape == (2, 1000, 64)
    assert names["token"].shape == (2, 64)


def test_the_mamba_page():
    assert run("mamba.md")["token"].shape == (2, 32)


def test_the_transformers_page(capsys):
    pytest.importorskip("transformers")
    run("transformers.md")
    assert "2 x Mamba mixer" in capsys.readouterr().out


def test_the_mlp_page(capsys):
    pytest.importorskip("transformers")
    assert run("mlp.md")["y"].shape == (2, 100, 64)
    assert "2 x fused MLP, silu, recomputed" in capsys.readouterr().out


def test_the_hadamard_page():
    assert run("hadamard.md")["y"].shape == (8, 13696)


def test_the_nvfp4_page():
    assert run("nvfp4.md")["y"].shape == (2, 5, 256)


def test_the_nvfp4_models_page(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    run("nvfp4-models.md")
    assert "14 x NVFP4 linear layer" in capsys.readouterr().out
