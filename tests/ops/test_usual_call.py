"""The native module accepts only what the checks in Python accept, and then gives their result."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from softtarget_ext import _checks
from softtarget_ext._backends import BACKENDS, native
from softtarget_ext._backends.interface import decline
from softtarget_ext._operands import Batch, Rule
from softtarget_ext._ops import autograd, inputs, visits
from tests.backends.emulator import emulated_backend
from tests.ops.test_operator_errors import SPOILERS
from tests.ops.test_unusual_tensors import Wrapper, as_freed, negated_lazily, view_into_freed
from tests.support.backends import backend_parameters
from tests.support.batches import CLASSES, FLOAT_TYPES, class_weights, offset_copy, random_rows
from tests.support.operators import update_arguments
from tests.support.requirements import require
from tests.support.tables import (
    assert_identical,
    assert_same_table,
    each_table,
    filled_criterion,
    table_unchanged,
)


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


@pytest.fixture(params=["cpu", "emulated"])
def shortcuts(request):
    """Each back end that has them, for CPU tensors."""
    return BACKENDS["cpu"] if request.param == "cpu" else emulated_backend("shuffled")


def operands_of(arguments, criterion):
    kind = type(criterion._table.tensors)
    return (
        Batch(arguments["logits"], arguments["target"], arguments["index"]),
        kind(*(arguments[field] for field in kind._fields)),
        Rule(arguments["rates"], arguments["weight"], criterion._options),
    )


def native_accepts(shortcuts, batch, table, rule):
    try:
        return shortcuts.usual_forward(*batch, table, *rule, CLASSES) is not None
    except IndexError:  # from the kernel, which checks the values
        return True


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
def test_forward_accepts_only_what_python_accepts(shortcuts, draws):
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
        operands = operands_of(arguments | {name: convert(arguments[name])}, criterion)
        if native_accepts(shortcuts, *operands):
            assert python_accepts(*operands), (name, change)
            accepted.add((name, change))
    assert accepted >= {*itertools.product(public, ["same", "offset"]), ("logits", "half")}


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_backward_accepts_only_what_python_accepts(shortcuts, dtype):
    logits = torch.zeros(3, CLASSES, dtype=dtype)
    gradient = logits.to(visits.gradient_dtype(logits))
    good = {"gradient": gradient, "factors": torch.ones(2, 3), "upstream": torch.ones(3)}
    accepted = set()
    for name, (change, convert) in itertools.product(good, (CHANGES | HIDDEN_CHANGES).items()):
        operands = (logits, *(good | {name: convert(good[name])}).values())
        if shortcuts.usual_backward(*operands, False) is not None:
            assert autograd._suits_kernel(*operands), (name, change)
            accepted.add((name, change))
    assert accepted >= set(itertools.product(good, ["same", "offset"]))


@each_table
@settings(deadline=None, max_examples=150, derandomize=True, database=None)
@given(data=st.data())
def test_forward_accepts_only_what_python_accepts_with_several_changes(draws, data):
    # Changes that agree with each other, such as every tensor made longer, may hide one another.
    criterion = filled_criterion(draws=draws, weight=class_weights())
    arguments = update_arguments(criterion, random_rows([4, 2, 5]))
    kind = type(criterion._table.tensors)
    names = st.sampled_from(["logits", "target", "index", "weight", "rates", *kind._fields])
    changes = st.lists(st.sampled_from(sorted(CHANGES)), min_size=1, max_size=2)
    choices = st.sampled_from([*data.draw(changes), "offset"])
    for name, change in data.draw(st.dictionaries(names, choices, min_size=2)).items():
        arguments[name] = CHANGES[change](arguments[name])
    operands = operands_of(arguments, criterion)
    assert not native_accepts(BACKENDS["cpu"], *operands) or python_accepts(*operands)


@each_table
@pytest.mark.parametrize("backend", backend_parameters("cpu", "cuda"), indirect=True)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("autocast", "options"),
    [
        (False, {}),
        (True, {"weight": class_weights(), "check_labels": False}),
        (False, {"reduction": "none", "label_smoothing": 0.1}),
    ],
    ids=["plain", "autocast", "unreduced"],
)
def test_the_usual_call_runs_no_check_in_python_and_gives_the_same_bits(
    backend, monkeypatch, draws, dtype, autocast, options
):
    criterion = filled_criterion(draws=draws, backend=backend.name, **options).to(backend.device)
    rows = random_rows([4, 2, 4, 0], dtype=dtype).to(backend.device)
    rows.target[3] = -100
    twin = copy.deepcopy(criterion)

    def step(module):
        logits = rows.logits.clone().requires_grad_()
        loss = module(logits, rows.target, rows.index)
        return loss.detach(), torch.autograd.grad(loss, logits, torch.full_like(loss, 0.3))[0]

    with torch.autocast(backend.device.type, enabled=autocast):
        with (
            mock.patch.object(visits, "check_operands", side_effect=AssertionError),
            mock.patch.object(autograd, "_suits_kernel", side_effect=AssertionError),
        ):
            usual = step(criterion)
        for shortcut in ("usual_forward", "usual_backward"):
            monkeypatch.setattr(BACKENDS[backend.name], shortcut, decline)
        assert_identical(usual, step(twin))
    assert_same_table(criterion, twin)


@pytest.mark.parametrize("name", ["logits", "weight", "ema"])
def test_emulated_cuda_declines_rows_of_whole_packs_that_start_inside_one(name):
    classes = 12
    criterion = filled_criterion(classes, weight=class_weights(classes))
    arguments = update_arguments(criterion, random_rows([4, 2, 5], classes))

    def call(place):
        batch, table, rule = operands_of(arguments | {name: place(arguments[name])}, criterion)
        return emulated_backend("shuffled").usual_forward(*batch, table, *rule, classes)

    with table_unchanged(criterion):
        assert call(offset_copy) is None
    assert call(torch.clone) is not None


def test_a_declined_call_records_its_tracked_batch_once():
    criterion = filled_criterion()
    samples = TensorDataset(torch.randn(6, CLASSES), torch.randint(CLASSES, (6,)).int())
    visits = criterion.visits.clone()
    for logits, target in criterion.track(DataLoader(samples, batch_size=3)):
        criterion(logits, target)
    assert (criterion.visits[:6] == visits[:6] + 1).all()
