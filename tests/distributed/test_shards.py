"""Context parallelism on any shards, with threads for ranks, so that the emulated kernels can take part."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ridgeline
from ridgeline.distributed import context_parallel
from ridgeline.distributed.ranks import Ranks
from tests.conftest import back_end
from tests.distributed.common import FUNCTIONS, MIXERS, Problem, assert_all_accurate


class Thread(Ranks):
    """Only one rank runs at a time, and gives way in a collective."""

    def __init__(self, rank, size, board, barrier, turn):
        self.rank, self.size, self.board, self.barrier, self.turn, self.sent = rank, size, board, barrier, turn, []

    def _meet(self):
        self.turn.release()
        try:
            self.barrier.wait(timeout=120)
        finally:
            self.turn.acquire()

    def gather(self, own):
        self.board[self.rank] = own.detach()
        self.sent.append(own.nbytes)
        self._meet()
        gathered = torch.stack(self.board)
        self._meet()
        return gathered

    def add_up(self, stacked):
        return self.gather(stacked).sum(0)[self.rank]


def on_threads(problem):
    size = len(problem.lengths)
    shared = ([None] * size, threading.Barrier(size), threading.Lock())
    ranks = [Thread(rank, size, *shared) for rank in range(size)]

    def main(own):
        with own.turn:
            try:
                return problem.on_rank(own.rank, own)
            except Exception:
                own.barrier.abort()
                raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(main, own) for own in ranks]
    futures_by_blame = sorted(
        futures, key=lambda f: f.exception() is None or isinstance(f.exception(), threading.BrokenBarrierError)
    )
    futures_by_blame[0].result()
    return [future.result() for future in futures], ranks


@pytest.fixture(params=["portable", "emulated"])
def device(request, monkeypatch, nan_filled):
    """On a GPU all backward passes share one thread."""
    return back_end(request.param, monkeypatch)


# The Mamba mixers only call two functions, on further variants that would each take seconds to build. In float32 `ssd`
# has no kernel.
ONLY_PORTABLE = [("emulated", name) for name in ("mamba", "mamba2", "ssd")]


@pytest.mark.parametrize(
    ("device", "name"),
    [case for case in product(("portable", "emulated"), FUNCTIONS + MIXERS) if case not in ONLY_PORTABLE],
    indirect=["device"],
)
@settings(max_examples=max(settings().max_examples // 4, 1))
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 5, 70, 130, 300]), min_size=1, max_size=4),
    has_state=st.booleans(),
    has_mask=st.booleans(),
)
def test_any_shards_equal_one_process(device, name, lengths, has_state, has_mask):
    torch.manual_seed(0)
    problem = Problem(name, lengths, device, has_state=has_state, has_mask=has_mask and name in FUNCTIONS)
    (expected, shared), (found, _) = problem.in_one_process(), on_threads(problem)
    for (own, _), right in zip(found, expected, strict=True):
        assert_all_accurate(own, right, name)
    assert_all_accurate(map(sum, zip(*(parts for _, parts in found), strict=True)), shared, name)


@pytest.mark.parametrize("name", ["hyena_modal", "selective_scan", "modal16"])
def test_the_aggregates_of_long_shards_are_found_in_parts(device, name):
    problem = Problem(name, [4200, 2100, 2100], device, channels=2)
    for (own, _), right in zip(on_threads(problem)[0], problem.in_one_process()[0], strict=True):
        assert_all_accurate(own, right, name)


@pytest.mark.parametrize(
    ("name", "values"),
    [("hyena_fir", 127 * 9), ("causal_conv1d", 3 * 9), ("hyena_modal", 8 * 17), ("selective_scan", 8 * 17)],
)
def test_traffic_does_not_grow_with_length(name, values):
    for lengths in ([3, 0, 9], [700, 200, 500]):
        for rank in on_threads(Problem(name, lengths, "cpu"))[1]:
            backward = 3 if name in ("hyena_fir", "causal_conv1d") else 1  # a part for each rank
            assert rank.sent == [4 * values, 4 * values * backward]


def alone():
    return Thread(0, 1, [None], threading.Barrier(1), threading.Semaphore())


def test_a_model_is_changed_and_restored():
    model = torch.nn.Sequential(ridgeline.nn.HyenaMixer(4, taps=3), ridgeline.nn.MambaMixer(4))
    keys, x = list(model.state_dict()), torch.randn(1, 5, 12)
    report = context_parallel(model, alone())
    assert report.replaced == {"0": "HyenaMixer on shard 1 of 1", "1": "MambaMixer on shard 1 of 1"}
    assert list(model.state_dict()) == keys
    twin = copy.deepcopy(model)
    assert twin[0].forward.module is twin[0]
    with pytest.raises(TypeError, match="save the state_dict"):
        pickle.dumps(model)
    with pytest.raises(ValueError, match="cu_seqlens was given"):
        model[0](x, cu_seqlens=torch.tensor([0, 5]))
    assert len(ridgeline.restore(model).restored) == 2
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), twin(x))


def test_bad_input_is_refused_before_any_exchange():
    x, ranks = torch.ones(1, 4, 5), alone()
    with pytest.raises(ValueError, match="taps has 3 groups"):
        ridgeline.distributed.hyena_fir(x, x, x, torch.ones(3, 2), group=ranks)
    assert not ranks.sent
    with pytest.raises(RuntimeError, match="there is no process group"):
        ridgeline.distributed.causal_conv1d(x, torch.ones(4, 2))
    with pytest.raises(ValueError, match="no HyenaMixer, MambaMixer or Mamba2Mixer"):
        context_parallel(torch.nn.Linear(1, 1), ranks)

    class Other(ridgeline.nn.MambaMixer):
        def forward(self, x):
            return x

    model = torch.nn.Sequential(ridgeline.nn.MambaMixer(4), Other(4))
    with pytest.raises(ValueError, match="1 has a forward of its own"):
        context_parallel(model, ranks)
    assert not ridgeline.restore(model).restored


@pytest.mark.parametrize("name", ["hyena_fir", "hyena_modal"])
def test_second_derivatives_raise(name):
    inputs = Problem(name, [5], "cpu").inputs
    y = getattr(ridgeline.distributed, name)(**inputs | {"x1": inputs["x1"].requires_grad_()}, group=alone())
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(y.sum(), inputs["x1"], create_graph=True)


@pytest.mark.parametrize(("name", "rates"), [("hyena_modal", "log_poles"), ("selective_scan", "A")])
def test_states_that_forget_at_once(device, name, rates):
    problem = Problem(name, [70, 0, 5, 130], device)
    problem.inputs[rates][:, ::3] = -torch.inf
    for (own, _), right in zip(on_threads(problem)[0], problem.in_one_process()[0], strict=True):
        assert_all_accurate(own, right, name)
