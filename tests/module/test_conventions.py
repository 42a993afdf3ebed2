"""Code that treats losses and modules by convention, and copies and threads that share a table."""

import copy
import math
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from softtarget_ext import SoftTargetLoss
from tests.support.batches import CLASSES, class_weights, random_rows
from tests.support.tables import assert_identical, assert_same_table, each_table, filled_criterion


def test_it_is_a_cross_entropy_loss():
    criterion = SoftTargetLoss(6, CLASSES, ignore_index=3, label_smoothing=0.1, reduction="sum")
    assert isinstance(criterion, nn.CrossEntropyLoss)
    logits, labels, _ = random_rows(range(6))
    base = nn.CrossEntropyLoss.forward(criterion, logits, labels)
    assert_identical(base, criterion.eval()(logits, labels))


@each_table
@pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")
def test_reset_parameters_forgets_averages_visits_and_labels(draws):
    criterion, rows = filled_criterion(draws=draws), random_rows([4])
    criterion(*rows._replace(target=torch.tensor([0])))
    model = nn.Sequential(nn.Linear(2, 2), criterion)
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    assert_same_table(criterion, SoftTargetLoss(6, CLASSES, draws=draws))
    criterion(*rows._replace(target=torch.tensor([1])))


@each_table
@pytest.mark.parametrize(
    ("name", "value"),
    [("gamma", 0.9), ("beta", 0.1), ("label_smoothing", 0.3), ("weight", class_weights())],
    ids=["gamma", "beta", "label_smoothing", "weight"],
)
def test_a_shallow_copy_shares_the_table_and_nothing_that_can_be_assigned(draws, name, value):
    criterion, rows = filled_criterion(draws=draws), random_rows([4, 5])
    untouched, changed = copy.deepcopy(criterion), copy.deepcopy(criterion)
    duplicate = copy.copy(criterion)
    for each in (duplicate, changed):
        setattr(each, name, value)
    assert_identical(duplicate(*rows, record=False), changed(*rows, record=False))
    assert_identical(criterion(*rows), untouched(*rows))
    assert duplicate.visits.is_set_to(criterion.visits)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_weight_assigned_later_is_checked(value):
    criterion = filled_criterion(weight=class_weights())
    with pytest.raises(ValueError, match=r"weight must be finite.* for class 0"):
        criterion.weight = torch.full([CLASSES], value)
    assert_identical(criterion.weight, class_weights())
    criterion.weight = None


@each_table
@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_threads_on_one_criterion_lose_no_visit(draws, name):
    criterion = SoftTargetLoss(64, 2000, draws=draws, backend=name)
    rows = random_rows(range(64), 2000)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: criterion(*rows), range(200)))
    assert criterion.visits.tolist() == [200] * 64


@each_table
def test_a_pickle_names_no_class_of_the_package_but_the_criterions(draws):
    saved = pickle.dumps(filled_criterion(draws=draws), protocol=2)
    names = [name for opcode, name, _ in pickletools.genops(saved) if opcode.name == "GLOBAL"]
    assert [name for name in names if "softtarget" in name] == [
        "softtarget_ext._module.loss SoftTargetLoss"
    ]


def test_the_tables_tensors_can_be_replaced():
    criterion = SoftTargetLoss(2, CLASSES, burn_in=0)
    criterion.ema, criterion.visits = torch.zeros(5, CLASSES), torch.zeros(5, dtype=torch.int32)
    criterion(*random_rows([4]))
    assert criterion.visits.tolist() == [0, 0, 0, 0, 1]
