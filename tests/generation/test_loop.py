"""The loop and its sampler, on models whose answers are known."""

import gc
import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline import generation
from ridgeline.generation import Decoder, Sampling, workspace
from ridgeline.generation.sampling import probabilities

TOKENS = 11


class Hasher(torch.nn.Module):
    """Its logits depend on every token so far, and on each one's position."""

    def __init__(self):
        super().__init__()
        self.table, self.gain, self.calls = torch.nn.Embedding(97, TOKENS), 2.0, Calls()

    def allocate(self, rows, capacity):
        self.calls.capacities.append(capacity)
        return torch.empty(rows, dtype=torch.int64, device=self.table.weight.device)

    def logits(self, tokens):
        return self.gain * self.table.weight[self.code(tokens)].detach().cpu()

    @staticmethod
    def code(tokens):
        return sum((i + 1) * (token + 1) for i, token in enumerate(tokens)) % 97

    def prefill(self, state, prompts, sources):
        self.calls.prompts.append(prompts)
        codes = torch.tensor([self.code(prompt) for prompt in prompts], device=state.device)
        state.copy_(codes[sources])
        return self.gain * self.table(codes)

    def step(self, state, tokens, positions):
        self.calls.steps += 1
        return self.gain * self.table(state.add_((positions + 1) * (tokens + 1)).remainder_(97))


class Calls:
    def __init__(self):
        self.capacities, self.prompts, self.steps = [], [], 0


DECODER = Decoder(Hasher.allocate, Hasher.prefill, Hasher.step)


@pytest.fixture
def model(real_device):
    return Hasher().to(real_device)


def generate(model, *arguments, **options):
    return [row.tolist() for row in generation.generate(model, DECODER, *arguments, **options).tokens]


def greedy(model, prompt, count, stop=(), fewest=0, banned=(), penalty=1):
    tokens = list(prompt)
    for step in range(count):
        logits = model.logits(tokens).tolist()
        logits = [(x / penalty if x > 0 else x * penalty) if i in tokens else x for i, x in enumerate(logits)]
        allowed = [i for i in range(TOKENS) if i not in banned and (step >= fewest or i not in stop)]
        tokens.append(max(allowed, key=logits.__getitem__))
        if tokens[-1] in stop:
            break
    return tokens[len(prompt) :]


@given(
    prompts=st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), min_size=1, max_size=3),
    count=st.integers(1, 14),
    stop=st.sets(st.integers(0, TOKENS), max_size=3),
    fewest=st.integers(0, 6),
    banned=st.sets(st.integers(0, TOKENS), max_size=2),
    penalty=st.sampled_from([1, 0.5, 3.0]),
)
def test_each_option_on_its_own(model, prompts, count, stop, fewest, banned, penalty):
    heard, sampling = [], Sampling(temperature=0, repetition_penalty=penalty)
    options = {"stop_tokens": stop, "min_new_tokens": fewest, "banned_tokens": banned, "on_tokens": heard.append}
    found = generation.generate(model, DECODER, prompts, count, sampling, **options)
    expected = [greedy(model, prompt, count, stop, fewest, banned, penalty) for prompt in prompts]
    assert [row.tolist() for row in found.tokens] == expected
    assert heard == [[row[i] if i < len(row) else None for row in expected] for i in range(max(map(len, expected)))]
    for prompt, row, log_probs in zip(prompts, expected, found.log_probs, strict=True):
        right = [model.logits(prompt + row[:i]).log_softmax(0)[token] for i, token in enumerate(row)]
        torch.testing.assert_close(log_probs, torch.stack(right))


SHARES = [0.4, 0.25, 0.15, 0.1, 0.06, 0.04]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 2.0}, [share**0.5 for share in SHARES]),
        ({"top_k": 3}, SHARES[:3]),
        ({"top_k": 99}, SHARES),
        ({"top_p": 0.7}, SHARES[:3]),
        ({"top_p": 0.0}, SHARES[:1]),
        ({"min_p": 0.2}, SHARES[:4]),
        ({"temperature": 0.5, "top_k": 4, "top_p": 0.85}, [share**2 for share in SHARES[:2]]),
    ],
)
def test_the_distribution(model, options, weights):
    model.table.weight.data[:] = torch.tensor([*SHARES, *[0] * (TOKENS - len(SHARES))]).log() / model.gain
    drawn = torch.tensor(generate(model, [[0]] * 200, 100, Sampling(**options), seed=1))
    counts, expected = drawn.flatten().bincount(), drawn.numel() * torch.tensor(weights) / sum(weights)
    assert len(counts) == len(weights)
    assert ((counts - expected) ** 2 / expected).sum() < 25  # chi-squared: p is about 1e-4 at five degrees of freedom
    same = sum(weight**2 for weight in weights) / sum(weights) ** 2
    for first, second in ((drawn[1:], drawn[:-1]), (drawn[:, 1:], drawn[:, :-1])):  # neither rows nor steps repeat
        assert abs((first == second).float().mean() - same) < 0.02


def test_top_k_keeps_ties():
    assert probabilities(torch.tensor([[2.0, 1, 1, 0]]), Sampling(top_k=2)).count_nonzero() == 3


