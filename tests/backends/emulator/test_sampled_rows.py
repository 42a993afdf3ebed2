"""The sampled kernel's index arithmetic: which thread, chunk and window each class falls in."""

import math

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext._backends import BACKENDS
from softtarget_ext._operands import Batch, TableRows
from softtarget_ext._ops.loss import allocate_updates
from tests.backends.contract.test_sampled_statistics import EXTREME_SAMPLES
from tests.backends.emulator.boundaries import sampled_boundaries
from tests.support.backends import backend_parameters
from tests.support.batches import FLOAT_TYPES, class_weights, offset_copy, random_rows
from tests.support.comparison import Comparison
from tests.support.operators import rule_of

pytestmark = pytest.mark.parametrize(
    "backend",
    [parameter for parameter in backend_parameters() if parameter.values[0].name == "cuda"],
    indirect=True,
)

# The first length past each boundary, and two windows and a bit. Odd, so rows differ in alignment.
each_size = pytest.mark.parametrize(
    ("dtype", "classes"),
    [
        (dtype, classes + 1)
        for dtype in FLOAT_TYPES
        for warp, window in [sampled_boundaries(dtype.itemsize)]
        for classes in (warp, window, 2 * window)
    ],
)


@each_size
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_as_many_equal_classes_as_draws_are_each_drawn_once(backend, dtype, classes, weighted):
    rows, draws = 8, 64
    chosen = 1 + torch.rand(rows, classes - 2).topk(draws).indices
    chosen[:, 0], chosen[:, 1] = 0, classes - 1
    logits = torch.full((rows, classes), -math.inf, dtype=dtype).scatter_(1, chosen, 1.0)
    weight = class_weights(classes) if weighted else None
    criterion = SoftTargetLoss(rows, classes, draws=draws, weight=weight, backend=backend.name)
    criterion.observe(logits.to(backend.device), torch.arange(rows))
    assert criterion.drawn.sort().values.tolist() == chosen.sort().values.tolist()


@each_size
def test_an_average_that_is_the_label_draws_the_label(backend, dtype, classes):
    options = {"init": "label", "beta": 1.0, "burn_in": 0, "backend": backend.name}
    criterion = SoftTargetLoss(8, classes, draws=3, **options)
    rows = random_rows(range(8), classes, dtype=dtype)
    rows.target[0], rows.target[1] = 0, classes - 1
    criterion(*rows.to(backend.device))
    assert criterion.drawn.tolist() == [[label] * 3 for label in rows.target.tolist()]


@each_size
def test_logits_that_are_aligned_differently_from_their_gradient(backend, dtype, classes):
    comparison = Comparison(backend, num_classes=classes, draws=16, label_smoothing=0.1).filled()
    rows = random_rows([4, 2, 0], classes, dtype=dtype).to(backend.device)
    comparison.step(rows._replace(logits=offset_copy(rows.logits)))


def test_the_end_of_the_line_skips_a_thread_whose_classes_all_underflow(backend):
    classes, draws = 2048, 256  # one warp, in which thread t has the classes t, t + 32, and so on
    # Each of these probabilities is flushed to zero, but the sum of a thread's is not.
    logits = torch.full((1, classes), -85.0, device=backend.device)
    logits[0, ::32], logits[0, :32] = 0, -math.inf
    criterion = SoftTargetLoss(1, classes, draws=draws, burn_in=0, device=backend.device)
    rows = TableRows(
        criterion.drawn, criterion.visits, None, torch.tensor([0], device=backend.device)
    )
    # This sample's last point rounds to the end of the line.
    batch = Batch(logits, None, rows.positions + EXTREME_SAMPLES[1])
    updates = allocate_updates(rows)
    BACKENDS[backend.name].sampled_pass(batch, rows, rule_of(criterion), updates, None)
    assert updates.visits.item() == 1
    assert logits.gather(1, updates.drawn.long()).eq(0).all()
