"""Attention in bands, merged by log-sum-exp, against one softmax in float64."""

import pytest
import torch

from ridgeline.models.evo2 import sdpa
from tests.common import assert_accurate


def scores(q, k, is_causal):
    found = q @ k.mT * q.shape[3] ** -0.5
    is_later = torch.ones_like(found[0, 0], dtype=torch.bool).triu(k.shape[2] - q.shape[2] + 1)
    return found.masked_fill(is_later & is_causal, -torch.inf)


def plain(q, k, v, is_causal=True):
    found = scores(q, k, is_causal)
    return found.softmax(3) @ v, found.logsumexp(3, keepdim=True)


@pytest.mark.parametrize(("queries", "keys", "band"), [(20, 20, 7), (20, 31, 64), (9, 30, 4)])
def test_bands_merge(monkeypatch, queries, keys, band):
    monkeypatch.setattr(sdpa, "_with_log_sum_exp", plain)
    q, (k, v) = 9 * torch.randn(2, 3, queries, 8), torch.randn(2, 2, 3, keys, 8)
    assert_accurate(sdpa._in_bands(q, k, v, band), plain(q.double(), k.double(), v.double())[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "queries", "keys"), [(1, 4096, 4096), (1, 3001, 3001), (3, 1024, 3072), (1, 2500, 2507)]
)
def test_cudnn_in_bands(monkeypatch, rows, queries, keys):
    bands, in_bands = [], sdpa._in_bands
    monkeypatch.setattr(sdpa, "_in_bands", lambda *given: bands.append(given[3]) or in_bands(*given))
    monkeypatch.setattr(sdpa, "_LONG", 2000)
    monkeypatch.setattr(sdpa, "_BAND_QUERIES_AN_SM", 1000 // torch.cuda.get_device_properties(0).multi_processor_count)
    q, k, v = (2 * torch.randn(rows, keys, 6, 128, device="cuda").bfloat16()).chunk(3, 2)
    found, heads = sdpa.attend(q[:, -queries:], k, v), [x.transpose(1, 2) for x in (q[:, -queries:], k, v)]
    assert bands
    assert_accurate(found.transpose(1, 2), plain(*(x.double() for x in heads))[0], plain(*heads)[0])
