"""accelerate and restore on the real vtx package. The oracle is vortex's one-pass forward."""

import copy
import io
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import ridgeline
from ridgeline.bench.evo2_baselines import vortex_on
from tests import vortex_models
from tests.common import assert_accurate, is_emulated

pytestmark = pytest.mark.usefixtures("vortex")
only_portable = pytest.mark.parametrize("device", ["portable"], indirect=True)
ONE_LAYER_OF_EACH_KIND = {f"{kind}_layer_idxs": [i] for i, kind in enumerate(("hcs", "hcm", "hcl", "attn"))}
PARTS = [f"blocks.{layer}.{part}" for layer in range(7) for part in ("filter", "mlp") if (layer, part) != (3, "filter")]


@pytest.fixture
def build(device):
    """Build small vortex models on the test's device, with vortex's own kernels off."""

    def build_model(dtype=torch.float32, **changes):
        plain = dict.fromkeys(("use_hcs_kernel", "use_hcm_kernel", "use_hcl_kernel", "use_flash_attn"), False)
        layers = ONE_LAYER_OF_EACH_KIND | {"num_layers": 4} if is_emulated(device) else {}
        model = vortex_models.random(vortex_models.settings("tiny") | layers | plain | changes)
        return model.float() if dtype == torch.float32 else model

    with vortex_on(device), torch.backends.cudnn.flags(allow_tf32=False):
        yield build_model


def dna(batch, length, device):
    return torch.tensor(list(b"ACGT"))[torch.randint(4, (batch, length))].to(device)


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def new_cache(model, batch, length):
    cache = model.initialize_inference_params(max_seqlen=length)
    cache["mha"].max_batch_size = batch
    return cache


def continue_cache(model, cache, tokens, cuts):
    logits = []
    for start, end in pairwise(cuts):
        for part in cache.values():
            part.seqlen_offset = start
        logits.append(model(tokens[:, start:end], inference_params_dict=cache)[0])
    return torch.cat(logits, 1)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"interleave": False},
        {"interleave": False, "column_split_hyena": True},
        {"column_split_hyena": True, "hyena_flip_x1x2": True},
        {"hyena_flip_x1x2": True, "short_filter_bias": True, "hcs_filter_length": 127, "hcm_filter_length": 129},
        {"hidden_size": 60, "num_filters": 60, "num_attention_heads": 3},
    ],
    ids=lambda changes: ",".join(changes) or "evo2",
)
def test_one_pass_chunks_and_steps_equal_vortex(build, device, changes):
    batch, cuts = (1, [0, 1, 2, 5, 140, 141]) if is_emulated(device) else (2, [0, 1, 2, 3, 5, 6, 140, 141, 142, 420])
    model, tokens = build(**changes), dna(batch, cuts[-1], device)
    expected = model(tokens)[0]
    assert list(ridgeline.accelerate(model).replaced) == PARTS[: 2 * len(model.blocks) - 1]
    assert_same_logits(model(tokens)[0], expected)
    assert_same_logits(continue_cache(model, new_cache(model, batch, cuts[-1]), tokens, cuts), expected)


def test_bf16_logits_are_as_close_to_fp32_as_vortex_gets(build, device):
    model, tokens = build(torch.bfloat16), dna(1, 700, device)
    exact, plain = build()(tokens)[0].double(), model(tokens)[0]
    ridgeline.accelerate(model)
    assert_accurate(model(tokens)[0], exact, plain)


def test_padding_mask(build, device):
    model, tokens = build(short_filter_bias=True), dna(2, 300, device)
    mask = torch.ones(2, 300, device=device)
    mask[0, :40], mask[1, 250:] = 0, 0
    z = torch.randn(2, 300, 192, device=device)

    def outputs():
        return [model(tokens, padding_mask=mask)[0], *(b.filter(z, padding_mask=mask[:1])[0] for b in model.blocks[:3])]

    expected = outputs()
    ridgeline.accelerate(model)
    for pair in zip(outputs(), expected, strict=True):
        assert_same_logits(*pair)


@pytest.mark.parametrize("prompt", ["AC", "ACGTTGCAAGCT"])
def test_cached_generation_equals_one_pass(build, device, prompt):
    from vortex.model.generation import Generator
    from vortex.model.tokenizer import CharLevelTokenizer

    model, start = build(), torch.tensor([list(prompt.encode())], device=device)
    ridgeline.accelerate(model)
    generator = Generator(model, CharLevelTokenizer(512), top_k=1)
    new, scores, _ = generator.generate(device, input_ids=start, num_tokens=9, stop_at_eos=False)
    ridgeline.restore(model)
    assert_same_logits(scores, model(torch.cat([start, new], 1))[0][:, len(prompt) - 1 : -1])


@pytest.mark.parametrize("first", [ridgeline.restore, ridgeline.accelerate])
def test_a_cache_passes_between_vortex_and_ridgeline(build, device, first):
    model, tokens = build(), dna(1, 12, device)
    expected, cache = model(tokens)[0], new_cache(model, 1, 12)
    first(model)
    prefill = continue_cache(model, cache, tokens, [0, 9])
    (ridgeline.accelerate if first is ridgeline.restore else ridgeline.restore)(model)
    assert_same_logits(torch.cat([prefill, continue_cache(model, cache, tokens, [9, 10, 11, 12])], 1), expected)


def test_cached_states_own_their_memory_and_are_never_overwritten(build, device):
    model, tokens = build(), dna(1, 301, device)
    ridgeline.accelerate(model)
    cache = new_cache(model, 1, 301)
    continue_cache(model, cache, tokens, [0, 300])
    states = [cache["hcl"].fir_state_dict[2], cache["hcm"].fir_inner_state_dict[1], cache["hcl"].state_dict[2]]
    assert [tuple(state.shape) for state in states] == [(1, 192, 2), (1, 64, 127), (1, 64, 16)]
    assert all(state.untyped_storage().nbytes() == state.nbytes for state in states)
    before = [state.clone() for state in states]
    continue_cache(model, cache, tokens, [300, 301])
    assert all(map(torch.equal, states, before))


