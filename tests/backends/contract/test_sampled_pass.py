"""What only a sampled table has: draws to count, repeated samples, and a pass that only reads."""

import copy
import math

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext._backends import BACKENDS
from softtarget_ext._operands import Batch, Outputs, TableRows, Updates, gradient_dtype
from softtarget_ext._ops.loss import allocate_updates
from softtarget_ext.functional import sampled_soft_target_cross_entropy
from tests.support.backends import backends_that_raise_index_error
from tests.support.batches import (
    CLASSES,
    FLOAT_TYPES,
    class_weights,
    loss_and_gradient,
    offset_copy,
    random_rows,
)
from tests.support.comparison import Comparison, assert_gradient, assert_loss
from tests.support.fences import Fenced
from tests.support.operators import rule_of
from tests.support.tables import (
    DRAWS,
    assert_identical,
    assert_same_table,
    filled_criterion,
    table_unchanged,
)

# Every row of an odd width starts at another alignment.
each_width = pytest.mark.parametrize(
    ("classes", "dtype"),
    [(CLASSES, torch.float32), (1001, torch.bfloat16), (50_257, torch.bfloat16)],
)


@pytest.mark.parametrize("classes", [3, 1000])
@pytest.mark.parametrize("draws", [1, 16, 17, 33, 256])
def test_draw_counts(backend, draws, classes):
    options = {"weight": class_weights(classes), "weighs_by_confidence": True, "update_every": 1}
    comparison = Comparison(backend, num_classes=classes, draws=draws, **options).filled()
    for _ in range(2):  # the second step reads what the first has drawn
        comparison.step(random_rows([4, 2, 5], classes))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_a_gradient_that_nearly_cancels_is_rounded_once(backend, dtype):
    # The label and every draw are the confident class, so p - t is far below 16-bit precision of p.
    comparison = Comparison(backend, draws=DRAWS).filled()
    comparison.criterion.drawn.fill_(7)
    comparison.adopt_table()
    rows = random_rows([3, 4], dtype=dtype)._replace(target=torch.tensor([7, 7]))
    rows.logits[:], rows.logits[:, 7] = 0, 8
    comparison.step(rows)


def test_only_the_first_sound_row_of_a_sample_is_recorded(backend):
    options = {"burn_in": 0, "update_every": 1, "beta": 0.0, "draws": DRAWS, "reduction": "none"}
    comparison = Comparison(backend, **options)
    rows = random_rows([3] * 5 + [1])
    rows.logits[:] = 50 * torch.eye(CLASSES)[:6]
    rows.target[0], rows.logits[1, 0] = -100, math.nan
    comparison.step(rows)
    assert comparison.criterion.visits.tolist() == [0, 1, 0, 1, 0, 0]
    assert comparison.criterion.drawn[[3, 1]].tolist() == [[2] * DRAWS, [5] * DRAWS]


def test_many_repeats_far_apart(backend):
    comparison = Comparison(backend, num_samples=40, draws=DRAWS, update_every=1).filled()
    rows = random_rows(torch.randint(40, (600,)))
    rows.target[:590:3] = -100
    comparison.step(rows)


def test_a_visit_between_updates_keeps_the_draws_as_they_are(backend):
    criterion = filled_criterion(draws=DRAWS, backend=backend.name, device=backend.device)
    before = criterion.drawn.clone()
    criterion(*random_rows([0, 1, 3, 5]).to(backend.device))
    assert_identical(criterion.drawn, before)
    assert criterion.visits.tolist() == [1, 2, 2, 4, 4, 6]


def test_a_target_of_zeros_that_starts_an_average_draws_from_the_prediction(backend):
    options = {"init": "label", "beta": 1.0, "burn_in": 0, "backend": backend.name}
    criterion = SoftTargetLoss(1, CLASSES, draws=DRAWS, device=backend.device, **options)
    logits = torch.eye(CLASSES, device=backend.device)[4:5].log()
    assert criterion(logits, torch.zeros_like(logits), [0]) == 0
    assert criterion.drawn.tolist() == [[4] * DRAWS]


@each_width
@pytest.mark.parametrize("init", ["prediction", "label"])
def test_the_draws_do_not_depend_on_the_batch_or_the_address(backend, classes, dtype, init):
    options = {"update_every": 1, "init": init, "label_smoothing": 0.3, "beta": 0.3}
    whole = filled_criterion(
        classes, draws=64, backend=backend.name, device=backend.device, **options
    )
    cut = copy.deepcopy(whole)
    rows = random_rows([4, 2, 3, 5], classes, dtype=dtype).to(backend.device)
    whole.reduction = cut.reduction = "none"
    losses = whole(*rows)
    for row in reversed(range(4)):
        alone = cut(*(offset_copy(tensor) for tensor in rows.take(slice(row, row + 1))))
        assert_identical(alone[0], losses[row])
    assert_same_table(cut, whole)


