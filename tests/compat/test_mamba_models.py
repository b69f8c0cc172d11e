"""The stand-ins for mamba-ssm's Mamba-2 functions, norms, modules and language model."""

import copy
import pickle

import pytest
import torch
from torch.nn.functional import layer_norm, silu, softplus

from ridgeline.compat import mamba_ssm
from ridgeline.compat.mamba_ssm import InferenceParams, Mamba, Mamba2, MambaConfig, MambaLMHeadModel
from ridgeline.ops.ssd import reference
from tests.common import DATA, assert_accurate
from tests.ops.ssd.common import inputs

CONFIGS = {
    "Mamba1": {},
    "Mamba2": {"ssm_cfg": {"layer": "Mamba2", "d_state": 16, "headdim": 8}},
    "with MLPs": {"d_intermediate": 48, "rms_norm": False, "fused_add_norm": False, "tie_embeddings": False},
}
SEQ_IDX = [[0, 0, 0, 1, 1, 2, 2], [0] * 7, [5, 5, 5, 5, 5, 5, 6]]


def language_model(name, device="cpu"):
    config = MambaConfig(d_model=32, n_layer=2, vocab_size=61, **CONFIGS[name])
    return MambaLMHeadModel(config, {"initializer_range": 0.5 if name == "with MLPs" else 0.02}, device)


def test_the_chunk_scan_gives_each_row_its_own_sequences(real_device):
    given, seq_idx = inputs(real_device, torch.float32, 3, 7), torch.tensor(SEQ_IDX, device=real_device)
    first = given.pop("initial_state")
    y, last = mamba_ssm.mamba_chunk_scan_combined(
        **given, chunk_size=256, initial_states=first, seq_idx=seq_idx, return_final_states=True
    )
    for row, labels in enumerate(seq_idx):
        for label in labels.unique():
            own = {name: given[name][row, labels == label][None] for name in ("x", "dt", "B", "C")}
            right, state = reference.ssd(**given | own, initial_state=first[row, None] * (label == labels[0]))
            assert_accurate(y[row, labels == label], right[0])
        assert_accurate(last[row], state[0])


def test_states_of_packed_sequences_and_the_default_limit():
    given = inputs("cpu", torch.float32, 1, 7) | {"dt_softplus": False, "dt_bias": None}
    del given["initial_state"]
    packing = {"seq_idx": torch.tensor(SEQ_IDX[:1]), "return_varlen_states": True, "chunk_size": 64}
    _, states = mamba_ssm.mamba_chunk_scan_combined(**given, **packing, cu_seqlens=torch.tensor([0, 3, 5, 7]))
    second = {name: given[name][:, 3:5] for name in ("x", "dt", "B", "C")}
    assert_accurate(states[1:2], reference.ssd(**given | second, dt_limit=(0, torch.inf))[1])
    with pytest.raises(ValueError, match="different boundaries"):
        mamba_ssm.mamba_chunk_scan_combined(**given, **packing, cu_seqlens=torch.tensor([0, 7]))


@pytest.mark.parametrize("options", [{}, {"D_has_hdim": True, "d_ssm": 32, "rmsnorm": False}, {"ngroups": 2}])
def test_the_fused_function_is_the_module(options):
    m, x, seq_idx = Mamba2(32, 16, headdim=8, **options), torch.randn(3, 7, 32), torch.tensor(SEQ_IDX)
    arguments = m.conv1d.weight[:, 0], m.conv1d.bias, m.dt_bias, -m.A_log.exp(), m.D.view(m.nheads, -1).squeeze(1), 256
    keywords = {"rmsnorm_weight": m.norm.weight if m.rmsnorm else None, "rmsnorm_eps": 1e-5, "norm_before_gate": False}
    keywords |= {"outproj_weight": m.out_proj.weight, "headdim": 8, "ngroups": m.ngroups, "seq_idx": seq_idx}
    expected = m(x.flatten(0, 1), seqlen=7, seq_idx=seq_idx).view(x.shape)
    torch.testing.assert_close(expected[:1, 3:5], m(x[:1, 3:5]))
    run = mamba_ssm.mamba_split_conv1d_scan_combined
    torch.testing.assert_close(run(m.in_proj(x), *arguments, **keywords), expected)
    y, states = run(m.in_proj(x), *arguments, **keywords, return_final_states=True)
    torch.testing.assert_close(y, expected)
    assert states.shape == (3, m.nheads, 8, 16)


