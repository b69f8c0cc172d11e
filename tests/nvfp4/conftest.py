import os
from pathlib import Path

import pytest

from ridgeline.integrations.nvfp4 import files


@pytest.fixture(scope="session")
def smol():
    """SmolLM2's folder. Off CI, its tests are skipped if it cannot be had."""
    pytest.importorskip("transformers")
    try:
        return files.locate(os.environ.get("RIDGELINE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"))
    except FileNotFoundError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def prose():
    return Path(__file__).parents[2] / "LICENSE"