def test_any_number_of_threads_gives_the_same_bits(backend, set_threads):
    start = filled_criterion(4099, draws=DRAWS, backend=backend.name, device=backend.device)
    rows = random_rows(torch.randint(6, (20,)), 4099).to(backend.device)
    results = []
    for threads in (1, 4):
        set_threads(threads)
        criterion = copy.deepcopy(start)
        results.append((*loss_and_gradient(criterion, *rows), criterion.drawn, criterion.visits))
    assert_identical(*results)


def test_the_functional_form_is_one_call_of_the_module(backend):
    criterion = filled_criterion(draws=DRAWS, backend=backend.name, device=backend.device)
    drawn, visits = offset_copy(criterion.drawn), offset_copy(criterion.visits)
    rows = random_rows([4, 2, 4, 0]).to(backend.device)

    def function(*batch):
        return sampled_soft_target_cross_entropy(*batch, drawn, visits, backend=backend.name)

    assert_identical(loss_and_gradient(function, *rows), loss_and_gradient(criterion, *rows))
    assert_identical((drawn, visits), (criterion.drawn, criterion.visits))


@pytest.mark.parametrize(
    ("classes", "dtype", "in_place"),
    [
        *((CLASSES, dtype, False) for dtype in FLOAT_TYPES),
        (CLASSES, torch.float32, True),
        (1001, torch.bfloat16, True),
        (21_841, torch.float32, True),
        (131_073, torch.bfloat16, True),
    ],
)
def test_a_pass_over_gathered_rows_writes_its_outputs_and_nothing_else(
    backend, classes, dtype, in_place
):
    options = {"burn_in": 0, "update_every": 1, "draws": DRAWS, "reduction": "none"}
    comparison = Comparison(backend, num_classes=classes, **options).filled()
    criterion, kernels = comparison.criterion, BACKENDS[backend.name]
    rows = random_rows([5, 0, 2], classes, dtype=dtype)
    seeds = rows.index.to(backend.device)

    fenced = Fenced(backend.device)
    drawn, visits = fenced.copy(criterion.drawn[seeds]), fenced.copy(criterion.visits[seeds])
    gathered = TableRows(drawn, visits, None, fenced.copy(torch.arange(3)))
    batch = Batch(*map(fenced.copy, rows))
    gradient = batch.logits if in_place else fenced.empty([3, classes], gradient_dtype(rows.logits))
    outputs = Outputs(fenced.empty([3], dtype), gradient, fenced.empty([2, 3], torch.float32))
    updates = Updates(*(fenced.empty(shape, torch.int32) for shape in ([3, DRAWS], [3], [3])))
    kernels.sampled_pass(batch, gathered, rule_of(criterion), updates, outputs)

    fenced.assert_written_inside_only()
    assert_identical(gathered[:2], (criterion.drawn[seeds], criterion.visits[seeds]))
    expected = comparison.rule(*rows)
    assert_loss(outputs.loss, expected)
    assert_gradient(outputs.gradient, expected)
    criterion(*rows.to(backend.device))
    assert_identical(updates[:2], (criterion.drawn[seeds], criterion.visits[seeds]))
    assert updates.labels.tolist() == rows.target.tolist()


@backends_that_raise_index_error
@pytest.mark.parametrize("call", ["record", "read", "observe"])
@pytest.mark.parametrize(
    ("field", "value"), [("drawn", CLASSES), ("drawn", -1), ("drawn", 2**31 - 1), ("visits", -1)]
)
def test_a_damaged_table_is_refused_before_anything_is_written(backend, field, value, call):
    criterion = filled_criterion(draws=DRAWS, backend=backend.name, device=backend.device)
    getattr(criterion, field).view(6, -1)[5, -1] = value
    logits, target, index = random_rows([4, 2, 5]).to(backend.device)
    with table_unchanged(criterion), pytest.raises(IndexError, match="damaged: sample 5"):
        criterion.observe(logits, index) if call == "observe" else criterion(
            logits, target, index, record=call == "record"
        )


@backends_that_raise_index_error
def test_a_damaged_row_is_named_by_its_sample_and_not_its_position(backend):
    criterion = filled_criterion(draws=DRAWS, device=backend.device)
    criterion.drawn[5, 0] = CLASSES
    logits, target, positions = random_rows([4, 2, 5]).to(backend.device)
    target[0] = -100
    rows = TableRows(criterion.drawn, criterion.visits, None, positions)
    batch = Batch(logits, target, torch.tensor([70, 80, 2**40], device=backend.device))
    updates = allocate_updates(rows)
    with pytest.raises(IndexError, match=f"damaged: sample {2**40} has"):
        BACKENDS[backend.name].sampled_pass(batch, rows, rule_of(criterion), updates, None)


def test_the_draws_of_a_sample_with_no_average_are_never_read(backend):
    comparison = Comparison(backend, draws=DRAWS, burn_in=0).filled()
    comparison.criterion.drawn[0] = 2**31 - 1
    comparison.step(random_rows([0, 4]))
