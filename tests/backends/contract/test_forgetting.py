"""A row whose sample last had another label is a new sample's row, in every pass."""

import math

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext._backends import BACKENDS
from softtarget_ext._operands import (
    NO_LABEL,
    Batch,
    DenseTensors,
    Outputs,
    SampledTensors,
    TableRows,
    Updates,
    gradient_dtype,
    labels_in,
    to_words,
)
from tests.support.batches import CLASSES, class_weights, random_rows
from tests.support.comparison import Comparison
from tests.support.operators import rule_of
from tests.support.tables import assert_identical, each_table, fill_table, stored_of

pytestmark = each_table

ALL_OPTIONS = {"burn_in": 0, "init": "label", "lagged": True, "label_smoothing": 0.1}
each_kind_of_row = pytest.mark.parametrize(
    ("classes", "dtype", "probabilities", "options"),
    [
        (CLASSES, torch.float32, False, {}),
        (CLASSES, torch.float16, True, ALL_OPTIONS),
        (1000, torch.bfloat16, True, {}),
        (1001, torch.bfloat16, False, ALL_OPTIONS),
        (16_385, torch.float32, False, {}),  # more than one chunk on a GPU
        (16_388, torch.float32, True, {}),
    ],
    ids=["short", "short-soft", "packs-soft", "odd", "long", "long-soft"],
)


class Table:
    """Samples at every stage of the schedule, with the labels that ``random_rows`` gives them."""

    def __init__(self, backend, draws, classes=CLASSES, samples=6, make=SoftTargetLoss, **options):
        self.device, self.kernels = backend.device, BACKENDS[backend.name]
        criterion = make(
            samples, classes, draws=draws, reduction="none", device=self.device, **options
        )
        fill_table(criterion)
        self.rule = rule_of(criterion)
        self.stored, self.visits = stored_of(criterion).clone(), criterion.visits.clone()
        self.labels = random_rows(range(samples), classes).target.to(self.visits)
        self.changes = torch.zeros(4, dtype=torch.int64, device=self.device)

    def state(self):
        return [tensor.clone() for tensor in (self.stored, self.visits, self.labels)]

    def restore(self, state):
        self.stored, self.visits, self.labels = (tensor.clone() for tensor in state)

    def clear(self, samples):
        self.stored[samples], self.visits[samples], self.labels[samples] = 0, 0, NO_LABEL

    def run(self, rows, record=True, counts_changes=True):
        """One pass, and its commit if it has one. Returns the outputs."""
        batch = Batch(*(None if tensor is None else tensor.to(self.device) for tensor in rows))
        count, floats = len(batch.samples), batch.logits.float()
        gradient = torch.empty_like(floats, dtype=gradient_dtype(batch.logits))
        outputs = Outputs(floats.new_empty(count), gradient, floats.new_empty(2, count))
        outputs = None if batch.target is None else outputs
        changes = self.changes if record and counts_changes else None
        tensors = self.stored, self.visits, self.labels, changes
        if self.stored.is_floating_point():
            table = DenseTensors(self.stored, to_words(self.visits, self.labels), changes)
            self.kernels.dense_pass(batch, table, self.rule, record, outputs)
            self.visits, self.labels = table.visits.int(), labels_in(table.visits)
            return outputs
        table, shapes = SampledTensors(*tensors), ([count, self.stored.shape[1]], count, count)
        updates = Updates(*map(self.visits.new_empty, shapes)) if record else None
        table_rows = TableRows(*tensors[:3], batch.samples)
        self.kernels.sampled_pass(batch, table_rows, self.rule, updates, outputs)
        if record:
            self.kernels.commit(batch.samples, updates, table)
        return outputs


@each_kind_of_row
@pytest.mark.parametrize("record", [True, False], ids=["record", "read"])
def test_the_row_has_the_bits_of_a_new_samples(
    backend, draws, classes, dtype, probabilities, options, record
):
    table, relabelled = Table(backend, draws, classes, **options), [1, 4, 5]
    rows = random_rows([4, 3, 1, 5], classes, dtype=dtype, probabilities=probabilities)
    table.labels[relabelled] += 1
    before = table.state()
    outputs, after = table.run(rows, record), table.state()
    assert table.changes[0] == (3 if record else 0)

    table.restore(before)
    table.clear(relabelled)
    assert_identical(outputs, table.run(rows, record))
    assert_identical(after, table.state() if record else before)
    assert after[1].tolist() == ([0, 1, 2, 4, 1, 1] if record else [0, 1, 2, 3, 4, 5])


