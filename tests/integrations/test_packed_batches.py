"""Packed and padded batches in accelerated transformers models. The oracle is each text alone, unpatched."""

import copy
import inspect
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ridgeline
from ridgeline.integrations import packed
from tests.common import assert_accurate
from tests.integrations.test_transformers import accelerated, build, families, mixers, new_cache, transformers

LENGTHS = (9, 1, 1, 37, 2)
SOURCES = {
    "position_ids": {"position_ids_start": 2},
    "seq_idx": {"return_position_ids": False, "return_seq_idx": True},
    "cu_seq_lens_q": {"return_position_ids": False, "return_flash_attn_kwargs": True},
}


def texts_of(lengths=LENGTHS):
    return [torch.randint(1, 256, (length,)) for length in lengths]


def flattened(texts, source="position_ids", device="cpu"):
    batch = transformers.DataCollatorWithFlattening(**SOURCES[source])([{"input_ids": text} for text in texts])
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


@torch.no_grad()
def alone(model, texts):
    return torch.cat([model(text[None].to(model.device)).logits[0] for text in texts]).double().cpu()


@families
@torch.no_grad()
def test_each_text_gets_its_own_logits(device, family):
    model, texts = build(family), texts_of()
    fast, expected = accelerated(model, device), alone(copy.deepcopy(model).double(), texts)
    plain = alone(model.to(device), texts)  # attention and the projections have that device's own errors
    for source in SOURCES:
        assert_accurate(fast(**flattened(texts, source, device)).logits[0].cpu(), expected, plain, source)


@families
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_when_two_batches_are_recomputed_later(real_device, family, reentrant):
    model, batches = build(family).train(), [texts_of((5, 9)), texts_of((11, 3))]
    fast = accelerated(model, real_device)
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    sum(12 * fast(**flattened(texts, device=real_device)).loss for texts in batches).backward()
    sum((len(t) - 1) * model(t[None], labels=t[None]).loss for texts in batches for t in texts).backward()
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            torch.testing.assert_close(fast.get_parameter(name).grad.cpu(), parameter.grad, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize(("family", "options"), [("Mamba", {"hidden_act": "gelu"}), ("Jamba", {})])
@torch.no_grad()
def test_several_packed_rows_with_padding(family, options):
    model, texts = build(family, **options), texts_of((3, 4, 6, 2, 1))
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1, 0, 1, 1, 1, 0]])
    tokens, positions = torch.zeros_like(mask), torch.zeros_like(mask)
    tokens[mask == 1], positions[mask == 1] = torch.cat(texts), torch.cat([torch.arange(len(t)) for t in texts])
    logits = accelerated(model, "cpu")(tokens, mask, position_ids=positions).logits
    assert_accurate(logits[mask == 1], alone(model, texts))


@given(
    texts=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=1, max_size=4),
    filler=st.sampled_from([0, 1]),
    first=st.integers(0, 2),
)
def test_padding_is_never_taken_for_packing(texts, filler, first):
    mask = torch.tensor([[value for gap, size in texts for value in [0] * gap + [1] * size] + [1]])
    for positions in (torch.arange(mask.numel())[None], (mask.cumsum(1) - 1).masked_fill(mask == 0, filler)):
        assert packed.find({"position_ids": positions + first}, mask, mask, True) is None


@families
@torch.no_grad()
def test_a_padded_row_is_the_row_alone_with_every_bias(real_device, family):
    model = build(family, **{"mamba_proj_bias" if family == "Jamba" else "use_bias": True})
    for mixer in mixers(model):
        mixer.in_proj.bias.normal_()
    (text,), mask = texts_of([6]), torch.tensor([[0] * 4 + [1] * 6, [1] * 6 + [0] * 4], device=real_device)
    tokens = mask.masked_scatter(mask == 1, text.repeat(2).to(real_device))
    logits = accelerated(model, real_device)(tokens, attention_mask=mask).logits
    assert_accurate(logits[mask == 1].cpu(), alone(model, [text, text]))


@torch.no_grad()
def test_other_ways_into_the_model():
    model, texts = build("Mamba"), texts_of()
    fast, batch, expected = accelerated(model, "cpu"), flattened(texts), alone(model, texts)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert_accurate(pickle.loads(pickle.dumps(fast))(**batch).logits[0], expected)
    embeddings = fast.backbone.embeddings(batch["input_ids"])
    hidden = fast.backbone(inputs_embeds=embeddings, position_ids=batch["position_ids"]).last_hidden_state
    assert_accurate(fast.lm_head(hidden)[0], expected)

    parts = torch.cat([mixers(model)[0](part) for part in embeddings.split(LENGTHS, 1)], 1)
    assert_accurate(mixers(fast)[0](embeddings, seq_idx=flattened(texts, "seq_idx")["seq_idx"]), parts.double())

    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(fast, peft.LoraConfig(target_modules=["in_proj"], task_type="CAUSAL_LM"))
    assert_accurate(adapted(**batch).logits[0], expected)


@torch.no_grad()
def test_a_forward_that_was_already_replaced_is_kept():
    model, texts, calls = build("Mamba"), texts_of(), []
    expected, original = alone(model, texts), model.forward
    model.forward = own = lambda **named: calls.append(1) or original(**named)
    for _ in range(2):
        ridgeline.accelerate(model)
    assert_accurate(model(**flattened(texts)).logits[0], expected)
    ridgeline.restore(model)
    assert model.forward is own and calls == [1] and "forward" not in vars(model.backbone)


@pytest.mark.parametrize(("source", "fullgraph"), [("cu_seq_lens_q", True), ("position_ids", False)])
@torch.no_grad()
def test_a_compiled_model(real_device, source, fullgraph):
    torch.compiler.reset()
    model, texts = build("Mamba"), texts_of()
    compiled = torch.compile(accelerated(model, real_device), fullgraph=fullgraph, backend="eager")
    batch = flattened(texts, source, real_device)
    del batch["labels"]
    assert_accurate(compiled(**batch, use_cache=False).logits[0].cpu(), alone(model, texts))


def test_what_cannot_be_honoured_is_refused():
    model, batch = build("Mamba"), flattened(texts_of())
    fast, hidden = accelerated(model, "cpu"), torch.randn(1, 50, 32)
    for cache in ({"use_cache": True}, new_cache(model)):
        with pytest.raises(ValueError, match="a cache holds one text a row"):
            fast(**batch, **cache)
    with pytest.raises(ValueError, match="a cache holds one text a row"):
        mixers(fast)[0](hidden, *new_cache(model).values(), position_ids=batch["position_ids"])
    with pytest.raises(TypeError, match="does not take initial_states"):
        mixers(fast)[0](hidden, initial_states=torch.zeros(1, 64, 3))
    with pytest.raises(ValueError, match=r"seq_idx has shape \(1, 3\)"):
        fast(**batch, seq_idx=torch.tensor([[0, 0, 1]]))
    with pytest.raises(ValueError, match="runs from 0 to 9, expected 0 to the length, 50"):
        fast(**batch, cu_seq_lens_q=torch.tensor([0, 4, 9]))

    mixers(model)[1].__class__ = type("Custom", (type(mixers(model)[1]),), {})
    with pytest.raises(ValueError, match=r"packed, and backbone\.layers\.1\.mixer was left alone"):
        accelerated(model, "cpu")(**batch)
