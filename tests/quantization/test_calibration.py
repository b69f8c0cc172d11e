"""Calibration of any module: what it gains, what it survives, and what it shows each layer."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ridgeline import cli, nvfp4
from ridgeline.models import Evo2
from ridgeline.quantization import calibration, gptq, scoring
from tests.common import DATA
from tests.quantization import models
from tests.quantization.models import logits, quantised_layers

METHODS = ["weighted", "gptq"]
VALUES = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def quantised(model, **options):
    nvfp4.quantize_model(model := copy.deepcopy(model), **options)
    return model


@torch.no_grad()
def error(model, x, **options):
    return (quantised(model, **options)(x) - model(x)).norm()


def correlated(rows, width=64):
    mixing = (
        torch.randn(width, width, generator=torch.Generator().manual_seed(1)) * torch.logspace(0, -2, width)[:, None]
    )
    return torch.randn(rows, width) @ mixing * torch.logspace(-1, 1, 16).repeat(width // 16)


def same_weights(a, b):
    return all(torch.equal(mine, theirs) for mine, theirs in zip(a.buffers(), b.buffers(), strict=True))


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 9), st.sampled_from([16, 48, 144]), st.integers(0, 99))
def test_the_codes_are_those_of_gptq_as_its_paper_has_it(matrices, rows, width, seed):
    torch.manual_seed(seed)
    w, x = torch.randn(matrices, rows, width), torch.randn(matrices, 300, width) @ torch.randn(matrices, width, width)
    units, hessians = (torch.rand(matrices, rows, width // 16) + 1) / 4, x.mT @ x
    codes = gptq.codes(w, units, gptq.feedback(hessians))
    found = nvfp4.NVFP4Tensor(codes, torch.ones_like(units).to(torch.float8_e4m3fn), 1.0).dequantize()
    for weights, own_units, hessian, own in zip(w.double(), units, hessians.double(), found, strict=True):
        order = hessian.diag().argsort(descending=True)
        damped = (hessian + 0.01 * hessian.diag().diag())[order][:, order]
        upper, weights = torch.linalg.cholesky(damped.inverse(), upper=True), weights[:, order]
        for i, channel in enumerate(order):
            unit = own_units[:, channel // 16]
            least = (weights[:, i, None] / unit[:, None] - VALUES).abs().amin(1)
            assert ((weights[:, i] / unit - own[:, channel]).abs() <= least + 1e-3).all()
            weights -= torch.outer((weights[:, i] - own[:, channel] * unit) / upper[i, i], upper[i])


@pytest.mark.parametrize("rotation", [None, 16])
def test_each_method_loses_less_on_new_inputs(real_device, rotation):
    layer, (x, *batches) = nn.Linear(64, 32).to(real_device), correlated(1024).to(real_device).chunk(4)
    plain = error(layer, x, rotation=rotation)
    weighted, best = (error(layer, x, calibration=iter(batches), method=m, rotation=rotation) for m in METHODS)
    assert weighted < (1.0 if rotation else 0.85) * plain and best < 0.8 * weighted
    assert error(layer, x, calibration=batches, rotation=rotation) == best
    assert error(layer, x, calibration=batches, rotation=rotation, search=False) < plain


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(9, 64),
        torch.ones(5000, 64),
        torch.linspace(-1, 1, 64)[None],
        torch.eye(64)[::2].repeat(9, 1),
        torch.eye(64) * 1e15,
        torch.eye(64) * 1e-15,
    ],
    ids=["all dead", "singular", "one row", "half dead", "huge", "tiny"],
)
def test_poor_data_does_little_harm(real_device, method, batch):
    layer, x = nn.Linear(64, 32).to(real_device), torch.randn(256, 64, device=real_device)
    assert error(layer, x, calibration=[batch], method=method) < 1.6 * error(layer, x)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["Qwen3Moe", "NemotronH", "Llama4Text"])
def test_experts_of_which_some_see_no_token(real_device, tmp_path, method, kind):
    model = models.mixture(kind).to(real_device)
    few = quantised(model, calibration=[models.TOKENS[:1, 1:2]], method=method)
    plain = (logits(quantised(model)) - logits(model)).norm()
    assert (logits(few) - logits(model)).norm() < 2 * plain
    assert not same_weights(few.model.layers[1], quantised(model).model.layers[1])


def test_experts_lose_less_on_their_own_tokens():
    block = models.mixture("Qwen3Moe").model.layers[0].mlp
    x, *batches = correlated(2048)[None].chunk(4, 1)
    assert error(block, x, calibration=batches) < 0.7 * error(block, x)


def test_the_checkpoint_is_the_usual_one(real_device, tmp_path):
    model = models.make(attention_dropout=0.5).train()
    batches = [{"input_ids": row[None]} for row in models.TOKENS]
    report = nvfp4.quantize_model(model, calibration=batches, device=real_device)
    assert set(report.replaced.values()) == {"NVFP4 linear layer, by gptq"} and model.training
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"cpu"}
    attention = model.model.layers[1].self_attn
    assert attention.q_proj.global_scale == attention.k_proj.global_scale == attention.v_proj.global_scale
    nvfp4.save_model(model.eval(), tmp_path)
    assert torch.equal(logits(nvfp4.load_model(tmp_path)), logits(model))


def test_padding_is_left_out():
    model, mask = models.make(num_hidden_layers=1), (torch.arange(12) < 7)[None]
    batches = [[{"input_ids": torch.where(mask, models.TOKENS[:1], pad), "attention_mask": mask}] for pad in (0, 5)]
    assert same_weights(*(quantised(model, calibration=each) for each in batches))


class Stack(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.first, self.unused, self.wiring, self.calls = nn.Linear(16, 16), nn.Linear(16, 16), wiring, []
        self.blocks = nn.ModuleList(nn.Sequential(nn.Tanh(), nn.Linear(16, 16)) for _ in range(6))

    def forward(self, x, gain):
        x = early = self.first(x)
        for i, block in enumerate([*self.blocks] * (2 if self.wiring == "loop" else 1)):
            x = block(x + early if self.wiring == "skip" else x).mul_(gain)
            early = x if i == 0 else early
        return x


@pytest.mark.parametrize("wiring", ["chain", "skip", "loop"])
def test_each_layer_sees_what_a_plain_pass_would_give_it(monkeypatch, wiring):
    monkeypatch.setattr(calibration, "_WINDOW_VALUES", 3)
    model, batches = Stack(wiring), [(torch.randn(5, 16), 3.0) for _ in range(2)]
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]

    class Seen(list):
        def add(self, _mask, x):
            self.append(x.clone())

    expected, found = {layer: [] for layer in layers}, {}
    hooks = [
        layer.register_forward_pre_hook(lambda own, args: expected[own].append(args[0].clone())) for layer in layers
    ]
    with torch.no_grad():
        for batch in batches:
            model(*batch)
    for hook in hooks:
        hook.remove()
    model.blocks[0][0].register_forward_hook(lambda *_: model.calls.append(None))
    for window in calibration.Calibration(model, batches, None).windows(dict.fromkeys(layers, 1), lambda _: Seen()):
        found |= window
    torch.testing.assert_close([list(found[layer]) for layer in layers], [expected[layer] for layer in layers])
    assert (
        wiring != "chain" or len(model.calls) == 2 + 2 * 3
    )  # the test of the chain, two passes, and the other layers'
    report = nvfp4.quantize_model(model, calibration=batches)
    assert report.replaced["unused"].endswith("not calibrated, as no batch reached it")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"method": "gptq"}, ValueError, "needs calibration data"),
        ({"calibration": [torch.ones(1, 16)], "method": "awq"}, ValueError, "expected 'weighted' or 'gptq'"),
        ({"calibration": [torch.ones(1, 16)], "method": "weighted", "search": False}, ValueError, "is a search"),
        ({"calibration": []}, ValueError, "has no batches"),
        ({"calibration": torch.ones(2, 16)}, TypeError, "wrap it in a list"),
        ({"calibration": ["some text"]}, TypeError, "batch 0 is a str"),
        ({"calibration": [torch.ones(1, 16), torch.ones(1, 3)]}, RuntimeError, "size|shape"),
        ({"calibration": [torch.full((1, 16), torch.nan)]}, ValueError, "0 cannot be quantised: its inputs hold a NaN"),
    ],
)
def test_bad_input_changes_nothing(options, kind, message):
    model = nn.Sequential(nn.Linear(16, 16))
    with pytest.raises(kind, match=message):
        nvfp4.quantize_model(model, **options)
    assert not quantised_layers(model) and not model[0]._forward_pre_hooks


def test_evo_2_calibrates_on_a_fasta_file(real_device, tmp_path, capsys):
    genome = DATA.parents[1] / "examples" / "phix174.fna"
    common = ["export", "--model", "toy", "--device", str(real_device), "--dtype", "float32", "--weights", "nvfp4"]
    assert cli.main([*common, "-o", str(tmp_path / "plain")]) == 0
    assert cli.main([*common, "-o", str(tmp_path / "gptq"), "--calibration", str(genome)]) == 0
    tokens = torch.tensor(list("".join(genome.read_text().splitlines()[1:]).encode()))[:5000].view(5, 1000)
    dense, plain, best = (
        Evo2.from_pretrained(source, device="cpu")(tokens).log_softmax(2)
        for source in ("toy", tmp_path / "plain", tmp_path / "gptq")
    )
    divergences = [nn.functional.kl_div(each, dense, reduction="sum", log_target=True) for each in (plain, best)]
    assert divergences[1] < 0.85 * divergences[0]
    with pytest.raises(SystemExit):
        cli.main([*common[:-2], "-o", str(tmp_path / "none"), "--calibration", str(genome)])
    assert "--calibration needs --weights nvfp4" in capsys.readouterr().err

    partly = Evo2.from_pretrained("toy", device="cpu")
    assert "sensitive" in nvfp4.quantize_model(partly, skip=["l3"]).left["blocks.0.mlp.l1"]
    with pytest.raises(ValueError, match=r"blocks\.1\.mlp\.l3 is Linear.*needs a plain NVFP4Linear"):
        partly.save_pretrained(tmp_path / "none")


def test_smollm2_s_first_blocks_lose_less_on_other_text(smol, prose):
    model = models.transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32, num_hidden_layers=2)
    tokens = torch.tensor(models.transformers.AutoTokenizer.from_pretrained(smol)(scoring.read_text(prose)).input_ids)
    batches, unseen = list(tokens[:1536].view(3, 1, 512)), tokens[None, 1536:2048]
    with torch.no_grad():
        exact = model.model(unseen).last_hidden_state
        plain, best = ((quantised(model.model, calibration=each)(unseen)[0] - exact).norm() for each in (None, batches))
    assert best < 0.8 * plain
