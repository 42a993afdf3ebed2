"""``totals=``, in each mode and form of call. The contract suite checks each row's metrics."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.ranks.steps import Traffic
from tests.support.batches import CLASSES, class_weights, random_rows
from tests.support.metrics import assert_metrics, expected_totals
from tests.support.tables import (
    DRAWS,
    assert_identical,
    assert_same_table,
    each_table,
    filled_criterion,
    table_unchanged,
)

each_call = pytest.mark.parametrize("call", ["forward", "linear"])
each_mode = pytest.mark.parametrize("training", [True, False], ids=["training", "evaluation"])


def run(criterion, call, rows, **keywords):
    """Either call on the same logits, since the head is the identity."""
    if call == "forward":
        return criterion(*rows, **keywords)
    identity = torch.eye(CLASSES, dtype=rows.logits.dtype)
    return criterion.linear(rows.logits, identity, rows.target, rows.index, **keywords)


def batch(dtype=torch.float32):
    """One row is ignored, and one is correct. Samples 3, 4 and 5 have averages."""
    rows = random_rows([4, 2, 0, 5, 3], dtype=dtype)
    rows.target[3], rows.logits[1, rows.target[1]] = -100, 9
    rows.logits.requires_grad_()
    return rows


@each_table
@each_call
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("mode", ["training", "unrecorded", "offline", "evaluation", "no_grad"])
def test_a_call_adds_its_metrics_and_is_otherwise_the_same(draws, call, mode, dtype):
    options = {"weight": class_weights(), "label_smoothing": 0.1, "online": mode != "offline"}
    criterion = filled_criterion(draws=draws, **options).train(mode != "evaluation")
    plain, rows, totals = copy.deepcopy(criterion), batch(dtype), torch.ones(5, dtype=torch.float64)
    with torch.set_grad_enabled(mode != "no_grad"):
        loss = run(criterion, call, rows, record=mode != "unrecorded", totals=totals)
        assert_identical(loss, run(plain, call, rows, record=mode != "unrecorded"))
    assert_same_table(criterion, plain)
    had_average = (rows.index > 2) & (mode not in ("evaluation", "no_grad"))
    assert_metrics(totals, 1 + expected_totals(rows.logits, rows.target, had_average))
    assert not totals.requires_grad


@each_mode
@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_every_shape_of_input(training, shape, probabilities):
    index = torch.arange(torch.Size(shape).numel())
    logits, target, _ = rows = random_rows(index, probabilities=probabilities)

    def shaped(values):
        values = values.view(shape + values.shape[1:])
        return values.movedim(-1, 1) if values.dim() == 3 else values

    totals = torch.zeros(5)
    filled_criterion().train(training)(*map(shaped, rows), totals=totals)
    assert_metrics(totals, expected_totals(logits, target, (index > 2) & training))


def test_a_head_that_backward_computes_again_counts_once():
    criterion, rows = filled_criterion(draws=DRAWS, reduction="none"), batch()
    weight, bias, totals = torch.randn(CLASSES, CLASSES), torch.randn(CLASSES), torch.zeros(5)
    options = {"linear_bias": bias, "logit_scale": 0.5, "softcap": 4.0, "totals": totals}
    criterion.linear(rows.logits, weight, rows.target, rows.index, **options).sum().backward()
    logits = 4 * torch.tanh(0.5 * F.linear(rows.logits, weight, bias) / 4)
    assert_metrics(totals, expected_totals(logits, rows.target, rows.index > 2))


@each_table
@each_call
@each_mode
def test_a_compiled_call_adds_the_same(draws, call, training):
    torch.compiler.reset()
    criterion, rows = filled_criterion(draws=draws).train(training), batch()
    eager, totals, expected = copy.deepcopy(criterion), torch.zeros(5), torch.zeros(5)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        compiled(criterion, call, rows, totals=totals).backward()
        run(eager, call, rows, totals=expected)
    assert totals[0] == 8
    assert_identical(totals, expected)
    assert_same_table(criterion, eager)


@pytest.mark.sweep
def test_inductor_adds_the_same():
    torch.compiler.reset()
    criterion, rows, totals = filled_criterion(draws=DRAWS), batch(), torch.zeros(5)
    torch.compile(criterion, fullgraph=True)(*rows, totals=totals).backward()
    assert_metrics(totals, expected_totals(rows.logits, rows.target, rows.index > 2))


@each_table
@each_call
@each_mode
def test_metrics_add_no_wait_for_the_device(draws, call, training):
    criterion, rows = filled_criterion(draws=draws).train(training), batch()
    with Traffic() as without:
        run(criterion, call, rows)
    with Traffic() as with_totals:
        run(criterion, call, rows, totals=torch.zeros(5))
    assert with_totals.waits == without.waits


def made_for_inference():
    with torch.inference_mode():
        return torch.zeros(5)


@each_call
@each_mode
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [0.0] * 5, TypeError, "must be a tensor"),
        (lambda: torch.zeros(5, dtype=torch.int64), TypeError, "must be float32 or float64"),
        (lambda: torch.zeros(5, dtype=torch.bfloat16), TypeError, "must be float32 or float64"),
        (lambda: torch.zeros(2, 5), ValueError, r"must have shape \[5\]"),
        (lambda: torch.zeros(5, device="meta"), ValueError, "must be on the input's device"),
        (lambda: torch.zeros(5, requires_grad=True), ValueError, "must not require a gradient"),
        (lambda: torch.zeros(1).expand(5), ValueError, "must have five elements of its own"),
        (made_for_inference, ValueError, "was made under inference_mode"),
    ],
)
def test_bad_totals_are_refused_before_any_visit(call, training, make, error, message):
    criterion = filled_criterion(draws=DRAWS).train(training)
    with table_unchanged(criterion), pytest.raises(error, match=f"totals {message}"):
        run(criterion, call, batch(), totals=make())


@each_table
@each_call
def test_a_refused_call_adds_nothing(draws, call):
    rows, totals = batch(), torch.zeros(5)
    rows.index[-1] = 6
    with pytest.raises(IndexError, match="index 6 is out of range"):
        run(filled_criterion(draws=draws), call, rows, totals=totals)
    assert not totals.any()
