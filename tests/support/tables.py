"""Filling a criterion's table, and comparing results bit for bit."""

import contextlib

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from tests.support.batches import CLASSES, random_probabilities

DRAWS = 5  # not a whole vector or warp, and few enough that classes repeat
each_table = pytest.mark.parametrize("draws", [None, DRAWS], ids=["dense", "sampled"])


def filled_criterion(num_classes=CLASSES, **options):
    """A criterion for six samples, each at another stage of the schedule."""
    return fill_table(SoftTargetLoss(6, num_classes, **options))


def fill_table(criterion):
    """Give sample ``i`` ``i % 6`` visits: by default, six samples cover the whole schedule."""
    visits = torch.arange(criterion.num_samples) % 6
    averages = random_probabilities(criterion.num_samples, criterion.num_classes)
    criterion.visits.copy_(visits)
    if criterion.draws is not None:  # in no order, and with repeats
        averages = averages.multinomial(criterion.draws, replacement=True)
    stored_of(criterion).copy_(averages * (visits > criterion.burn_in)[:, None])
    return criterion


def stored_of(criterion):
    """What the table keeps of the averages."""
    return criterion.ema if criterion.draws is None else criterion.drawn


def table_bits(criterion):
    """A copy of the table on the CPU, in which even NaN and the sign of zero compare."""
    return torch.cat(
        [stored_of(criterion).view(torch.int32), criterion.visits[:, None]], dim=1
    ).cpu()


def assert_identical(actual, expected):
    """Tensors, or sequences or mappings of them, must have the same types and values."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_table(criterion, other):
    assert_identical(table_bits(criterion), table_bits(other))


@contextlib.contextmanager
def table_unchanged(criterion):
    before = table_bits(criterion)
    yield
    assert_identical(table_bits(criterion), before)
