"""A sample that comes back with another label is reported once."""

import contextlib
import copy
import math
import re

import pytest
import torch

from softtarget_ext import SoftTargetWarning
from tests.support.batches import CLASSES, loss_and_gradient, random_rows
from tests.support.tables import assert_identical, assert_same_table

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")


def train(criterion, index, labels, logits=None, **keywords):
    """One call. On a GPU the warning may come later, so eval() then asks for it."""
    device = criterion.visits.device
    labels = torch.as_tensor(labels)
    logits = torch.randn(len(index), criterion.num_classes) if logits is None else logits
    criterion.train()(logits.to(device), labels.to(device), index, **keywords)
    if device.type != "cpu":
        criterion.eval().train()


def changed(sample, before, after):
    return pytest.warns(
        SoftTargetWarning, match=f"sample {sample} had label {before} and now has label {after}"
    )


@pytest.mark.parametrize("sample", [0, 4], ids=["burn-in", "with-average"])
def test_a_changed_label_is_named_once(compare, sample):
    criterion = compare().filled().criterion
    train(criterion, [2, sample], [1, 0])
    train(criterion, [sample, 2], [0, 1])
    with changed(sample, 0, 7) as warnings:
        train(criterion, [2, sample], [1, 7])
    assert len(warnings) == 1
    train(criterion, [2, sample], [5, 5])


def test_two_labels_for_one_sample_in_one_call(compare):
    criterion = compare().criterion
    train(criterion, [3, 3, 1], [4, 4, 2])
    with pytest.warns(SoftTargetWarning, match="sample 5 had label [68] and now has label [68]"):
        train(criterion, [5, 1, 5], [6, 2, 8])


def test_of_many_changes_one_is_reported_whole(compare):
    criterion = compare(num_samples=300).criterion
    index = torch.arange(300)
    train(criterion, index, index % CLASSES)
    with pytest.warns(SoftTargetWarning) as warnings:
        train(criterion, index, (index + 1) % CLASSES)
    sample, before, after = map(int, re.findall(r"\d+", str(warnings[0].message))[:3])
    assert (before, after) == (sample % CLASSES, (sample + 1) % CLASSES)


@pytest.mark.parametrize("classes", [CLASSES, 1000, 16_385])
def test_the_label_of_probabilities_is_their_first_largest_class(compare, classes):
    def target(*largest):
        return (torch.rand(1, classes) / classes).index_fill(1, torch.tensor(largest), 0.3)

    criterion = compare(num_classes=classes).criterion
    train(criterion, [1], [5])
    train(criterion, [1], target(5, 6, classes - 1))
    with changed(1, 5, classes - 1):
        train(criterion, [1], target(classes - 1))


def test_only_a_recorded_row_is_checked_or_remembered(compare):
    criterion = compare().filled().criterion
    train(criterion, [4], [3])
    train(criterion, [4], [5], record=False)
    train(criterion, [4], [-100])
    train(criterion, [4], [5], torch.full([1, CLASSES], math.nan))
    criterion.observe(torch.randn(1, CLASSES, device=criterion.visits.device), [4])
    with changed(4, 3, 9):
        train(criterion, [4], [9])


def test_the_check_changes_no_value_while_labels_stay(backend, compare):
    checked = compare().filled().criterion
    unchecked = copy.deepcopy(checked)
    unchecked.check_labels = False
    for _ in range(2):
        rows = random_rows([4, 2, 4]).to(backend.device)
        assert_identical(loss_and_gradient(checked, *rows), loss_and_gradient(unchecked, *rows))
    assert_same_table(checked, unchecked)


@pytest.mark.parametrize("check_labels", [True, False])
def test_a_changed_label_starts_anew_unless_the_check_is_off(compare, check_labels):
    comparison = compare(check_labels=check_labels).filled()
    rows = random_rows([4, 5])
    comparison.step(rows)
    rows.target[0] += 1
    with pytest.warns(SoftTargetWarning) if check_labels else contextlib.nullcontext():
        comparison.step(rows)
        comparison.criterion.eval()
    assert comparison.criterion.visits[4:].tolist() == [1 if check_labels else 6, 7]