@pytest.mark.parametrize("varies", [False, True])
def test_a_complex_scan(varies):
    (u, delta, z), D = torch.randn(3, 2, 4, 9, dtype=torch.float64), torch.randn(4, dtype=torch.float64)
    A = torch.complex(-torch.rand(4, 3), torch.randn(4, 3)).to(torch.complex128)
    B, C = torch.randn((2, 2, 1, 3, 9) if varies else (2, 4, 3), dtype=torch.complex128)
    sides = [torch.view_as_real(each[:, 0]).flatten(2) if varies else each for each in (B, C)]
    found = mamba_ssm.selective_scan_fn(u.requires_grad_(), delta, A, *sides, D, z, None, True)

    dt, (B, C) = softplus(delta), (each if varies else each[None, ..., None] for each in (B, C))
    times = dt.cumsum(2)
    decays = (A[..., None, None] * (times[..., None] - times[:, :, None])[:, :, None]).exp().tril()
    states = (decays * (B * (dt * u)[:, :, None])[..., None, :]).sum(-1)
    right = (2 * (states * C).sum(2).real + u * D[:, None]) * silu(z)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, u, z)] for y in (found, right)))


@pytest.mark.parametrize("is_rms", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
def test_the_norms(is_rms, has_residual):
    (x, other), (weight, bias), scale = torch.randn(2, 5, 16).bfloat16(), torch.randn(2, 16), torch.rand(5)
    residual, close = other.float() if has_residual else None, {"rtol": 0.02, "atol": 0.03}

    def normed(h):
        return (
            h / (h.square().mean(-1, keepdim=True) + 1e-6).sqrt() if is_rms else layer_norm(h, h.shape[-1:], eps=1e-6)
        )

    for options, h in (({}, x.float()), ({"rowscale": scale, "x1": other}, x * scale[:, None] + other)):
        h = h + residual if has_residual else h
        options |= {"prenorm": True, "residual_in_fp32": True, "is_rms_norm": is_rms}
        found = mamba_ssm.layer_norm_fn(x, weight, None if is_rms else bias, residual, **options)
        torch.testing.assert_close(found, ((normed(h) * weight + (0 if is_rms else bias)).bfloat16(), h), **close)
    for first in (False, True):
        gate = silu(other.float())
        groups = (x.float() if first else x * gate).view(5, 2, 8)
        right = (normed(groups).flatten(1) * weight + (0 if has_residual else bias)) * (gate if first else 1)
        found = mamba_ssm.layernorm_fn(x, weight, None if has_residual else bias, other, 1e-6, 8, first, is_rms)
        torch.testing.assert_close(found, right.bfloat16(), **close)


@pytest.mark.parametrize("name", ["Mamba1", "Mamba2"])
def test_a_language_model_is_transformers_with_the_same_weights(name):
    transformers, model = pytest.importorskip("transformers"), language_model(name)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 64, "state_size": 16}
    heads = {"num_heads": 8, "head_dim": 8, "n_groups": 1}
    config = transformers.MambaConfig(**sizes) if name == "Mamba1" else transformers.Mamba2Config(**sizes, **heads)
    oracle, tokens = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(61, (2, 9))
    oracle.load_state_dict({key.replace("embedding.", "embeddings."): x for key, x in model.state_dict().items()})
    assert_accurate(model(tokens).logits, oracle(tokens).logits.double())


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("cg", [False, True])
def test_generation_follows_one_pass(real_device, name, cg):
    model, prompts = (
        language_model(name, real_device),
        torch.tensor([[3, 9, 4], [7, 7, 1], [3, 9, 4]], device=real_device),
    )
    for _ in range(2):  # the second call finds the first one's states
        found = model.generate(
            prompts, 10, top_k=5, return_dict_in_generate=True, output_scores=True, cg=cg, vocab_size=61
        )
        logits = model(found.sequences).logits[:, 2:-1, :61]
        torch.testing.assert_close(torch.stack(found["scores"], 1), logits, rtol=1e-3, atol=1e-3)
        assert (logits.topk(5).indices == found.sequences[:, 3:, None]).any(2).all()
    greedy = model.generate(prompts[:1], 10, cg=cg)
    assert torch.equal(greedy[0, 3:], model(greedy).logits[0, 2:-1].argmax(1))
    assert torch.equal(model.generate(prompts[:1], 10, eos_token_id=int(greedy[0, 3]), cg=cg), greedy[:, :4])


