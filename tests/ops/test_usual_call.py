"""The native module accepts only what the checks in Python accept, and then gives their result."""

import copy
import itertools
from unittest import mock

import pytest
import torch

from softtarget_ext import _checks
from softtarget_ext._backends import native
from softtarget_ext._operands import Batch, Rule
from softtarget_ext._ops import autograd, inputs, visits
from tests.ops.test_operator_errors import SPOILERS
from tests.ops.test_unusual_tensors import Wrapper, as_freed, negated_lazily, view_into_freed
from tests.support.batches import (
    CLASSES,
    FLOAT_TYPES,
    class_weights,
    loss_and_gradient,
    offset_copy,
    random_rows,
)
from tests.support.operators import update_arguments
from tests.support.requirements import require
from tests.support.tables import assert_identical, assert_same_table, each_table, filled_criterion


def cut_short(tensor):
    copy = tensor.clone()
    copy.untyped_storage().resize_(copy.nbytes - 1)
    return copy


CHANGES = SPOILERS | {
    "same": torch.clone,
    "offset": offset_copy,
    "longer": lambda tensor: torch.cat([tensor, tensor], -1),
    "double": torch.Tensor.double,
    "half": torch.Tensor.half,
    "int": torch.Tensor.int,
    "float": torch.Tensor.float,
    "sparse": torch.Tensor.to_sparse,
    "wrapped": Wrapper,
    "freed": as_freed,
}
# The package never does these to the tensors that it keeps to itself.
HIDDEN_CHANGES = {
    "negated": negated_lazily,
    "view-into-freed": lambda tensor: view_into_freed(tensor, 1),
    "cut-short": cut_short,
    "needs-gradient": lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()),
}


@pytest.fixture(autouse=True)
def _needs_the_native_module():
    require(not native.unavailable, "the native module is not built")


def python_accepts(batch, table, rule):
    try:
        ready = inputs.to_batch(*batch)
        _checks.check_class_count(ready.logits.shape[1], CLASSES)
        _checks.check_operands(batch, table, rule)
        _checks.check_in_memory(
            *batch, *table, rule.rates, inputs.to_weight(rule.weight, batch.logits)
        )
    except (TypeError, ValueError):
        return False
    return all(a is b for a, b in zip(ready, batch, strict=True))


@each_table
def test_forward_accepts_only_what_python_accepts(draws):
    criterion = filled_criterion(draws=draws, weight=class_weights())
    arguments = update_arguments(criterion, random_rows([4, 2, 5]))
    kind = type(criterion._table.tensors)
    public = ["logits", "target", "index", "weight", *kind._fields[:2]]
    cases = [
        *itertools.product([*public, "rates", *kind._fields[2:]], CHANGES.items()),
        *itertools.product(public, HIDDEN_CHANGES.items()),
    ]
    accepted = set()
    for name, (change, convert) in cases:
        given = arguments | {name: convert(arguments[name])}
        batch = Batch(given["logits"], given["target"], given["index"])
        table = kind(*(given[field] for field in kind._fields))
        rule = Rule(given["rates"], given["weight"], criterion._options)
        if native.module.is_usual_forward(*batch, table, rule.rates, rule.weight, CLASSES):
            assert python_accepts(batch, table, rule), (name, change)
            accepted.add((name, change))
    assert accepted >= {*itertools.product(public, ["same", "offset"]), ("logits", "half")}


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_backward_accepts_only_what_python_accepts(monkeypatch, dtype):
    logits = torch.zeros(3, CLASSES, dtype=dtype)
    gradient = logits.to(visits.gradient_dtype(logits))
    good = {"gradient": gradient, "factors": torch.ones(2, 3), "upstream": torch.ones(3)}
    monkeypatch.setattr(native, "unavailable", True)  # so that Python decides alone
    accepted = set()
    for name, (change, convert) in itertools.product(good, (CHANGES | HIDDEN_CHANGES).items()):
        operands = (logits, *(good | {name: convert(good[name])}).values())
        if native.module.is_usual_backward(*operands):
            assert autograd._suits_kernel(*operands), (name, change)
            accepted.add((name, change))
    assert accepted >= set(itertools.product(good, ["same", "offset"]))


@each_table
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_usual_call_runs_no_check_in_python_and_gives_the_same_bits(draws, dtype, autocast):
    criterion, rows = filled_criterion(draws=draws), random_rows([4, 2, 4], dtype=dtype)
    twin = copy.deepcopy(criterion)
    with torch.autocast("cpu", enabled=autocast):
        with mock.patch.object(visits, "check_operands", side_effect=AssertionError):
            usual = loss_and_gradient(criterion, *rows)
        assert_identical(usual, loss_and_gradient(twin, *rows._replace(index=rows.index.int())))
    assert_same_table(criterion, twin)