def test_the_row_is_plain_cross_entropy_with_full_confidence(backend, draws):
    weight = class_weights()
    table = Table(backend, draws, make=SoftTargetLoss.self_adaptive, burn_in=1, weight=weight)
    rows = random_rows([4, 5])
    rows.target[0] += 1
    plain = torch.nn.functional.cross_entropy(rows.logits, rows.target, weight, reduction="none")
    for record in (False, True):
        loss, _, factors = (tensor.cpu() for tensor in table.run(rows, record)[:3])
        torch.testing.assert_close(loss[0], plain[0])
        assert factors[0, 0] == 1
        assert factors[0, 1] < 1
    assert not table.stored[4].any()


@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "soft"])
def test_repeated_rows_of_a_sample(backend, draws, probabilities):
    table = Table(backend, draws, burn_in=1, update_every=1)
    # Its own label, then another three times, and then its own again, twice.
    rows = random_rows([4, 0, 0, 0, 4, 4], probabilities=probabilities)
    rows.index[:] = 4
    before = table.state()
    outputs, after = table.run(rows), table.state()
    assert after[1][4] == (2 if draws is None else 5)

    table.restore(before)
    states = []
    for row in range(6):
        if draws is not None:  # every row meets the table as it was, and the first is recorded
            table.restore(before)
        alone = table.run(rows.take(slice(row, row + 1)))
        torch.testing.assert_close(alone.loss[0], outputs.loss[row])
        torch.testing.assert_close(alone.gradient[0], outputs.gradient[row])
        states.append(table.state())
    assert_identical(after, states[-1 if draws is None else 0])


def test_forgetting_rows_among_many_that_remember(backend, draws):
    # Kernels that take several rows at once must tell them apart.
    table, relabelled = Table(backend, draws, samples=300), torch.randperm(300)[:100]
    rows = random_rows(torch.randperm(300))
    table.labels[relabelled] += 1
    before = table.state()
    outputs, after = table.run(rows), table.state()
    assert table.changes[0] == 100

    table.restore(before)
    table.clear(relabelled)
    assert_identical((outputs, after), (table.run(rows), table.state()))


@pytest.mark.parametrize("classes", [CLASSES, 40])
@pytest.mark.parametrize("options", [{"burn_in": 1}, ALL_OPTIONS], ids=["burn-in", "all"])
def test_labels_that_change_now_and_then_follow_the_rule(backend, draws, classes, options):
    # In a table of six samples, so many changes would be taken for wrong sample numbers.
    comparison = Comparison(backend, 60, classes, draws=draws, **options).filled()
    for _ in range(4):
        rows = random_rows(torch.randint(6, (10,)), classes)
        rows.target[torch.rand(10) < 0.2] = 0
        comparison.step(rows)


@pytest.mark.parametrize("classes", [CLASSES, 1000])
def test_a_row_that_is_ignored_or_not_finite_forgets_nothing(backend, draws, classes):
    table = Table(backend, draws, classes)
    rows = random_rows([4, 5, 5], classes)
    rows.target[0], rows.target[1], rows.logits[1, 0] = -100, 0, math.nan
    before = table.state()
    table.run(rows)
    assert table.visits.tolist() == [0, 1, 2, 3, 4, 6]
    assert_identical((table.stored, table.labels), (before[0], before[2]))
    assert not table.changes.any()


def test_observing_forgets_nothing(backend, draws):
    table = Table(backend, draws)
    labels = table.labels.clone()
    table.run(random_rows([4, 5])._replace(target=None))
    assert table.visits.tolist() == [0, 1, 2, 3, 5, 6]
    assert_identical(table.labels, labels)


@pytest.mark.parametrize("record", [True, False], ids=["record", "read"])
def test_a_sample_with_no_label_yet_keeps_its_average(backend, draws, record):
    table, rows = Table(backend, draws), random_rows([4, 5])
    before = table.state()
    outputs, after = table.run(rows, record), table.state()
    table.restore(before)
    table.labels[4:] = NO_LABEL
    assert_identical(table.run(rows, record), outputs)
    assert_identical(table.state()[:2], after[:2])


def test_labels_without_a_count_of_changes_are_only_read(backend, draws):
    table = Table(backend, draws)
    table.labels[4] += 1
    labels = table.labels.clone()
    table.run(random_rows([4, 5, 4]), counts_changes=False)
    assert table.visits.tolist() == [0, 1, 2, 3, 1, 6]
    assert_identical(table.labels, labels)
