"""`accelerate` on the MLPs of transformers' models."""

import copy
import pickle

import pytest
import torch

import ridgeline
from ridgeline import nvfp4
from ridgeline.ops.mlp import api
from tests.common import assert_accurate
from tests.ops.mlp.common import are_side_by_side, check_forward, check_gradients
from tests.quantization.models import TOKENS, logits, make, transformers

SMALL_HEADS = {"num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "Llama": {"mlp_bias": True},
    **dict.fromkeys(("Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3Text"), SMALL_HEADS),
    "Phi3": {"eos_token_id": 1},
    "Jamba": {"num_key_value_heads": 2, "num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1},
}
MLP = "model.layers.0.mlp"


@pytest.fixture
def fused_calls(monkeypatch):
    calls, run = [], api.run
    monkeypatch.setattr(api, "run", lambda *arguments: calls.append(arguments) or run(*arguments))
    return calls


def gradients(model):
    tokens = TOKENS.to(model.device)
    return torch.autograd.grad(model(tokens, labels=tokens).loss, [p for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("quantised", ["never", "before", "after"])
def test_logits_and_gradients_stay(real_device, fused_calls, kind, quantised):
    original = make(kind, **MODELS[kind]).to(real_device)
    model = copy.deepcopy(original)
    if quantised == "before":
        nvfp4.quantize_model(model)
    report = ridgeline.accelerate(model)
    for each in {"never": [], "before": [original], "after": [original, model]}[quantised]:
        nvfp4.quantize_model(each)
    activation = "gelu_tanh" if "Gemma" in kind else "silu"
    assert list(report.replaced.values()).count(f"fused MLP, {activation}" + ", NVFP4" * (quantised == "before")) == 2
    torch.testing.assert_close(logits(model), logits(original), rtol=1e-4, atol=1e-4)
    assert len(fused_calls) == 2
    torch.testing.assert_close(gradients(model), gradients(original), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["swish", "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_accurate", "relu2", "linear"]
)
def test_activations_are_recognised(name):
    mlp, x = make(hidden_act=name).get_submodule(MLP), 3 * torch.randn(9, 64)
    right = mlp(x)
    assert ridgeline.accelerate(mlp).replaced
    torch.testing.assert_close(mlp(x=x), right, rtol=1e-5, atol=1e-4)


def test_parameters_optimisers_and_files_do_not_notice(tmp_path):
    model = make()
    original = copy.deepcopy(model)
    optimisers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, original)]
    parameters, mlp = dict(model.named_parameters()), model.get_submodule(MLP)
    for step in range(3):
        for each, optimiser in zip((model, original), optimisers, strict=True):
            each(TOKENS, labels=TOKENS).loss.backward()
            if each is model:
                ridgeline.accelerate(model, recompute=step == 1)
            optimiser.step()
            optimiser.zero_grad()
    assert are_side_by_side(mlp.gate_proj, mlp.up_proj)
    assert all(parameters[name] is parameter for name, parameter in model.named_parameters())
    torch.testing.assert_close(model.state_dict(), original.state_dict())

    right = logits(model)
    model.save_pretrained(tmp_path)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), type(model).from_pretrained(tmp_path)]
    mlp.gate_proj.weight.data.zero_()
    for each in copies:
        torch.testing.assert_close(logits(each), right)
    torch.testing.assert_close(logits(copies[0].double()).float(), right, rtol=1e-4, atol=1e-4)
    assert len(ridgeline.restore(model).restored) == 2
    assert b"ridgeline" not in pickle.dumps(model)
    assert mlp.up_proj.weight.untyped_storage().nbytes() == mlp.up_proj.weight.nbytes


def test_weights_that_share_memory_stay_where_they_are():
    model = make()
    first, second = (layer.mlp for layer in model.model.layers)
    second.gate_proj.weight.data = first.gate_proj.weight.data
    assert len(ridgeline.accelerate(model).replaced) == 2
    assert second.gate_proj.weight.data_ptr() == first.gate_proj.weight.data_ptr()


