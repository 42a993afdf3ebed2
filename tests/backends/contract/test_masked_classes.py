"""A class far below its row's largest logit has no share in the average's part of the target."""

import copy
import math

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext._backends import BACKENDS
from softtarget_ext._operands import Batch, Outputs, TableRows, Updates
from tests.support.batches import CLASSES, class_weights, loss_and_gradient, random_rows
from tests.support.comparison import Comparison, assert_gradient, assert_loss
from tests.support.operators import rule_of
from tests.support.tables import DRAWS, assert_identical, assert_same_table, stored_of

LONG_ROW = 16_385  # more than one chunk on a GPU
# The first average is the smoothed label, so it has mass at every class.
FROM_LABEL = {"init": "label", "label_smoothing": 0.2}


def with_masks(rows, value):
    """Masks about half of each row's classes, but not its label."""
    is_masked = torch.rand(rows.logits.shape) < 0.5
    labels = rows.target.argmax(1) if rows.target.is_floating_point() else rows.target
    is_masked[torch.arange(len(labels)), labels] = False
    return rows._replace(logits=rows.logits.masked_fill(is_masked, value))


@pytest.mark.parametrize(
    ("classes", "dtype", "value"),
    [
        (CLASSES, torch.float32, -math.inf),
        (CLASSES, torch.float32, torch.finfo(torch.float32).min),
        (CLASSES, torch.float16, -1e4),
        (300, torch.bfloat16, -1e9),
        (1001, torch.bfloat16, -math.inf),
        (LONG_ROW, torch.float32, -1e9),
        (60_004, torch.bfloat16, -math.inf),  # longer than a GPU's shared memory
    ],
)
def test_masking_classes_that_have_mass(compare, classes, dtype, value):
    comparison = compare(num_classes=classes, reduction="none").filled()
    rows = random_rows([4, 3, 2, 0, 4], classes, dtype=dtype)
    loss, gradient = comparison.step(masked := with_masks(rows, value))
    assert loss.max() < 100
    assert not gradient[masked.logits == value].any()


@pytest.mark.parametrize("record", [True, False], ids=["record", "read"])
@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "soft"])
@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (CLASSES, {"lagged": True}),
        (CLASSES, FROM_LABEL),
        (CLASSES, {"init": "label", "gamma": 1.0, "weighs_by_confidence": True}),
        (1000, {**FROM_LABEL, "lagged": True, "weight": class_weights(1000)}),
        (30_001, {**FROM_LABEL, "weighs_by_confidence": True}),
    ],
    ids=["lagged", "from-label", "confidence", "all", "long"],
)
def test_masking_under_each_option(compare, classes, options, probabilities, record):
    comparison = compare(num_classes=classes, reduction="none", **options).filled()
    rows = random_rows([4, 2, 3, 1], classes, probabilities=probabilities)
    comparison.step(with_masks(rows, -2000), record=record)


@pytest.mark.parametrize("classes", [CLASSES, LONG_ROW])
@pytest.mark.parametrize("largest", [0.0, 4096.0, -4096.0])
def test_the_gap_is_1000_below_the_largest_logit_wherever_that_is(compare, classes, largest):
    comparison = compare(num_classes=classes, gamma=1.0, lagged=True, reduction="none").filled()
    criterion, last = comparison.criterion, classes - 1
    if criterion.draws is None:
        criterion.ema[3:] = 0
        criterion.ema[3:, 1] = 1
    else:
        criterion.drawn[3:] = 1
    comparison.adopt_table()
    rows = random_rows([3, 4, 5], classes)
    # A kernel that meets the largest logit late must not judge by the largest so far.
    rows.logits[:], rows.logits[:, 1] = largest - 990, largest - 1000.5
    rows.logits[0, 0] = rows.logits[1:, last] = largest
    rows.logits[2, 1] = largest - 1000
    loss, _ = comparison.step(rows)
    assert loss.tolist() == [0, 0, 1000]


@pytest.mark.parametrize("sample", [0, 2, 4], ids=["burn-in", "first-average", "with-average"])
def test_a_masked_label_costs_what_it_does_in_cross_entropy(compare, sample):
    comparison = compare(init="label", reduction="none").filled()
    rows = random_rows([sample, sample + 1])
    rows.logits[0, rows.target[0]], rows.logits[1, rows.target[1]] = -1e4, -math.inf
    loss, gradient = comparison.step(rows)
    assert loss[0].item() == pytest.approx(5000 if sample else 10_000, rel=0.01)
    assert loss[1] == math.inf
    assert gradient.isfinite().all()