@pytest.mark.parametrize("mixer", [Mamba, Mamba2])
@pytest.mark.parametrize("dtype", [None, torch.float16])
@torch.no_grad()
def test_a_cache_takes_chunks_and_tokens(mixer, dtype):
    layer, x, params, found = mixer(32, layer_idx=3), torch.randn(2, 12, 32), InferenceParams(12, 2), []
    params.key_value_memory_dict[3] = layer.allocate_inference_cache(2, 12, dtype)
    for part in x.split([2, 1, 8, 1], 1):
        found.append(layer(part, inference_params=params))
        params.seqlen_offset += part.shape[1]
    torch.testing.assert_close(torch.cat(found, 1), layer(x), rtol=0, atol=2e-3 if dtype else 1e-5)


def test_vision_mambas_mixer_runs_both_ways():
    both, x = Mamba(16, bimamba_type="v2", if_divide_out=True, init_layer_scale=3), torch.randn(2, 9, 16)
    weights, forwards, backwards = both.state_dict(), Mamba(16), Mamba(16)
    forwards.load_state_dict(weights, strict=False)
    backwards.load_state_dict(weights | {key.replace("_b", ""): x for key, x in weights.items() if "_b" in key}, False)
    torch.testing.assert_close(both(x), 1.5 * (forwards(x) + backwards(x.flip(1)).flip(1)))


@pytest.mark.parametrize("name", CONFIGS)
def test_saving_loading_and_copying(tmp_path, name):
    model, tokens = language_model(name), torch.randint(61, (1, 5))
    model.save_pretrained(tmp_path / "saved")
    for other in (
        MambaLMHeadModel.from_pretrained(tmp_path / "saved"),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):
        assert torch.equal(other(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("name", ["mamba1", "mamba2"])
def test_checkpoints_that_mamba_ssm_wrote(name):
    model = MambaLMHeadModel.from_pretrained(DATA / "mamba_ssm" / name)
    right = torch.load(DATA / "mamba_ssm" / name / "logits.pt")
    torch.testing.assert_close(model(torch.arange(8)[None]).logits, right, rtol=1e-4, atol=1e-4)


def test_what_is_lacking_is_refused():
    with pytest.raises(NotImplementedError, match="lacks mamba-ssm's attention"):
        MambaLMHeadModel(MambaConfig(d_model=16, n_layer=2, vocab_size=8, attn_layer_idx=[1]))
    with pytest.raises(NotImplementedError, match="no process_group"):
        Mamba2(32, process_group=object())
    with pytest.raises(ValueError, match="made without one"):
        Mamba(16)(torch.ones(1, 2, 16), InferenceParams(2, 1))
    with pytest.raises(TypeError, match="teacher_outputs"):
        language_model("Mamba1").generate(torch.ones(1, 2).long(), 4, teacher_outputs=torch.ones(1, 4))
