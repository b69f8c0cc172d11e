"""The demo, and the toy that it runs."""

import re
from pathlib import Path

import demo

from ridgeline.models import Evo2
from ridgeline.models.evo2 import files

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "finetuning.md"


def test_the_demo(tmp_path, capsys):
    demo.main([str(tmp_path)])
    shown = capsys.readouterr().out
    real, shuffled = (float(re.search(rf"{name} +(\S+) nats", shown)[1]) for name in ("phiX174", "shuffled"))
    assert "toy" in shown.splitlines()[0] and real > -0.5 > -1.3 > shuffled
    assert (tmp_path / "track.png").exists() and len(re.findall(r"\d+ [ACGT]+ > [ACGT]+", shown)) == 5
    new, true = re.findall(r" ([ACGT]{60})$", shown, re.MULTILINE)
    assert sum(map(str.__eq__, new, true)) > 45


def test_the_toy_is_small_and_has_the_manual_s_loss():
    assert sum(path.stat().st_size for path in files.locate("toy", False).iterdir()) < 2e6
    loss = -float(Evo2.from_pretrained("toy", device="cpu").score([demo.bases_of(demo.HERE / "phix174.fna")]))
    assert f"| The toy | {loss:.3f} |" in GUIDE.read_text()
