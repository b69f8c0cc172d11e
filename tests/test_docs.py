"""The manual's runnable snippets, which hold their own assertions."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def snippets(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def run(page):
    names = {}
    exec(snippets(page), names)
    return names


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
