import pytest

from tests.cli.evo2 import Commands


@pytest.fixture
def command(real_device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Commands(real_device, capsys)
