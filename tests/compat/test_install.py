"""`compat.install`, and code written for the packages that it stands in for."""

import importlib
import inspect
import subprocess
import sys
import types
from functools import partial

import pytest
import torch

from ridgeline import compat


@pytest.fixture
def installed(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("mamba_ssm", "causal_conv1d", "fast_hadamard"))]:
        monkeypatch.delitem(sys.modules, name)
    compat.install()
    yield
    compat.uninstall()


@pytest.mark.parametrize("layer", ["Mamba1", "Mamba2"])
def test_a_script_for_mamba_ssm_trains_and_generates(installed, real_device, tmp_path, layer):
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    model = MambaLMHeadModel(
        MambaConfig(d_model=32, n_layer=1, vocab_size=16, ssm_cfg={"layer": layer}), device=real_device
    )
    text, optimiser = (
        torch.tensor([[1, 2, 1, 3, 1, 4] * 4], device=real_device),
        torch.optim.AdamW(model.parameters(), 0.01),
    )
    for _ in range(40):
        with torch.autocast(real_device.type, torch.bfloat16, enabled=real_device.type == "cuda"):
            torch.nn.functional.cross_entropy(model(text[:, :-1]).logits[0], text[0, 1:]).backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(tmp_path)
    loaded = MambaLMHeadModel.from_pretrained(str(tmp_path), device=real_device, dtype=torch.bfloat16)
    assert torch.equal(loaded.generate(text[:, :4], max_length=24, cg=True), text)


def test_the_imports_of_caduceus_and_vision_mamba(installed):
    import mamba_ssm
    from causal_conv1d import causal_conv1d_fn
    from fast_hadamard_transform import hadamard_transform
    from mamba_ssm.modules.block import Block
    from mamba_ssm.modules.mamba_simple import Block as OldBlock
    from mamba_ssm.ops.triton.layernorm import RMSNorm

    assert causal_conv1d_fn is compat.causal_conv1d.causal_conv1d_fn
    assert hadamard_transform is compat.fast_hadamard_transform.hadamard_transform
    assert mamba_ssm.utils.generation.GenerationMixin is compat.mamba_ssm.GenerationMixin
    assert ["mlp_cls" in inspect.signature(each.__init__).parameters for each in (Block, OldBlock)] == [True, False]
    block, x = (
        OldBlock(16, partial(mamba_ssm.Mamba, layer_idx=0), RMSNorm, True, True).bfloat16(),
        torch.randn(1, 5, 16),
    )
    y, residual = block(x.bfloat16(), x)
    assert (y.dtype, residual.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(residual, x + x.bfloat16())


def test_the_gated_norms_as_modules(installed):
    from mamba_ssm.ops.triton.layernorm_gated import LayerNorm, RMSNorm

    (x, z), functions = torch.randn(2, 3, 8), torch.nn.functional
    for kind, plain in ((LayerNorm, torch.nn.LayerNorm(8)), (RMSNorm, torch.nn.RMSNorm(8, 1e-5))):
        for parameter in plain.parameters():
            torch.nn.init.normal_(parameter)
        (norm := kind(8)).load_state_dict(plain.state_dict())
        torch.testing.assert_close((norm(x), norm(x, z)), (plain(x), plain(x) * functions.silu(z)))


def test_a_name_that_is_lacking_says_so(installed):
    import mamba_ssm
    from mamba_ssm.modules.mha import MHA

    with pytest.raises(ImportError, match=r"Ridgeline stands in for mamba_ssm, and lacks mamba_ssm\.modules\.mamba3"):
        import mamba_ssm.modules.mamba3
    with pytest.raises(ImportError, match=r"'Mamba3'.*Ridgeline's stand-in"):
        from mamba_ssm import Mamba3  # noqa: F401
    with pytest.raises(NotImplementedError, match="lacks its MHA"):
        MHA(16, 2)
    assert not hasattr(mamba_ssm, "Mamba3")


def test_it_is_undone_and_does_not_replace_a_real_package(installed, monkeypatch):
    importlib.import_module("mamba_ssm")
    compat.install()
    compat.uninstall()
    assert not [name for name in sys.modules if name.startswith("mamba_ssm")]
    monkeypatch.setitem(sys.modules, "causal_conv1d", types.ModuleType("causal_conv1d"))
    with pytest.raises(RuntimeError, match="the real causal_conv1d has already been imported"):
        compat.install()
    assert "stand-in" not in str(importlib.util.find_spec("mamba_ssm"))


TRANSFORMERS = """
import sys, torch, ridgeline
ridgeline.compat.install()
from tests.integrations.architectures import build
from tests.integrations.test_architectures import results
for name in ("Mamba", "NemotronH"):
    model = build(name).train()
    found = results(model), model.eval().generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4)
    assert "mamba_ssm.ops.triton.ssd_combined" in sys.modules
    ridgeline.accelerate(model)
    right = results(model.train()), model.eval().generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4)
    torch.testing.assert_close(found, right, rtol=1e-3, atol=2e-4)
"""


def test_transformers_takes_the_stand_ins_for_the_packages():
    """It looks for them once, so this needs a process of its own."""
    pytest.importorskip("transformers")
    done = subprocess.run([sys.executable, "-c", TRANSFORMERS], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
