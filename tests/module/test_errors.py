"""Bad input gets an error that names the argument and its value, and leaves the table alone."""

import math

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from softtarget_ext.functional import soft_target_cross_entropy
from tests.support.batches import CLASSES, random_rows
from tests.support.tables import filled_criterion, table_unchanged

BAD_OPTIONS = [
    ("beta", 1.5, ValueError, "between 0 and 1, got 1.5"),
    ("beta", math.nan, ValueError, "between 0 and 1, got nan"),
    ("beta", "0.7", TypeError, "a number .* got '0.7'"),
    ("gamma", -0.1, ValueError, "between 0 and 1, got -0.1"),
    ("gamma", None, TypeError, "a number .* got None"),
    ("gamma", True, TypeError, "a number .* got True"),
    ("burn_in", -1, ValueError, "between 0 and .* got -1"),
    ("burn_in", 2**31 - 1, ValueError, "between 0 and .* got 2147483647"),
    ("burn_in", 2.0, TypeError, "an integer, got 2.0"),
    ("update_every", 0, ValueError, "between 1 and .* got 0"),
    ("update_every", 2**32, ValueError, "between 1 and .* got 4294967296"),
    ("ignore_index", None, TypeError, "an integer, got None"),
    ("ignore_index", 2**63, ValueError, "between .* got 9223372036854775808"),
    ("label_smoothing", 10, ValueError, "between 0 and 1, got 10"),
    ("reduction", "average", ValueError, "one of 'mean', 'sum', 'none', got 'average'"),
    ("reduction", None, ValueError, "one of .* got None"),
    ("init", "zeros", ValueError, "one of 'prediction', 'label', got 'zeros'"),
    ("backend", "gpu", ValueError, "one of 'auto', .*'torch', got 'gpu'"),
    ("weight", [1.0] * CLASSES, TypeError, "a tensor, got list"),
    ("weight", torch.ones(3), ValueError, r"shape \[10\], got \[3\]"),
]
each_bad_option = pytest.mark.parametrize(
    ("name", "value", "error", "message"), BAD_OPTIONS, ids=[case[0] for case in BAD_OPTIONS]
)

# Each replaces one argument of a call with 3 rows of 10 classes.
BAD_ARGUMENTS = [
    ("input", [[0.0] * CLASSES] * 3, TypeError, "must be a tensor, got list"),
    ("input", (torch.zeros(3, CLASSES),), TypeError, "must be a tensor, got tuple"),
    ("input", torch.zeros(3, CLASSES).long(), TypeError, "float32, .* got torch.int64"),
    ("input", torch.zeros(3, CLASSES).cfloat(), TypeError, "got torch.complex64"),
    ("input", torch.zeros(()), ValueError, r"\[B, C\] .* got a scalar"),
    ("input", torch.zeros(3, 11), ValueError, "has 11 classes .* num_classes=10"),
    ("input", torch.zeros(3, 0), ValueError, "has 0 classes .* num_classes=10"),
    ("target", None, TypeError, "must be a tensor, got NoneType"),
    ("target", [0, 1, 2], TypeError, "must be a tensor, got list"),
    ("target", torch.zeros(2).long(), ValueError, r"shape \[3\], got \[2\]"),
    ("target", torch.zeros(3, 1).long(), ValueError, r"shape \[3\], got \[3, 1\]"),
    ("target", torch.zeros(3, CLASSES).long(), ValueError, r"shape \[3\], got \[3, 10\]"),
    ("target", torch.zeros(3), ValueError, r"got \[3\]; class labels must be integers"),
    ("target", torch.zeros(3, 9), ValueError, r"shape \[3, 10\], got \[3, 9\]"),
    ("target", torch.zeros(3).bool(), TypeError, "integers, got torch.bool"),
    ("target", torch.ones(3, CLASSES, requires_grad=True), ValueError, r"target\.detach\(\)"),
    ("target", torch.tensor([0, 1, 10]), IndexError, "10 is out of range for num_classes=10"),
    ("index", torch.arange(2), ValueError, r"shape \[3\], got \[2\]"),
    ("index", torch.arange(3)[:, None], ValueError, r"shape \[3\], got \[3, 1\]"),
    ("index", 0, ValueError, r"shape \[3\], got \[\]"),
    ("index", torch.arange(3.0), TypeError, "integers, got torch.float32"),
    ("index", [0, 1, 2.5], TypeError, "integers, got torch.float32"),
    ("index", [True, False, True], TypeError, "integers, got torch.bool"),
    ("index", ["a.png", "b.png", "c.png"], TypeError, "integers, got .*a.png"),
    ("index", [0, 1, None], TypeError, "integers, got .*None"),
    ("index", [0, 1, 2**70], TypeError, f"integers, got .*{2**70}"),
    ("index", {0, 1, 2}, TypeError, "integers, got {0, 1, 2}"),
    ("index", [0, 1, 6], IndexError, "6 is out of range for num_samples=6"),
    ("index", torch.tensor([0, 1, 2**64 - 1], dtype=torch.uint64), IndexError, "out of range"),
]
each_bad_argument = pytest.mark.parametrize(
    ("name", "value", "error", "message"), BAD_ARGUMENTS, ids=[case[0] for case in BAD_ARGUMENTS]
)