def test_a_seed_repeats_and_leaves_pytorch_s_generator_alone(model):
    def draw(**options):
        return generate(model, [[1], [2, 3]], 30, Sampling(), **options)

    before = torch.rand(3, device=model.table.weight.device)
    torch.manual_seed(5)
    expected = torch.rand_like(before)
    torch.manual_seed(5)
    assert draw(seed=3) == draw(seed=3) != draw(seed=4)  # the first call captures, and the others replay
    assert torch.equal(torch.rand_like(before), expected)
    unseeded = [(torch.manual_seed(seed), draw())[1] for seed in (1, 1, 2)]
    assert unseeded[0] == unseeded[1] != unseeded[2]
    assert draw() != draw()


def test_equal_prompts_share_a_prefill(model):
    assert generate(model, [[1], [2], [1]], 5) == [greedy(model, [token], 5) for token in (1, 2, 1)]
    assert model.calls.prompts == [[[1], [2]]]


def test_the_state_and_the_graph_serve_later_calls(model):
    for prompt, count in (([1], 9), ([2, 3, 4], 30), ([5] * 100, 3)):
        assert generate(model, [prompt], count) == [greedy(model, prompt, count)]
    assert model.calls.capacities == [256]
    assert model.calls.steps == (2 if model.table.weight.is_cuda else 8 + 29 + 2)
    generate(model, [[1] * 3000], 2), generate(model, [[1]], 2)
    assert model.calls.capacities == [256, 3072, 256]


def test_memory_is_released(model):
    states = []
    decoder = DECODER._replace(
        allocate=lambda *given: (state := Hasher.allocate(*given), states.append(weakref.ref(state)))[0]
    )
    generation.generate(model, decoder, [[1]], 4)
    assert states[0]() is not None
    generation.release(torch.nn.Sequential(model))
    assert states[0]() is None
    generation.generate(Hasher(), decoder, [[1]], 4)
    gc.collect()
    assert states[1]() is None


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.table.weight.data.neg_(),
        lambda model: setattr(model.table.weight, "data", -model.table.weight.data),
        lambda model: setattr(model, "table", torch.nn.Embedding(97, TOKENS).to(model.table.weight.device)),
        lambda model: setattr(model, "gain", -1.0),
        lambda model: model.to("cpu", torch.float64).table.weight.data.neg_(),
    ],
)
def test_no_stale_graph_is_replayed(model, change):
    before = generate(model, [[1]], 12)
    change(model)
    assert generate(model, [[1]], 12) == [greedy(model, [1], 12)] != before


def test_a_hook_sees_every_step(model):
    generate(model, [[1]], 9)
    seen = []
    model.table.register_forward_hook(lambda *_: seen.append(1))
    generate(model, [[1]], 9)
    assert len(seen) == 9


def test_calls_within_calls_and_after_failures(model):
    inner = []
    with torch.inference_mode():
        generate(model, [[3]], 9)
    outer = generate(model, [[1]], 9, on_tokens=lambda _: inner.append(generate(model, [[2]], 4)))
    assert (outer, inner) == ([greedy(model, [1], 9)], [[greedy(model, [2], 4)]] * 9)
    with pytest.raises(ZeroDivisionError):
        generate(model, [[1]], 9, on_tokens=lambda _: 1 / 0)
    assert generate(model, [[1]], 9) == outer


@pytest.mark.gpu
def test_the_host_does_not_wait_for_each_token():
    model = Hasher().cuda()
    generate(model, [[1]], 4, stop_tokens=[TOKENS])
    counts = []
    for count in (10, 200):
        with pytest.warns(UserWarning, match="(?i)synchroniz") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                generate(model, [[1]], count, stop_tokens=[TOKENS])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append(len(caught))
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("sampling", [None, Sampling(top_k=3, top_p=0.9)])
def test_nan_is_no_token(model, sampling):
    model.table.weight.data[:, 4] = math.nan
    with pytest.raises(RuntimeError, match="NaN"):
        generate(model, [[1]], 5, sampling)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompts": []}, "one or more prompts"),
        ({"prompts": [[1], []]}, "one or more tokens"),
        ({"prompts": [1, 2]}, "prompt 0 must be a sequence"),
        ({"prompts": ["ab"]}, "prompt 0 must be a sequence"),
        ({"prompts": [[-1]]}, "none below 0"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"banned_tokens": range(TOKENS)}, "every token is banned"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        generate(Hasher(), **{"prompts": [[1]], "max_new_tokens": 3} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_k": -1},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"min_p": "1"},
        {"repetition_penalty": 0},
    ],
)
def test_bad_sampling(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Sampling(**options)


@pytest.mark.gpu
def test_garbage_that_holds_a_graph_does_not_spoil_a_capture():
    x = torch.zeros(1, device="cuda")
    earlier = [workspace._run_and_capture(lambda: x.add_(1), x.device, None)]

    def step():
        if torch.cuda.is_current_stream_capturing():
            cycle = [earlier.pop()]
            cycle.append(cycle)
            del cycle
            assert [[] for _ in range(10**4)]  # enough to start a collection
        x.add_(1)

    workspace._run_and_capture(step, x.device, None).replay()
    assert x.item() == 3 and gc.isenabled()
