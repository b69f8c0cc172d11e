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
