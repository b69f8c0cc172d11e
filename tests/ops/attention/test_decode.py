"""Decode attention: the new token's norm and rotation, the cache's update, and the softmax over split keys."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline.ops.attention import api, reference, routes
from ridgeline.ops.attention.calls import DecodeCall
from tests.common import assert_accurate, skip_if_emulated


def make(device, positions, key_heads, group, dim, dtype=torch.bfloat16, pairs=0, norms=False, **options):
    rows, capacity = len(positions), max(positions) + 3

    def draw(*shape):
        return torch.randn(shape).to(device, dtype)

    q, k, v = draw(rows, key_heads * (group + 2), dim).split([key_heads * group, key_heads, key_heads], 1)
    keys, values = draw(2, rows, key_heads, capacity, dim)
    for row, position in enumerate(positions):  # none of this may be read
        oldest = max(position + 1 - options.get("window", 0), 0) if options.get("window") else 0
        for cache in (keys, values):
            cache[row, :, position:] = cache[row, :, :oldest] = torch.nan
    if pairs:
        angles = 3 * draw(capacity, pairs)
        options |= {"cos": angles.cos(), "sin": angles.sin()}
    if norms:
        options |= {"q_norm": 1 + draw(dim) / 4, "k_norm": 1 + draw(dim).float() / 4, "eps": 0.25}
    counters = torch.zeros(rows * key_heads * group, dtype=torch.int32, device=device)
    return DecodeCall(q, k, v, keys, values, counters, torch.tensor(positions, device=device), 2 / dim**0.5, **options)


def prepared(call, heads, norm, position, dtype):
    x = heads.to(dtype)
    if norm is not None:
        x = (x / (x.square().mean(-1, keepdim=True) + call.eps).sqrt() * norm).to(dtype)
    if call.cos is None:
        return x
    turned = 2 * call.cos.shape[1]
    return torch.cat([reference.rotary(x[:, :turned], call.cos[position], call.sin[position], dtype), x[:, turned:]], 1)


def expected(call, dtype):
    """Return the result and the new keys."""
    results, new_keys = [], []
    for row, position in enumerate(call.positions.tolist()):
        new_keys.append(prepared(call, call.k[row], call.k_norm, position, dtype))
        past = slice(max(position + 1 - call.window, 0) if call.window else 0, position)
        keys = torch.cat([call.keys[row, :, past].to(dtype), new_keys[-1][:, None]], 1)
        values = torch.cat([call.values[row, :, past], call.v[row, :, None]], 1)
        q = prepared(call, call.q[row], call.q_norm, position, dtype)
        results.append(reference.attention(q, keys, values, call.scale, call.softcap, dtype))
    return torch.stack(results), torch.stack(new_keys)


def check(call):
    exact, plain = expected(call, torch.float64), expected(call, call.q.dtype)
    keys, values, rows = call.keys.clone(), call.values.clone(), torch.arange(len(call.q))
    if call.q.is_cuda:
        torch.cuda.synchronize()  # it reads the cache early
    found = api.decode(call)
    assert_accurate(found, exact[0], plain[0])
    assert_accurate(call.keys[rows, :, call.positions], exact[1], plain[1])
    keys[rows, :, call.positions], values[rows, :, call.positions] = call.keys[rows, :, call.positions], call.v
    torch.testing.assert_close((call.keys, call.values), (keys, values), rtol=0, atol=0, equal_nan=True)
    assert not call.counters.any()
    assert torch.equal(found, api.decode(call))


@given(
    positions=st.lists(st.sampled_from([0, 1, 15, 16, 63, 64, 127, 128, 200, 300]), min_size=1, max_size=2),
    key_heads=st.integers(1, 2),
    group=st.sampled_from([1, 4, 7]),
    dim=st.sampled_from([96, 128]),
    pairs=st.sampled_from([0, 20, 48]),
    norms=st.booleans(),
    window=st.sampled_from([0, 1, 9, 150]),
    softcap=st.sampled_from([0.0, 1.5]),
)
def test_each_operand_on_its_own(device, positions, key_heads, group, dim, pairs, norms, window, softcap):
    torch.manual_seed(0)
    check(make(device, positions, key_heads, group, dim, pairs=pairs, norms=norms, window=window, softcap=softcap))


@pytest.mark.parametrize(("positions", "group"), [([256], 1), ([1500], 1), ([700, 3], 1), ([900], 3)])
def test_the_keys_are_split(device, positions, group):
    check(make(device, positions, 1, group, 128, pairs=64))


def test_more_splits_than_are_merged_at_once(device, monkeypatch):
    monkeypatch.setattr(routes, "splits", lambda gpu, tiles: 19)
    check(make(device, [1100], 1, 1, 128, pairs=64))


@pytest.mark.parametrize("name", ["cos", "sin"])
def test_the_tables_have_their_own_dtypes(device, name):
    call = make(device, [9], 1, 1, 128, pairs=64)
    check(call._replace(**{name: torch.rand(12, 64, device=device)}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("dim", [8, 16, 64, 256])
def test_dtypes_and_head_sizes(device, dim, dtype):
    if (dim, dtype) not in ((16, torch.float32), (256, torch.float16)):
        skip_if_emulated(device)
    check(make(device, [600, 5], 1, 2, dim, dtype, pairs=dim // 2, norms=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("positions", "group"), [([40_000], 4), ([1000 + i for i in range(40)], 4), ([3000] * 3, 1)])
def test_a_model_s_sizes(positions, group):
    check(make(torch.device("cuda"), positions, 8, group, 128, pairs=64))


@pytest.mark.parametrize(
    ("field", "change", "words"),
    [
        ("q", lambda x: x[:, :3], "same number of query heads"),
        ("k", lambda x: x.float(), "k has dtype"),
        ("values", lambda x: x.mT.contiguous().mT, "contiguous"),
        ("positions", lambda x: x.int(), "positions has dtype"),
        ("cos", lambda x: x[1:], "cos has shape"),
    ],
)
def test_bad_input(field, change, words):
    call = make(torch.device("cpu"), [3], 2, 2, 16, pairs=8)
    with pytest.raises((TypeError, ValueError), match=words):
        api.decode(call._replace(**{field: change(getattr(call, field))}))
