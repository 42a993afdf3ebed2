"""``Outputs.metrics`` equal what whole logits give, and asking for them changes nothing else."""

import copy
import math

import pytest
import torch

from softtarget_ext._backends import BACKENDS
from softtarget_ext._operands import Batch, Outputs, TableRows, gradient_dtype
from tests.support.batches import CLASSES, class_weights, random_rows
from tests.support.fences import Fenced
from tests.support.metrics import assert_metrics, expected_metrics, expected_totals
from tests.support.operators import rule_of
from tests.support.tables import assert_identical, assert_same_table, each_table, filled_criterion

pytestmark = each_table
each_kind_of_target = pytest.mark.parametrize(
    ("probabilities", "has_weight"),
    [(False, False), (False, True), (True, False)],
    ids=["labels", "weighted", "probabilities"],
)


def criterion_for(backend, draws, classes=CLASSES, has_weight=False, **options):
    """Samples 3, 4 and 5 have averages."""
    weight = class_weights(classes) if has_weight else None
    options |= {"weight": weight, "label_smoothing": 0.1, "reduction": "none"}
    return filled_criterion(
        classes, draws=draws, backend=backend.name, device=backend.device, **options
    )


def metrics_of(backend, criterion, rows):
    """From a pass that reads the table. A sampled one writes its gradient over the logits."""
    fenced, count = Fenced(backend.device), len(rows.index)
    batch, kernels = (
        Batch(*(each.clone() for each in rows.to(backend.device))),
        BACKENDS[backend.name],
    )
    gradient, dtype = batch.logits, gradient_dtype(batch.logits)
    if criterion.draws is None or dtype is not gradient.dtype:
        gradient = torch.empty_like(gradient, dtype=dtype)
    loss, factors, metrics = (
        fenced.empty([*size, count], torch.float32) for size in ([], [2], [4])
    )
    outputs, rule = Outputs(loss, gradient, factors, metrics), rule_of(criterion)
    table = criterion._table.tensors._replace(label_changes=None)
    if criterion.draws is None:
        kernels.dense_pass(batch, table, rule, False, outputs)
    else:
        kernels.sampled_pass(batch, TableRows(*table[:3], batch.samples), rule, None, outputs)
    fenced.assert_written_inside_only()
    return metrics.cpu()


def with_labels(rows, labels):
    """Of probabilities, the label is the first of two largest."""
    labels = torch.tensor(labels)
    if not rows.target.is_floating_point():
        return rows._replace(target=labels)
    rows.target[:, -1] = rows.target[range(len(labels)), labels] = 1.25
    return rows


@pytest.mark.parametrize(
    ("classes", "dtype", "probabilities", "has_weight"),
    [
        (CLASSES, torch.bfloat16, False, False),
        (CLASSES, torch.float16, True, True),
        (300, torch.float32, False, False),
        (1003, torch.bfloat16, False, False),
        (1003, torch.float32, False, True),
        (8200, torch.bfloat16, True, False),  # several chunks
        (60_001, torch.bfloat16, False, False),  # longer than a GPU's shared memory
    ],
)
def test_the_argmax_is_the_first_of_a_tie(
    backend, draws, classes, dtype, probabilities, has_weight
):
    middle, last = classes // 2, classes - 1
    cases = [  # the label, and the classes that have the largest logit
        (last, [last]),
        (0, [0, last]),
        (middle, [middle, middle + 1]),
        (middle, [middle - 1, middle]),
        (last, [0, last]),
        (last, [last - 1, last]),
        (middle, [last]),
    ]
    rows = random_rows([4, 0, 2, 3, 5, 1, 4], classes, dtype=dtype, probabilities=probabilities)
    rows = with_labels(rows, [label for label, _ in cases])
    for logits, (_, largest) in zip(rows.logits, cases, strict=True):
        logits[largest] = logits.max() + 1
    criterion = criterion_for(backend, draws, classes, has_weight, check_labels=False)
    metrics = metrics_of(backend, criterion, rows)
    assert metrics[1].tolist() == [1, 1, 1, 0, 0, 0, 0]
    assert_metrics(metrics, expected_metrics(rows.logits, rows.target, rows.index > 2))


@each_kind_of_target
@pytest.mark.parametrize("classes", [CLASSES, 8200])
def test_metrics_of_special_rows(backend, draws, classes, probabilities, has_weight):
    rows = random_rows([4] * 13, classes, probabilities=probabilities)
    logits, target, _ = rows = with_labels(rows, [3] * 10 + [0, 3, 3])
    logits[0, 4:] = -math.inf  # where the average has mass
    logits[1, 4:] = torch.finfo(torch.float32).min
    logits[2, 3] = -math.inf
    logits[3, 3] = 200  # all the mass
    logits[4, [3, 5]] = math.nan  # argmax takes NaN for the largest
    logits[5, [2, 3]] = math.nan
    logits[6, 3], logits[6, -1] = math.inf, math.nan
    logits[7, [3, 5]] = math.inf
    logits[8, [2, 3]] = math.inf
    logits[9:11] = -math.inf
    is_finite = torch.tensor([True] * 4 + [False] * 8 + [True])
    if probabilities:
        target[:2, 4:], target[11, 5], logits[11, 3] = 0, math.nan, 200
    else:
        target[11], logits[11, 0] = -100, math.nan
    metrics = metrics_of(backend, criterion_for(backend, draws, classes, has_weight), rows)
    assert metrics[1, 2:12].tolist() == [0, 1, 1, 0, 0, 1, 0, 0, 1, 0]
    assert_metrics(metrics, expected_metrics(logits, target, is_finite))


@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "probabilities"])
def test_a_row_has_an_average_only_from_an_earlier_visit(backend, draws, probabilities):
    criterion = criterion_for(backend, draws)
    criterion(*random_rows([5], probabilities=probabilities).to(backend.device))
    rows = random_rows([2, 2, 5, 3, 0], probabilities=probabilities)
    rows.target[2] = rows.target[3]  # sample 5 forgets
    totals = torch.zeros(5, device=backend.device)
    with pytest.warns(UserWarning, match="label"):  # noqa: PT031
        criterion(*rows.to(backend.device), totals=totals)
        criterion.eval()
    # The rows of a sampled table's call all read it as it was.
    had_average = [False, draws is None, False, True, False]
    assert_metrics(totals, expected_totals(rows.logits, rows.target, had_average))


@pytest.mark.parametrize("classes", [CLASSES, 1003])
def test_asking_for_metrics_changes_no_bit(backend, draws, classes):
    plain = criterion_for(backend, draws, classes)
    measured, totals = copy.deepcopy(plain), torch.zeros(5, device=backend.device)
    logits, *rest = random_rows([4, 2, 4, 0, 3], classes).to(backend.device)
    logits.requires_grad_()
    losses = plain(logits, *rest), measured(logits, *rest, totals=totals)
    assert_identical(*((loss, *torch.autograd.grad(loss.sum(), logits)) for loss in losses))
    assert_same_table(measured, plain)
    assert totals[0] == 5
