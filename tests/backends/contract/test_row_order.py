"""Rows act as if taken one after another, however they are batched, threaded or placed."""

import copy

import pytest
import torch

from softtarget_ext.functional import soft_target_cross_entropy
from tests.support.batches import (
    CLASSES,
    class_weights,
    loss_and_gradient,
    offset_copy,
    random_rows,
)
from tests.support.comparison import Comparison
from tests.support.tables import assert_identical, assert_same_table, filled_criterion

LAYOUTS = [
    (CLASSES, torch.float32),  # many rows to a block
    (131, torch.bfloat16),  # each row starts at another alignment
    (1000, torch.float32),  # packs of 4, which an offset view cannot load whole
    (16_385, torch.float32),  # chunks
]
each_layout = pytest.mark.parametrize(("classes", "dtype"), LAYOUTS)


def test_one_sample_goes_through_the_whole_schedule_in_one_batch(backend):
    comparison = Comparison(backend, reduction="none")
    comparison.step(random_rows([3] * 8))
    assert comparison.criterion.visits.tolist() == [0, 0, 0, 8, 0, 0]


def padded_rows_across_tiles():
    """Three link tiles of 256 rows, with repeats inside tiles, across their edges and over one."""
    samples = {0: 4, 255: 4, 256: 4, 511: 4, 512: 4, 7: 2, 519: 2, 300: 5, 301: 5, 40: 5, 100: 0}
    index, kept = torch.randint(6, (520,)), list(samples)
    index[kept] = torch.tensor(list(samples.values()))
    rows = random_rows(index)
    padding = torch.ones(520, dtype=torch.bool).index_fill(0, torch.tensor(kept), False)
    rows.target[padding] = -100
    return rows


def test_repeats_far_apart_among_padding(backend):
    Comparison(backend, update_every=1).filled().step(padded_rows_across_tiles())


def test_repeats_among_many_samples(backend):
    # Enough distinct samples to collide in the hash sets that link rows.
    comparison = Comparison(backend, num_samples=50_000, update_every=1).filled()
    index = torch.randperm(50_000)[:200].repeat(2)[torch.randperm(400)[:270]]
    comparison.step(random_rows(index))


def test_ignored_rows_are_left_out_of_a_chain_of_repeats(backend):
    comparison = Comparison(backend, update_every=1).filled()
    rows = random_rows([4, 2, 4, 4, 0, 2, -1, 4])
    rows.target[[2, 6]] = -100
    comparison.step(rows)
    comparison.observe(random_rows([1, 5, 1, 1]))


@each_layout
def test_the_table_does_not_depend_on_how_a_stream_is_cut(backend, classes, dtype):
    whole = filled_criterion(classes, backend=backend.name, device=backend.device, update_every=1)
    cut = copy.deepcopy(whole)
    rows = random_rows([4, 2, 4, 1, 2], classes, dtype=dtype).to(backend.device)
    whole(*rows)
    for part in (slice(0, 1), slice(1, 3), slice(3, 5)):
        cut(*(tensor.clone() for tensor in rows.take(part)))
    assert_same_table(cut, whole)


def test_observations_do_not_depend_on_how_a_stream_is_cut(backend):
    whole = filled_criterion(CLASSES, backend=backend.name, device=backend.device)
    cut = copy.deepcopy(whole)
    logits, _, index = random_rows([4, 0, 4, 0, 0]).to(backend.device)
    whole.observe(logits, index)
    for row in range(len(index)):
        cut.observe(logits[row], index[row])
    assert_same_table(cut, whole)


@each_layout
def test_offset_views_give_the_same_bits(backend, classes, dtype):
    start = filled_criterion(classes, backend=backend.name, device=backend.device)
    samples = [4, 2, 0, 1, 3, 5] * 3  # enough rows that another order of sums shows in some
    rows = random_rows(samples, classes, dtype=dtype, probabilities=True).to(backend.device)
    weight = class_weights(classes).to(backend.device)

    def run(place):
        ema, visits = place(start.ema), place(start.visits)

        def criterion(*batch):
            options = {"weight": place(weight), "backend": backend.name}
            return soft_target_cross_entropy(*batch, ema, visits, **options)

        return loss_and_gradient(criterion, *map(place, rows)), ema, visits

    (offset_outputs, *offset_table), (outputs, *table) = run(offset_copy), run(torch.clone)
    assert_identical(offset_table, table)
    torch.testing.assert_close(offset_outputs, outputs)


def test_any_number_of_threads_and_any_run_give_the_same_bits(backend, set_threads):
    # At 4099 classes, 4 rows are the CPU kernel's grain, and 16 are backward's.
    start = filled_criterion(4099, backend=backend.name, device=backend.device, update_every=1)
    rows = random_rows(torch.randint(6, (20,)), 4099).to(backend.device)
    rows.target[3] = -100
    results = []
    for threads in (1, 4):
        set_threads(threads)
        criterion = copy.deepcopy(start)
        # A third of the loss, so that backward has to scale the rows.
        outputs = loss_and_gradient(lambda *batch, run=criterion: run(*batch) / 3, *rows)
        results.append((*outputs, criterion.ema, criterion.visits))
    assert_identical(*results)
