"""Tiny checkpoints in Arc's exact layout, and a float64 model that reads them as they are stored."""

import io
import math
import random

import torch
from torch.nn.functional import conv1d, gelu, pad

from tests import vortex_models

KINDS = ("hcs", "hcm", "hcl", "attn")
WIDTH, HEADS, MLP, GROUPS, DIVISOR = 32, 2, 48, 4, 4


def keys(**changes):
    sizes = {"hidden_size": WIDTH, "num_filters": WIDTH, "num_attention_heads": HEADS, "inner_mlp_size": MLP}
    sizes |= {"hcs_filter_groups": GROUPS, "hcm_filter_groups": GROUPS, "rotary_emb_scaling_factor": DIVISOR}
    layers = {f"{kind}_layer_idxs": [i] for i, kind in enumerate(KINDS)} | {"num_layers": len(KINDS)}
    return vortex_models.settings("tiny") | sizes | layers | {"use_flash_attn": False} | changes


def dna(length, seed=0):
    return "".join(random.Random(f"{seed} {length}").choices("ACGT", k=length))


def _engine_state(scales):
    state = {"scale_fwd": torch.tensor([*scales, 1]), "amax_history_fwd": torch.ones(16, 3), "extra_fp8_variables": {}}
    torch.save(state, blob := io.BytesIO())
    return blob  # at its end, as Transformer Engine leaves it


def checkpoint():
    """Norms and projections are float32 as in the large models, and the frequencies are not those of the base."""
    generator = torch.Generator().manual_seed(1)

    def draw(*shape, dtype=torch.bfloat16):
        return (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(dtype)

    stored = {"embedding_layer.weight": 4 * draw(512, WIDTH), "norm.scale": 1 + draw(WIDTH, dtype=torch.float32)}
    stored["unembed.weight"] = stored["embedding_layer.weight"].clone()
    for i, kind in enumerate(KINDS):
        block = {f"{name}_norm.scale": 1 + draw(WIDTH, dtype=torch.float32) for name in ("pre", "post")}
        block |= {
            "mlp.l1.weight": draw(MLP, WIDTH),
            "mlp.l2.weight": draw(MLP, WIDTH),
            "mlp.l3.weight": draw(WIDTH, MLP),
        }
        out = "inner_mha_cls.out_proj" if kind == "attn" else "out_filter_dense"
        block |= {f"{out}.weight": draw(WIDTH, WIDTH), f"{out}.bias": draw(WIDTH)}
        if kind == "attn":
            block["inner_mha_cls.Wqkv.weight"] = 2 * draw(3 * WIDTH, WIDTH)
            block["inner_mha_cls.rotary_emb.inv_freq"] = (0.6 ** torch.arange(WIDTH // HEADS // 2)).bfloat16()
        else:
            block["projections.weight"] = draw(3 * WIDTH, WIDTH, dtype=torch.float32)
            block["projections._extra_state"] = _engine_state([50.0 + i, 300.0 + i])
            block["filter.short_filter_weight"] = draw(3 * WIDTH, 1, 3)
        if kind in ("hcs", "hcm"):
            block["filter.h"] = draw(GROUPS, 1, 7 if kind == "hcs" else 128)
        if kind in ("hcm", "hcl"):
            block["filter.D"] = 3 * draw(WIDTH)
        if kind == "hcl":
            block["filter.log_poles"] = -(8 * draw(WIDTH, 16, dtype=torch.float32) - 2).exp()[..., None]
            block["filter.residues"] = draw(WIDTH, 16, dtype=torch.float32) / 4
            block["mixer.mixer.filter.t"] = torch.arange(8.0).view(1, 1, 8)
        stored |= {f"blocks.{i}.{name}": value for name, value in block.items()}
    return stored


def _causal(u, last_tap_current):
    return conv1d(pad(u.T, (last_tap_current.shape[-1] - 1, 0)), last_tap_current, groups=u.shape[1]).T


def _hyena(z, kind, get):
    z = _causal(z, get("filter.short_filter_weight"))
    gate, u = z[:, 0::3], z[:, 1::3] * z[:, 2::3]
    if kind == "hcl":
        h = (get("filter.residues")[..., None] * (get("filter.log_poles") * torch.arange(len(z))).exp()).sum(1, True)
    else:
        h = get("filter.h").repeat_interleave(WIDTH // GROUPS, 0)
    return gate * (_causal(u, h) if kind == "hcs" else _causal(u, h.flip(-1)) + get("filter.D") * u)


def _attention(x, get):
    q, k, v = (x @ get("inner_mha_cls.Wqkv.weight").T).view(len(x), HEADS, 3, -1).permute(2, 1, 0, 3)
    turns = (1j * torch.arange(len(x))[:, None] / DIVISOR * get("inner_mha_cls.rotary_emb.inv_freq")).exp()
    q, k = (torch.complex(*each.chunk(2, -1)) * turns for each in (q, k))
    scores = (q @ k.mH).real / math.sqrt(v.shape[-1]) + torch.full((len(x),) * 2, -math.inf).triu(1)
    return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)


def outputs(stored, sequence, project=lambda index, x, weight: x @ weight.T):
    """Return the logits, and the outputs of some modules by name."""

    def tensor(name):
        return (stored[name] if name.endswith(("log_poles", "residues")) else stored[name].bfloat16()).double()

    def norm(x, scale):
        return scale * x / (x.square().mean(-1, True).sqrt() + 1e-6)

    x, found = tensor("embedding_layer.weight")[list(sequence.encode())], {}
    for i, kind in enumerate(KINDS):

        def get(name, i=i):
            return tensor(f"blocks.{i}.{name}")

        y = norm(x, get("pre_norm.scale"))
        y = _attention(y, get) if kind == "attn" else _hyena(project(i, y, get("projections.weight")), kind, get)
        out = "inner_mha_cls.out_proj" if kind == "attn" else "out_filter_dense"
        x = x + y @ get(f"{out}.weight").T + get(f"{out}.bias")
        y = found[f"blocks.{i}.post_norm"] = norm(x, get("post_norm.scale"))
        gate = y @ get("mlp.l1.weight").T
        y = ((gelu(gate) if i == 0 else gate) * (y @ get("mlp.l2.weight").T)) @ get("mlp.l3.weight").T
        found[f"blocks.{i}.mlp.l3"], found[f"blocks.{i}"] = y, (x := x + y)
    found["norm"] = norm(x, tensor("norm.scale"))
    return found | {"logits": found["norm"] @ tensor("embedding_layer.weight").T}


def log_probs(stored, sequence):
    return outputs(stored, sequence)["logits"].log_softmax(-1)[range(len(sequence) - 1), list(sequence[1:].encode())]