@only_portable
def test_twice_restore_and_the_state_dict(build, device):
    model, tokens = build(), dna(1, 50, device)
    expected, weights = model(tokens)[0], model.state_dict(keep_vars=True)
    wrapper = SimpleNamespace(model=model)  # as evo2.Evo2 holds it
    report = ridgeline.accelerate(wrapper)
    assert report == ridgeline.accelerate(wrapper)
    assert "2 x fused Hyena block, 128 taps" in str(report)
    assert "1 x fused MLP, gelu" in str(report)
    assert "6 x fused MLP, identity" in str(report)
    assert report.left["blocks.3.inner_mha_cls"].startswith("attention")
    assert [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()] == [(k, id(v)) for k, v in weights.items()]
    assert not torch.equal(model(tokens)[0], expected)
    assert list(ridgeline.restore(wrapper).restored) == PARTS
    assert torch.equal(model(tokens)[0], expected)
    assert str(ridgeline.restore(model)) == "Nothing changed."


@only_portable
def test_copies_use_their_own_weights(build, device):
    cascade, z = build().blocks[0].filter, torch.randn(1, 20, 192)
    ridgeline.accelerate(cascade)
    cascade.config = dict(cascade.config)  # vortex's own dictionary class cannot be pickled
    expected, file = cascade(z)[0], io.BytesIO()
    torch.save(cascade, file)
    for stored in (b"ridgeline.integrations.patching\nForward", b"ridgeline.integrations.vortex\ncascade_forward"):
        assert stored in file.getvalue()  # saved models depend on these names
    copies = [copy.deepcopy(cascade), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    cascade.h.zero_()
    assert not cascade(z)[0].any()
    assert all(torch.equal(other(z)[0], expected) for other in copies)


@pytest.mark.parametrize(
    "changes",
    [{}, {"interleave": False, "column_split_hyena": True}, {"column_split_hyena": True, "hyena_flip_x1x2": True}],
    ids=lambda changes: ",".join(changes) or "evo2",
)
def test_gradients_equal_vortex(build, device, changes, request):
    if "emulated" in request.node.name and "hyena_flip_x1x2" not in changes:
        pytest.skip("each emulated variant takes seconds to build")
    small = {
        "num_layers": 3,
        "hcs_layer_idxs": [0],
        "hcm_layer_idxs": [1],
        "hcl_layer_idxs": [2],
        "attn_layer_idxs": [],
    }
    model, tokens = build(**changes, **small).requires_grad_(), dna(1, 280, device)
    weights = [weight for name, weight in model.named_parameters() if ".filter." in name or ".mlp." in name]
    with torch.enable_grad():
        expected = torch.autograd.grad(model(tokens)[0].square().sum(), weights)
        ridgeline.accelerate(model)
        for pair in zip(torch.autograd.grad(model(tokens)[0].square().sum(), weights), expected, strict=True):
            assert_same_logits(*pair)


@pytest.mark.parametrize("device", ["portable", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_loaded_checkpoint_is_fine_tuned(build, device, tmp_path):
    torch.save(build(torch.bfloat16).state_dict(), tmp_path / "weights.pt")
    model, tokens = (
        vortex_models.load(tmp_path / "weights.pt", vortex_models.settings("tiny")),
        dna(1, 30, device).repeat(1, 10),
    )
    for weight in model.parameters():
        weight.data = weight.data.clone()
    ridgeline.accelerate(model.requires_grad_())
    optimiser, losses = torch.optim.Adam(model.parameters(), 2e-3), []
    filters = {name: weight.detach().clone() for name, weight in model.named_parameters() if ".filter." in name}
    with torch.enable_grad():
        for _ in range(6):
            losses.append(torch.nn.functional.cross_entropy(model(tokens)[0][0, :-1].float(), tokens[0, 1:]))
            optimiser.zero_grad()
            losses[-1].backward()
            optimiser.step()
            for name in filters:
                if name.endswith("log_poles"):
                    model.get_parameter(name).data.clamp_(max=0)
    assert losses[-1] < 0.8 * losses[0]
    assert not any(torch.equal(model.get_parameter(name), weight) for name, weight in filters.items())


@only_portable
def test_what_is_left_alone_and_why(build, vortex):
    model = build(long_fir_threshold=64)
    model.blocks[0].filter.forward = print
    model.blocks[1].filter.__class__ = type("Custom", (vortex.HyenaCascade,), {})
    model.blocks[4].filter.print_activations = True
    report = ridgeline.accelerate(model)
    assert [name for name in report.replaced if name.endswith("filter")] == ["blocks.5.filter"]
    for layer, reason in ((0, "replaced its forward"), (1, "subclass"), (2, "truncates"), (4, "print_activations")):
        assert reason in report.left[f"blocks.{layer}.filter"]
    ridgeline.restore(model)
    assert model.blocks[0].filter.forward is print


def test_other_objects():
    assert "no layer that Ridgeline knows" in str(ridgeline.accelerate(torch.nn.Linear(2, 2)))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        ridgeline.accelerate("evo2_7b")


@only_portable
def test_a_mask_that_is_no_tensor_is_refused(build):
    ridgeline.accelerate(model := build())
    with pytest.raises(TypeError, match="padding_mask must be a tensor, got list"):
        model(dna(1, 3, "cpu"), padding_mask=[[0, 1, 1]])