def with_dora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["gate_proj"], use_dora=True, init_lora_weights=False), model
    )


def with_hook(name):
    return lambda model: model.get_submodule(f"{MLP}.{name}").register_forward_hook(lambda _, __, output: 2 * output)


def with_parametrisation(model):
    torch.nn.utils.parametrize.register_parametrization(model.get_submodule(MLP).up_proj, "weight", torch.nn.Tanh())


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_dora, "its gate_proj is a peft.tuners.lora"),
        (with_hook("down_proj"), "its down_proj has a hook"),
        (with_hook("act_fn"), "its activation, SiLUActivation, has a hook or no kernel"),
        (with_parametrisation, "its up_proj is a torch.nn.utils.parametrize"),
    ],
)
def test_adapters_and_hooks_keep_their_effect(change, reason, late):
    model = make()
    original = copy.deepcopy(model)
    if late:
        ridgeline.accelerate(model)
    change(model), change(original)
    assert reason in ridgeline.accelerate(model).left[MLP]
    torch.testing.assert_close(gradients(model), gradients(original))


def test_a_global_hook_sees_every_layer():
    model, seen = make(), []
    ridgeline.accelerate(model)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        logits(model)
    assert model.get_submodule(MLP).up_proj in seen


class Custom(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.both = (torch.nn.Linear(16, width) for width in (32, 32, 64))
        self.down_proj, self.formula, self.log = torch.nn.Linear(32, 16), formula, []
        for name in ["a", "b"] if "both" in formula else ["both"]:
            delattr(self, name)

    def forward(self, x):
        return eval(self.formula, {"m": self, "x": x, "F": torch.nn.functional, "torch": torch})


@pytest.mark.parametrize(
    ("formula", "is_gated"),
    [
        ("m.down_proj(F.silu(m.a(x)) * m.b(x))", True),
        ("m.down_proj(torch.mul(m.a(x), F.gelu(m.b(x))))", True),
        ("m.down_proj(F.silu((h := m.both(x).chunk(2, dim=-1))[0]) * h[1])", True),
        ("m.down_proj(F.silu((h := m.both(x).chunk(2, dim=-1))[1]) * h[0])", False),
        ("m.down_proj(F.silu(m.both(x)[..., ::2]) * m.both(x)[..., 1::2])", False),
        ("m.down_proj(F.gelu(m.a(x), approximate='tanh') * m.b(x))", False),
        ("m.down_proj(F.silu(m.a(x)) * m.a(x))", False),
        ("m.down_proj(F.silu(m.a(x)) + m.b(x))", False),
        ("m.down_proj(F.silu(m.a(x) * 2) * m.b(x))", False),
        ("m.down_proj(F.silu(m.a(x)).clamp(max=7) * m.b(x))", False),
        ("m.down_proj(F.silu(m.a(x)) * m.b(x)) + x", False),
        ("m.down_proj(F.silu(m.a(x)) * m.b(x)) if not m.training else x", False),
        ("m.down_proj(F.silu(m.a(x)) * m.b(x)) if len(x) < 9 else x", False),
        ("m.down_proj(F.silu(m.a(x)) * m.b(x)) if not isinstance(x, torch.Tensor) else x", False),
        ("m.log.append(x) or m.down_proj(F.silu(m.a(x)) * m.b(x))", False),
        ("setattr(m, 'was_called', True) or m.down_proj(F.silu(m.a(x)) * m.b(x))", False),
    ],
)
def test_an_mlp_is_known_by_what_it_computes(fused_calls, formula, is_gated):
    mlp, x = Custom(formula).eval(), torch.randn(5, 16)
    expected, report = copy.deepcopy(mlp)(x), ridgeline.accelerate(mlp)
    assert (bool(report.replaced), "does not compute just" in str(report)) == (is_gated, not is_gated)
    assert not mlp.log and not hasattr(mlp, "was_called")
    torch.testing.assert_close(pickle.loads(pickle.dumps(mlp))(x), expected)
    assert len(fused_calls) == is_gated


def test_an_unknown_activation_is_left_and_named():
    assert "MishActivation" in ridgeline.accelerate(make(hidden_act="mish")).left[MLP]


@pytest.mark.parametrize("kind", ["Llama", "Phi3"])
def test_an_accelerated_mlp_compiles_whole(real_device, kind):
    torch.compiler.reset()
    mlp, x = make(kind, **MODELS[kind]).get_submodule(MLP).to(real_device), torch.randn(5, 64, device=real_device)
    right, targets = mlp(x), []
    ridgeline.accelerate(mlp)
    backend = lambda graph, _: targets.extend(str(node.target) for node in graph.graph.nodes) or graph  # noqa: E731
    torch.testing.assert_close(torch.compile(mlp, fullgraph=True, backend=backend)(x), right)
    assert "ridgeline.gated_mlp.default" in targets


@pytest.fixture
def smol_and_text(smol, prose, real_device):
    model = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32).to(real_device)
    if real_device.type == "cpu":  # every layer runs the same code
        model.config.num_hidden_layers = 4
        del model.model.layers[4:]
    tokens = transformers.AutoTokenizer.from_pretrained(smol)(prose.read_text(), return_tensors="pt").input_ids
    return model, tokens.to(real_device)