def good_arguments():
    return dict(zip(("input", "target", "index"), random_rows([4, 2, 5]), strict=True))


def call_function(criterion, **changes):
    table = {"ema": criterion.ema, "visits": criterion.visits}
    return soft_target_cross_entropy(**good_arguments() | table | changes)


@pytest.fixture
def criterion():
    """A criterion whose table must come through the test as it was."""
    criterion = filled_criterion()
    with table_unchanged(criterion):
        yield criterion


@each_bad_option
def test_constructor_options(name, value, error, message):
    with pytest.raises(error, match=f"{name} must .*{message}"):
        SoftTargetLoss(6, CLASSES, **{name: value})


@each_bad_option
def test_functional_options(criterion, name, value, error, message):
    with pytest.raises(error, match=f"{name} must .*{message}"):
        call_function(criterion, **{name: value})


@pytest.mark.parametrize("name", ["num_samples", "num_classes"])
@pytest.mark.parametrize(
    ("value", "error"), [(0, ValueError), (-1, ValueError), (1e3, TypeError), ([1], TypeError)]
)
def test_table_sizes(name, value, error):
    with pytest.raises(error, match=f"{name} must be") as raised:
        SoftTargetLoss(**{"num_samples": 6, "num_classes": CLASSES, name: value})
    assert f"got {value}" in str(raised.value)


@pytest.mark.parametrize("name", ["beta", "gamma"])
def test_a_refused_rate_keeps_the_old_one(criterion, name):
    rows = random_rows([4, 5])
    before = getattr(criterion, name), criterion(*rows, record=False)
    with pytest.raises(ValueError, match=f"{name} must be between 0 and 1, got 2"):
        setattr(criterion, name, 2)
    assert (getattr(criterion, name), criterion(*rows, record=False)) == before


@each_bad_argument
def test_module_arguments(criterion, name, value, error, message):
    with pytest.raises(error, match=f"{name}.*{message}"):
        criterion(**good_arguments() | {name: value})


@each_bad_argument
def test_functional_arguments(criterion, name, value, error, message):
    with pytest.raises(error, match=f"{name}.*{message}"):
        call_function(criterion, **{name: value})


@pytest.mark.parametrize(
    ("name", "value", "error", "message"), [case for case in BAD_ARGUMENTS if case[0] != "target"]
)
def test_observe_arguments(criterion, name, value, error, message):
    arguments = good_arguments() | {name: value}
    with pytest.raises(error, match=f"{name}.*{message}"):
        criterion.observe(arguments["input"], arguments["index"])


@pytest.mark.parametrize("record", [True, False])
def test_no_index_is_never_a_quiet_cross_entropy(criterion, record):
    logits, target, _ = random_rows([4])
    with pytest.raises(ValueError, match="IndexedDataset") as raised:
        criterion(logits, target, record=record)
    assert "track" in str(raised.value)


def test_classes_in_the_last_dimension(criterion):
    # A sequence model's [batch, length, classes], passed without transposing.
    labels = torch.zeros(2, 3, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"input \[2, 3, 10\], that is shape \[2, 10\]"):
        criterion(torch.zeros(2, 3, CLASSES), labels, labels)


def test_an_infinite_class_weight_is_refused_at_once():
    # F.cross_entropy never reads the weight of an absent class. Here every class gains mass.
    counts = torch.tensor([5, 2, 0])
    with pytest.raises(ValueError, match=r"weight must be finite.*inf"):
        SoftTargetLoss(7, 3, weight=1 / counts)


def test_a_weight_that_requires_a_gradient(criterion):
    criterion.weight = torch.ones(CLASSES, requires_grad=True)
    with pytest.raises(ValueError, match=r"weight\.detach\(\)"):
        criterion(*random_rows([4]))


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("ema", None, TypeError, "a tensor, got NoneType"),
        ("ema", torch.zeros(6, CLASSES).half(), TypeError, "torch.float32, got torch.float16"),
        ("ema", torch.zeros(60), ValueError, r"\[num_samples, num_classes\], got \[60\]"),
        ("ema", torch.zeros(CLASSES, 6).t(), ValueError, r"contiguous, got strides \(1, 6\)"),
        ("ema", torch.zeros(CLASSES).expand(6, -1), ValueError, "contiguous"),
        ("ema", torch.zeros(6, CLASSES, requires_grad=True), ValueError, "not require a gradient"),
        ("ema", torch.zeros(6, CLASSES, device="meta"), ValueError, "device, cpu, got meta"),
        ("visits", [0] * 6, TypeError, "a tensor, got list"),
        ("visits", torch.zeros(6).long(), TypeError, "torch.int32, got torch.int64"),
        ("visits", torch.zeros(5).int(), ValueError, r"shape \[6\], got \[5\]"),
        ("gamma", torch.ones(3), ValueError, r"a scalar tensor, got \[3\]"),
    ],
)
def test_the_tensors_that_only_the_functional_form_takes(criterion, name, value, error, message):
    with pytest.raises(error, match=f"{name} must .*{message}"):
        call_function(criterion, **{name: value})
