"""The windows of a run, and the loss and the gradients of a step."""

from collections import Counter
from itertools import chain, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ridgeline.models import Evo2, Training
from ridgeline.models.evo2.training import trainer as trainers
from ridgeline.models.evo2.training.data import Data, Window
from ridgeline.models.evo2.training.parallel import Team
from ridgeline.models.evo2.training.trainable import AllWeights
from ridgeline.models.evo2.training.trainer import Trainer
from tests.models import arc
from tests.models.test_jobs import FEWER
from tests.models.test_model import assert_near


def data_of(folder, records, **options):
    (path := folder / "in.fa").write_text("".join(f">{i}\n{bases}\n" for i, bases in enumerate(records)))
    return Data(path, None, Training(**options))


@given(
    lengths=st.lists(st.integers(8, 90), min_size=2, max_size=9),
    length=st.integers(2, 50),
    both=st.booleans(),
    seed=st.integers(0, 9),
)
def test_an_epoch_covers_what_is_not_held_out(tmp_path, lengths, length, both, seed):
    records = [arc.dna(size, i) for i, size in enumerate(lengths)]
    data = data_of(
        tmp_path,
        [*records, records[0].lower()],
        length=length,
        batch_size=1,
        both_strands=both,
        held_out=0.3,
        seed=seed,
    )
    batches, held = list(data.batches()), {window.record.upper() for window in data.validation}
    assert all(0 < sum(window.length for window in batch) <= length for batch in batches)
    assert held and not held & {window.record.upper() for window in chain(*batches)}
    covered = Counter(
        (each.record, each.is_reverse, i) for each in chain(*batches) for i in range(each.start, each.stop)
    )
    assert set(covered.values()) == {1}
    if len(data.validation) < 64:  # or it may not show all that is held out
        trained = [each for each in map(str.encode, [*records, records[0].lower()]) if each.upper() not in held]
        for record, is_reverse in product(trained, {False, both}):  # a last base may be a window with no term
            assert all(covered.pop((record, is_reverse, i)) for i in range(len(record) - 1))
        assert all(
            i == len(record) - 1 and record in trained and is_reverse <= both for record, is_reverse, i in covered
        )


def test_cuts_fall_anew_in_each_epoch(tmp_path):
    data = data_of(tmp_path, [arc.dna(1000)], length=100, epochs=5, both_strands=False)
    assert len({window.start % 100 for window in chain(*data.batches())}) > 3
    assert Window(b"AAcGN", 1, 5, True).bases() == b"NCgT"


def test_a_single_record_holds_out_its_end(tmp_path):
    data = data_of(tmp_path, [record := arc.dna(100)], both_strands=False, held_out=0.2, epochs=3, batch_size=2)
    assert [window.bases().decode() for window in data.validation] == [record[80:]]
    assert [[window.bases().decode() for window in batch] for batch in data.batches()] == [[record[:80]] * 2] * 2


@FEWER
@given(
    records=st.lists(st.text("ACGTacgtNn", min_size=1, max_size=40), min_size=1, max_size=4),
    repeat_weight=st.sampled_from([0, 0.1, 1]),
    chunk_size=st.sampled_from([None, 30]),
    checkpointing=st.booleans(),
)
def test_a_step_has_the_gradient_of_each_window_alone(load, records, repeat_weight, chunk_size, checkpointing):
    windows = [Window(f"AC{each}GT".encode(), 1, len(each) + 4, i % 2 == 1) for i, each in enumerate(records)]
    windows.append(Window(b"ACGT", 0, 4))
    model, plain, options = load(), load().requires_grad_(True), Training(method="full", repeat_weight=repeat_weight)
    total = weights = 0
    for window in windows:
        row = torch.tensor(list(window.bases().upper()), device=plain.device)
        terms = plain(row[None])[0, :-1].log_softmax(1)[range(len(row) - 1), row[1:]]
        for term, base in zip(terms, window.bases().decode()[1:], strict=True):
            weight = 1 if base in "ACGT" else repeat_weight if base in "acgt" else 0
            total, weights = total - weight * term, weights + weight
    (total / weights).backward()
    trainer = Trainer(model.requires_grad_(True), options, Team(model.device), torch.float32, chunk_size, checkpointing)
    assert trainer.validate(windows) == pytest.approx(float(total.detach() / weights), rel=1e-4)
    loss, norm = trainer.step(windows, 0)
    assert loss == pytest.approx(float(total.detach() / weights), rel=1e-4)
    for own, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_near(own.grad * max(norm, 1), theirs.grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_needs_fp8_starts_from_the_function_that_scores(load, dtype):
    scoring, model = load(dtype, use_fp8_input_projections=True), load(use_fp8_input_projections=True)
    AllWeights(model, dtype)
    trainer, sequence = Trainer(model, Training(method="full"), Team(model.device), dtype), arc.dna(200)
    loss, _ = trainer.step([Window(sequence.encode(), 0, 200)], 0)
    assert loss == pytest.approx(-float(scoring.score([sequence])), rel=1e-5 if dtype == torch.float32 else 1e-3)
    assert model.embedding_layer.weight.grad is None


def test_fp8_projections_pass_gradients_straight_through(load):
    layer = load(use_fp8_input_projections=True).blocks[1].projections
    layer.master = torch.nn.Parameter(1.01 * (rounded := layer.dense(torch.float32)))
    x, dy = torch.randn(2, 16, arc.WIDTH).to(rounded).requires_grad_(), torch.randn(2, 16, 3 * arc.WIDTH).to(rounded)
    dx, dweight = torch.autograd.grad(layer(x), (x, layer.master), dy)
    assert_near(dx, dy @ rounded)
    assert_near(dweight, dy.flatten(0, 1).T @ x.flatten(0, 1).detach())


def test_poles_stay_stable_at_any_learning_rate(real_device, tmp_path):
    model = Evo2.random("tiny", device=real_device, dtype=torch.float32)
    model.blocks[2].filter.log_poles[0, :2] = torch.tensor([0, -torch.inf])
    start, trainable = model.blocks[2].filter.log_poles.detach().clone(), AllWeights(model, torch.float32)
    trainer = Trainer(model, Training(method="full"), Team(model.device), torch.float32)
    assert all(map(torch.isfinite, torch.tensor(trainer.step([Window(arc.dna(99).encode(), 0, 99)], 0.5))))
    trainable.write(tmp_path, True)
    poles = Evo2.from_pretrained(tmp_path, device=real_device).blocks[2].filter.log_poles
    assert (poles <= 0).all() and 1.1 < (poles[1:] / start[1:]).max() < 1.7


def test_blocks_are_recomputed_as_memory_demands():
    found = [trainers.recomputed_blocks(32, 2**26, gib * 2**30) for gib in (1, 5, 20, 45, 100)]
    assert found == [32, 32, 18, 0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "qlora"},
        {"rank": 0},
        {"rank": 4, "method": "full"},
        {"steps": 1, "epochs": 1},
        {"length": 1},
        {"learning_rate": 0},
        {"repeat_weight": 2},
        {"held_out": 1},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Training(**options)