@torch.no_grad()
def test_smollm2_gives_the_same_logits(smol_and_text):
    model, tokens = smol_and_text
    tokens = tokens[:, : 1024 if tokens.is_cuda else 48]
    exact = model.double()(tokens).logits
    for dtype in (torch.float32, torch.bfloat16):
        ridgeline.restore(model.to(dtype))
        usual = model(tokens).logits
        assert len(ridgeline.accelerate(model).replaced) == model.config.num_hidden_layers
        assert_accurate(model(tokens).logits, exact, usual)


def test_smollm2_follows_the_same_loss_curve(smol_and_text):
    model, tokens = smol_and_text
    steps, length = (12, 512) if tokens.is_cuda else (4, 32)
    start = copy.deepcopy(model.state_dict())
    model.requires_grad_(False).model.layers.requires_grad_()

    def curve():
        model.load_state_dict(start)
        optimiser, losses = torch.optim.Adam(model.model.layers.parameters(), 5e-5), []
        for step in range(steps):
            batch = tokens[:, step % 2 * length :][:, :length]
            with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
                losses.append(model(batch, labels=batch).loss)
            losses[-1].backward()
            optimiser.step()
            optimiser.zero_grad()
        return torch.stack(losses).detach()

    right = curve()
    assert right[-2] < 0.9 * right[0]
    for recompute in (False, True) if tokens.is_cuda else (False,):
        ridgeline.accelerate(model, recompute=recompute)
        torch.testing.assert_close(curve(), right, rtol=1e-2 if tokens.is_cuda else 1e-4, atol=0)


@pytest.mark.parametrize("real_device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_kernels_on_the_real_layers_of_smollm2(smol_and_text):
    model, tokens = smol_and_text
    inputs = {}
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda mlp, arguments: inputs.update({mlp: arguments[0][0]}))
    with torch.no_grad():
        model(tokens)
    for mlp, x in inputs.items():
        weights = {f"w_{name}": getattr(mlp, f"{name}_proj").weight.detach() for name in ("gate", "up", "down")}
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            arguments = {name: weight.to(dtype) for name, weight in weights.items()}
            for rows in (1, 16, 200, len(x)):
                check_forward(arguments | {"x": x[-rows:].to(dtype)})
            check_gradients(arguments | {"x": x.to(dtype)}, dy=x.flip(1).to(dtype) / 64)
        packed = {name: nvfp4.quantize(weight) for name, weight in weights.items()}
        for rows in (1, 16):
            check_forward(packed | {"x": x[-rows:].bfloat16()})
