"""The manual's runnable snippets, which hold their own assertions."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ridgeline.bench import markdown, results

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language="python"):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))


def run(page, **names):
    exec(snippets(page), names)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_snippet_has_a_test_and_every_link_a_target(page):
    text = page.read_text()
    assert "```python" not in text or any(
        f'{page.name}"' in test.read_text() for test in ROOT.glob("tests/**/test_*.py")
    )
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_figures_are_those_of_the_results_file():
    found = results.load(ROOT / "benchmarks" / "results" / "h200.json")
    assert (ROOT / "docs" / "figures.md").read_text() == markdown.page(found)


def test_the_readme(capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=176, num_hidden_layers=2)
    run("../README.md", model=transformers.LlamaForCausalLM(config))
    assert "2 x fused MLP" in capsys.readouterr().out


def test_the_moving_page():
    assert run("moving.md")["weight"].shape == (3, 16)


def test_the_page_on_adding_a_kernel(kernel_device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scale.cu").write_text(snippets("adding-a-kernel.md", "cuda"))
    names = run("adding-a-kernel.md", __name__=__name__)
    assert names["kernel_for"].cache_info().currsize == 1


def test_the_hyena_page():
    names = run("hyena.md")
    assert names["y"].shape == (2, 1000, 64)
    assert names["token"].shape == (2, 64)


def test_the_training_page():
    assert run("training.md")["z"].grad.shape == (1, 700, 192)


def test_the_distributed_page_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(snippets("distributed.md"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher, f"--master-port={port}", tmp_path / "train.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, done.stderr
    assert "MambaMixer on shard 2 of 2" in done.stdout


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
