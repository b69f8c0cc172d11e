import evo2_model
import pytest
import torch


@pytest.fixture(autouse=True)
def vortex():
    pytest.importorskip("triton", reason="vtx imports Triton")
    with torch.no_grad():
        yield evo2_model.import_vortex()


@pytest.fixture
def build(device):
    """Build small vortex models on the test's device, with vortex's own kernels off."""

    def build_model(dtype=torch.float32, **changes):
        plain = dict.fromkeys(("use_hcs_kernel", "use_hcm_kernel", "use_hcl_kernel", "use_flash_attn"), False)
        model = evo2_model.random(evo2_model.settings("tiny") | plain | changes)
        return model.float() if dtype == torch.float32 else model

    with evo2_model.vortex_on(device), torch.backends.cudnn.flags(allow_tf32=False):
        yield build_model