@pytest.mark.parametrize("classes", [CLASSES, 1000])
def test_the_masked_mass_stays_in_the_table(compare, classes):
    comparison = compare(num_classes=classes, beta=1.0, update_every=1).filled()
    before = stored_of(comparison.criterion).sort().values
    comparison.step(with_masks(random_rows([3, 4, 5], classes), -math.inf))
    assert_identical(stored_of(comparison.criterion).sort().values, before)


@pytest.mark.parametrize("classes", [CLASSES, 100])
def test_a_rows_bits_do_not_depend_on_the_masks_of_other_rows(backend, compare, classes):
    options = {"num_samples": 12, "num_classes": classes, "reduction": "none"}
    whole = compare(**options).filled().criterion
    cut = copy.deepcopy(whole)
    rows = random_rows(range(12), classes)
    rows.logits[3:9:2] = with_masks(rows, -math.inf).logits[3:9:2]
    rows = rows.to(backend.device)
    loss, gradient = loss_and_gradient(whole, *rows)
    for part in (slice(0, None, 2), slice(1, None, 2)):
        assert_identical(loss_and_gradient(cut, *rows.take(part)), (loss[part], gradient[part]))
    assert_same_table(cut, whole)


@pytest.mark.parametrize("classes", [CLASSES, 60_001])
def test_a_gradient_written_over_masked_logits(backend, classes):
    options = {"draws": DRAWS, "reduction": "none", **FROM_LABEL}
    comparison = Comparison(backend, num_classes=classes, **options).filled()
    criterion = comparison.criterion
    rows = with_masks(random_rows([2, 4], classes, dtype=torch.bfloat16), -2048)
    batch = Batch(*(tensor.to(backend.device, copy=True) for tensor in rows))
    floats, integers = batch.logits.float(), criterion.visits
    outputs = Outputs(floats.new_empty(2), batch.logits, floats.new_empty(2, 2))
    updates = Updates(integers.new_empty(2, DRAWS), integers.new_empty(2), None)
    table_rows = TableRows(criterion.drawn, criterion.visits, None, batch.samples)
    BACKENDS[backend.name].sampled_pass(batch, table_rows, rule_of(criterion), updates, outputs)
    expected = comparison.rule(*rows)
    assert_loss(outputs.loss, expected)
    assert_gradient(outputs.gradient, expected)


def test_worked_example(backend):
    criterion = SoftTargetLoss(1, 3, burn_in=0, backend=backend.name, device=backend.device)
    criterion.ema[0], criterion.visits[0] = torch.tensor([0.2, 0.4, 0.4]), 1
    logits = torch.tensor([[0, 0, -math.inf]], device=backend.device)
    labels = torch.tensor([0], device=backend.device)
    loss, gradient = loss_and_gradient(criterion, logits, labels, [0])
    # t = [0.6, 0.2, 0], whose sum is 0.8
    assert loss.item() == pytest.approx(0.8 * math.log(2))
    torch.testing.assert_close(gradient.cpu(), torch.tensor([[-0.2, 0.2, 0]]))


@pytest.mark.parametrize("classes", [CLASSES, LONG_ROW])
def test_masked_classes_without_mass_cost_nothing(compare, classes):
    comparison = compare(2, classes, burn_in=1, update_every=1)
    rows = random_rows([0, 1, 0, 1, 0, 1], classes)
    # In a long row, whole chunks are masked: the first for one sample, the last for the other.
    rows.logits[0::2, :-1] = rows.logits[1::2, 2:] = -math.inf
    rows.target[0::2], rows.target[1::2] = classes - 1, 1
    loss, _ = comparison.step(rows)
    assert loss.isfinite()


@pytest.mark.parametrize("classes", [CLASSES, 1000])
def test_masked_classes_without_mass_change_no_bit(backend, compare, classes):
    masked = compare(num_classes=classes, burn_in=0, update_every=1).criterion
    unlikely = copy.deepcopy(masked)
    for _ in range(2):
        logits, target, index = random_rows([0, 1, 0], classes).to(backend.device)
        results = []
        for criterion, value in [(masked, -math.inf), (unlikely, -900)]:
            logits[:, 4:7] = value
            results.append(loss_and_gradient(criterion, logits, target, index))
        assert_identical(*results)
    assert_same_table(masked, unlikely)


def test_a_masked_class_of_weight_zero_costs_nothing(compare):
    weight = class_weights()
    weight[1] = 0
    comparison = compare(weight=weight, label_smoothing=0.2).filled()
    rows = random_rows([0, 4])._replace(target=torch.tensor([0, 2]))
    rows.logits[:, 1] = -math.inf
    loss, _ = comparison.step(rows)
    assert loss.isfinite()
