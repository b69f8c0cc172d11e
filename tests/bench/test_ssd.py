"""The Mamba-2 family's cases and its training step, at their sizes for a CPU."""

import pytest
import torch

from ridgeline import cli
from ridgeline.bench import ssd
from ridgeline.runtime import device as devices


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_scan_is_checked(monkeypatch, capsys, is_wrong):
    monkeypatch.setattr(devices, "best_device", lambda: torch.device("cpu"))
    if is_wrong:
        forward, backward = ssd.ssd, ssd.SSD_BACKWARD
        monkeypatch.setattr(ssd, "ssd", lambda *call: 1.05 * forward(*call))
        monkeypatch.setattr(ssd, "SSD_BACKWARD", lambda *call: [1.05 * each for each in backward(*call)])
    assert cli.main(["bench", "ssd"]) == is_wrong
    output = capsys.readouterr().out
    assert output.count("WRONG") == 2 * is_wrong and "train, 2 x 64" in output
