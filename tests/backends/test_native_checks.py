"""The native module checks its own operands, and accepts just what the checks in Python do."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from softtarget_ext import _checks
from softtarget_ext._backends import BACKENDS, native
from softtarget_ext._operands import Batch, DenseTensors, Rule, TableRows, Updates, gradient_dtype
from softtarget_ext._ops import loss
from tests.backends.emulator import emulated_backend
from tests.ops.test_operator_errors import SPOILERS
from tests.ops.test_unusual_tensors import (
    Wrapper,
    as_freed,
    as_tagged,
    negated_lazily,
    view_into_freed,
)
from tests.support.backends import backend_parameters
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
from tests.support.tables import (
    DRAWS,
    assert_identical,
    assert_same_table,
    each_table,
    filled_criterion,
    table_unchanged,
)


def cut_short(tensor):
    short = tensor.clone()
    short.untyped_storage().resize_(short.nbytes - 1)
    return short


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
    "subclass": as_tagged,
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
def kernels(request):
    """The native methods of each back end that has them, for CPU tensors."""
    return (BACKENDS["cpu"] if request.param == "cpu" else emulated_backend("shuffled"))._kernels


def operands_of(arguments, criterion):
    batch = Batch(arguments["logits"], arguments["target"], arguments["index"])
    rule = Rule(arguments["rates"], arguments["weight"], criterion._options)
    if criterion.draws is None:
        return batch, DenseTensors(*(arguments[field] for field in DenseTensors._fields)), rule
    rows = TableRows(arguments["drawn"], arguments["visits"], arguments["labels"], batch.samples)
    return batch, rows, rule


def native_accepts(kernels, batch, table, rule):
    try:
        if isinstance(table, DenseTensors):
            return kernels.dense_pass(batch, table, rule, True, None)
        return kernels.sampled_pass(batch, table, rule, None, None)
    except IndexError:  # from the kernel, which checks the values
        return True


def python_accepts(check, *operands):
    try:
        check(*operands)
    except (TypeError, ValueError):
        return False
    return True


def assert_agree(kernels, batch, table, rule, case=None):
    expected = python_accepts(_checks.check_operands, batch, table, rule)
    # float64 logits go to the torch back end.
    expected &= batch.logits.dtype is not torch.float64
    assert native_accepts(kernels, batch, table, rule) == expected, case
    return expected


@each_table
@pytest.mark.parametrize("probabilities", [False, True])
def test_a_pass_accepts_what_python_accepts(draws, probabilities):
    criterion = filled_criterion(draws=draws, weight=class_weights())
    arguments = update_arguments(criterion, random_rows([4, 2, 5], probabilities=probabilities))
    stored, visits, *private = criterion._table.tensors._fields
    public = ["logits", "target", "index", "weight", stored, visits]
    cases = [
        *itertools.product([*public, "rates", *private], CHANGES.items()),
        *itertools.product(public, HIDDEN_CHANGES.items()),
    ]
    accepted = set()
    for name, (change, convert) in cases:
        operands = operands_of(arguments | {name: convert(arguments[name])}, criterion)
        if assert_agree(BACKENDS["cpu"]._kernels, *operands, (name, change)):
            accepted.add((name, change))
    assert accepted >= {
        *itertools.product(public, ["same", "offset", "subclass"]),
        ("logits", "half"),
    }


@each_table
@settings(deadline=None, max_examples=150, derandomize=True, database=None)
@given(data=st.data())
def test_a_pass_accepts_what_python_accepts_with_several_changes(draws, data):
    # Changes that agree with each other, such as every tensor made longer, may hide one another.
    criterion = filled_criterion(draws=draws, weight=class_weights())
    arguments = update_arguments(criterion, random_rows([4, 2, 5]))
    fields = criterion._table.tensors._fields
    names = st.sampled_from(["logits", "target", "index", "weight", "rates", *fields])
    changes = st.lists(st.sampled_from(sorted(CHANGES)), min_size=1, max_size=2)
    choices = st.sampled_from([*data.draw(changes), "offset"])
    for name, change in data.draw(st.dictionaries(names, choices, min_size=2)).items():
        arguments[name] = CHANGES[change](arguments[name])
    assert_agree(BACKENDS["cpu"]._kernels, *operands_of(arguments, criterion))


@pytest.mark.parametrize("has_changes", [False, True])
@pytest.mark.parametrize("check_labels", [False, True])
def test_a_dense_pass_accepts_the_visits_that_python_accepts(kernels, check_labels, has_changes):
    criterion = filled_criterion(check_labels=check_labels)
    arguments = update_arguments(criterion, random_rows([4, 2, 5]))
    arguments |= {} if has_changes else {"label_changes": None}
    layouts = {
        "words": arguments["visits"],
        "their counts": criterion.visits,
        "counts alone": criterion.visits.contiguous(),
        "too far apart": criterion.visits.repeat_interleave(3)[::3],
    }
    accepted = [
        name
        for name, visits in layouts.items()
        if assert_agree(kernels, *operands_of(arguments | {"visits": visits}, criterion), name)
    ]
    assert accepted == list(layouts)[: check_labels if has_changes else 3]


def test_a_commit_accepts_what_python_accepts(kernels):
    table = filled_criterion(draws=DRAWS)._table.tensors
    updates = Updates(*(torch.zeros(shape, dtype=torch.int32) for shape in ([3, DRAWS], [3], [3])))
    good = [torch.tensor([4, 2, 5]), *updates, *table]
    for position, (change, convert) in itertools.product(range(len(good)), CHANGES.items()):
        samples, *rest = (convert(t) if n == position else t for n, t in enumerate(good))
        operands = samples, Updates(*rest[:3]), type(table)(*rest[3:])
        expected = python_accepts(_checks.check_updates, *operands)
        assert kernels.commit(*operands) == expected, (position, change)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_backward_accepts_what_python_accepts(kernels, dtype):
    result = torch.zeros(3, CLASSES, dtype=dtype)
    gradient = result.to(gradient_dtype(result))
    good = {"gradient": gradient, "factors": torch.ones(2, 3), "upstream": torch.ones(3)}
    accepted = set()
    for name, (change, convert) in [
        *itertools.product(good, CHANGES.items()),
        *itertools.product(["upstream"], HIDDEN_CHANGES.items()),
    ]:
        operands = (*(good | {name: convert(good[name])}).values(), result)
        assert kernels.backward(*operands) == _checks.suits_backward(*operands), (name, change)
        if _checks.suits_backward(*operands):
            accepted.add((name, change))
    assert accepted >= set(itertools.product(good, ["same", "offset"]))


@each_table
def test_a_sound_call_is_checked_once_and_not_in_python(draws):
    logits, target, index = random_rows([4, 2, 4, 0])
    with mock.patch.object(_checks, "_is_in_memory", side_effect=AssertionError):
        filled_criterion(draws=draws)(logits.requires_grad_(), target, index).backward()
    assert logits.grad.any()


@pytest.mark.parametrize("name", ["logits", "weight", "ema"])
def test_emulated_cuda_declines_rows_of_whole_packs_that_start_inside_one(name):
    classes, kernels = 12, emulated_backend("shuffled")._kernels
    criterion = filled_criterion(classes, weight=class_weights(classes))
    arguments = update_arguments(criterion, random_rows([4, 2, 5], classes))

    def accepts(place):
        placed = arguments | {name: place(arguments[name])}
        return native_accepts(kernels, *operands_of(placed, criterion))

    with table_unchanged(criterion):
        assert not accepts(offset_copy)
    assert accepts(torch.clone)


@each_table
@pytest.mark.parametrize("backend", backend_parameters("cpu", "cuda"), indirect=True)
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("autocast", "options", "keywords"),
    [
        (False, {}, {}),
        (True, {"weight": class_weights(), "check_labels": False}, {"record": False}),
        (False, {"reduction": "none", "label_smoothing": 0.1}, {}),
    ],
    ids=["plain", "autocast", "unreduced"],
)
def test_one_native_call_gives_the_bits_of_the_steps(
    backend, monkeypatch, draws, dtype, autocast, options, keywords
):
    criterion = filled_criterion(draws=draws, backend=backend.name, **options).to(backend.device)
    logits, target, index = random_rows([4, 2, 4, 0], dtype=dtype).to(backend.device)
    target[3] = -100
    in_steps = copy.deepcopy(criterion)

    def step(module):
        module.observe(logits[:1], index[:1])
        return loss_and_gradient(functools.partial(module, **keywords), logits, target, index)

    with torch.autocast(backend.device.type, enabled=autocast):
        with mock.patch.object(loss, "_visit_in_steps", side_effect=AssertionError):
            expected = step(criterion)
        monkeypatch.setattr(BACKENDS[backend.name], "visit", None)
        assert_identical(step(in_steps), expected)
    assert_same_table(criterion, in_steps)
