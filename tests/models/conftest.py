import pytest
import torch

from ridgeline.models import Evo2
from tests.models import arc


@pytest.fixture(scope="session")
def stored():
    return arc.checkpoint()


@pytest.fixture(scope="session")
def file(stored, tmp_path_factory):
    torch.save(stored, path := tmp_path_factory.mktemp("arc") / "small.pt")
    return path


@pytest.fixture
def load(file, real_device):
    def load_model(dtype=torch.float32, **changes):
        return Evo2.from_pretrained(file, config=arc.keys(**changes), device=real_device, dtype=dtype)

    return load_model
