"""``auto`` trusts a GPU back end only after it has computed a small problem rightly."""

import copy
import math
from unittest import mock

import pytest
import torch

from softtarget_ext import _backends
from softtarget_ext._backends import BACKENDS
from softtarget_ext._backends.reference import ReferenceBackend
from softtarget_ext._backends.self_check import SIZES, Case, find_fault
from tests.backends.emulator import emulated_backend
from tests.support.batches import (
    CLASSES,
    FLOAT_TYPES,
    class_weights,
    loss_and_gradient,
    random_rows,
)
from tests.support.requirements import require
from tests.support.tables import (
    DRAWS,
    assert_identical,
    assert_same_table,
    each_table,
    filled_criterion,
    table_unchanged,
)

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("fresh_choice"),
]


class Candidate(ReferenceBackend):
    """Stands in for the cuda back end, on the CPU. Its subclasses are wrong on purpose."""

    device_type = "cpu"
    self_check_sizes = SIZES

    def dense_pass(self, batch, table, rule, record, outputs):
        super().dense_pass(self.misread(batch), table, rule, record, outputs)
        self.spoil(batch, outputs)

    def sampled_pass(self, batch, rows, rule, updates, outputs):
        super().sampled_pass(self.misread(batch), rows, rule, updates, outputs)
        self.spoil(batch, outputs)

    def misread(self, batch):
        return batch

    def spoil(self, batch, outputs):
        pass


class FailsToLaunch(Candidate):
    def misread(self, batch):
        raise RuntimeError("no kernel image is available")


class WrongOnShortRows(Candidate):
    def spoil(self, batch, outputs):
        outputs.loss.mul_(1.001 if batch.logits.shape[1] == 10 else 1)


class DropsAnOddRowsEnd(Candidate):
    def spoil(self, batch, outputs):
        if batch.logits.shape[1] % 2:
            outputs.gradient[:, -1] = 0


class WrongOnLongRows(Candidate):
    def misread(self, batch):
        logits = batch.logits.clone()
        logits[:, 2**15 :] *= 0.9
        return batch._replace(logits=logits)


class LeavesAnIgnoredRowUnwritten(Candidate):
    def spoil(self, batch, outputs):
        outputs.gradient[batch.target == -100] = math.nan


class VisitsAnIgnoredRow(Candidate):
    def misread(self, batch):
        return batch._replace(target=batch.target.clamp(min=0))


class TakesRepeatsBackwards(Candidate):
    def dense_pass(self, batch, table, rule, record, outputs):
        super().dense_pass(batch, copy.deepcopy(table), rule, record, outputs)
        super().dense_pass(
            type(batch)(*(each.flip(0) for each in batch)), table, rule, record, None
        )

    def commit(self, samples, updates, table):
        super().commit(samples.flip(0), type(updates)(*(each.flip(0) for each in updates)), table)

    def spoil(self, batch, outputs):
        pass


class WrongOnLargeBatches(Candidate):
    def spoil(self, batch, outputs):
        outputs.gradient[8192:] = 0


class IgnoresUpstream(Candidate):
    def backward(self, gradient, factors, upstream, result):
        return super().backward(gradient, factors, torch.ones_like(upstream), result)


@pytest.fixture
def checks(monkeypatch):
    """The cases that ``auto`` checks."""
    cases = []

    def spy(backend, case):
        cases.append(case)
        return find_fault(backend, case)

    monkeypatch.setattr(_backends, "find_fault", spy)
    return cases


@each_table
@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (FailsToLaunch, "RuntimeError: no kernel image"),
        (WrongOnShortRows, "10 classes.* the loss"),
        (DropsAnOddRowsEnd, "1003 classes.* the gradient"),
        (WrongOnLongRows, "60000 classes"),
        (LeavesAnIgnoredRowUnwritten, "the gradient"),
        (VisitsAnIgnoredRow, "the loss"),
        (TakesRepeatsBackwards, "the averages"),
        (WrongOnLargeBatches, "12288 rows.* the gradient"),
        (IgnoresUpstream, "the gradient"),
    ],
)
def test_a_wrong_back_end_gives_way_to_the_next_and_says_why_once(monkeypatch, draws, kind, cause):
    criterion, rows = filled_criterion(draws=draws and 64), random_rows([4, 2, 5])
    expected = copy.deepcopy(criterion)
    expected.backend = "cpu"
    monkeypatch.setitem(BACKENDS, "cuda", kind())
    with pytest.warns(
        RuntimeWarning, match=f"uses its 'cpu' .*'cuda' .*self-check .*{cause}"
    ) as said:
        assert_identical(loss_and_gradient(criterion, *rows), loss_and_gradient(expected, *rows))
    assert len(said) == 1
    assert_identical(loss_and_gradient(criterion, *rows), loss_and_gradient(expected, *rows))
    assert_same_table(criterion, expected)


def test_it_runs_once_for_each_kind_of_table_and_type(monkeypatch, checks):
    monkeypatch.setitem(BACKENDS, "cuda", Candidate())
    for _ in range(2):
        for draws, dtype in ((None, torch.float32), (None, torch.bfloat16), (DRAWS, torch.float32)):
            filled_criterion(draws=draws)(*random_rows([4], dtype=dtype))
    assert [(case.classes, case.copies) for case in checks] == [*SIZES] * 3


def test_a_pass_in_evaluation_does_not_vouch_for_the_draws(monkeypatch):
    class DrawsZeros(Candidate):
        def commit(self, samples, updates, table):
            super().commit(samples, updates._replace(drawn=0 * updates.drawn), table)

    monkeypatch.setitem(BACKENDS, "cuda", DrawsZeros())
    criterion, (logits, target, index) = filled_criterion(draws=16), random_rows([4])
    criterion.eval().linear(logits, torch.eye(CLASSES), target)
    with pytest.warns(RuntimeWarning, match="the averages"):
        criterion.train()(logits, target, index)


@each_table
@pytest.mark.parametrize("call", ["forward", "linear"])
def test_a_pass_without_metrics_does_not_vouch_for_them(monkeypatch, draws, call):
    class TakesEveryTie(Candidate):
        def spoil(self, batch, outputs):
            if outputs.metrics is not None:
                outputs.metrics[1, batch.target == batch.logits.shape[1] - 1] = 1

    monkeypatch.setitem(BACKENDS, "cuda", TakesEveryTie())
    criterion, (logits, *rest) = filled_criterion(draws=draws), random_rows([4])
    operands = (logits, *rest) if call == "forward" else (logits, torch.eye(CLASSES), *rest)
    getattr(criterion, call)(*operands)
    with pytest.warns(RuntimeWarning, match="the metrics"):
        getattr(criterion, call)(*operands, totals=torch.zeros(5))


def test_the_torch_back_end_refuses_a_capture_by_name():
    criterion = filled_criterion(backend="torch")
    with (
        mock.patch.object(_backends, "is_capturing", return_value=True),
        table_unchanged(criterion),
        pytest.raises(RuntimeError, match="no CUDA graph can hold it"),
    ):
        criterion(*random_rows([4]))


def test_it_touches_no_state_and_no_generator(monkeypatch, checks):
    monkeypatch.setitem(BACKENDS, "cuda", Candidate())
    criterion, rows = filled_criterion(), random_rows([4])
    state = torch.get_rng_state()
    with table_unchanged(criterion):
        criterion(*rows, record=False)
    assert checks
    assert_identical(torch.get_rng_state(), state)


@each_table
def test_the_callers_modes_do_not_fail_it(monkeypatch, checks, draws):
    monkeypatch.setitem(BACKENDS, "cuda", Candidate())
    criterion, (logits, _, index) = filled_criterion(draws=draws), random_rows([4])
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            criterion.observe(logits, index)
    finally:
        torch.set_default_dtype(torch.float32)
    assert checks


def test_it_waits_until_a_capture_is_over(monkeypatch, checks):
    monkeypatch.setitem(BACKENDS, "cuda", Candidate())
    with mock.patch.object(_backends, "is_capturing", return_value=True):
        filled_criterion()(*random_rows([4]))
    assert not checks
    filled_criterion()(*random_rows([4]))
    assert checks


def test_a_named_back_end_is_not_checked(monkeypatch, checks):
    monkeypatch.setitem(BACKENDS, "cuda", Candidate())
    filled_criterion(backend="cuda")(*random_rows([4]))
    assert not checks


def test_neither_bad_operands_nor_a_full_device_count_against_it(monkeypatch):
    monkeypatch.setitem(BACKENDS, "cuda", Candidate())
    criterion = filled_criterion(draws=DRAWS)
    criterion.drawn = torch.zeros(6, 300, dtype=torch.int32)
    with pytest.raises(ValueError, match="1 to 256 draws"):
        criterion(*random_rows([4]))
    with (
        mock.patch.object(Candidate, "misread", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        filled_criterion()(*random_rows([4]))
    filled_criterion()(*random_rows([4]))
    assert _backends.resolve_on_device("auto", torch.device("cpu")) == "cuda"


@each_table
def test_the_emulated_cuda_kernels_pass(monkeypatch, checks, draws):
    monkeypatch.setitem(BACKENDS, "cuda", emulated_backend("shuffled"))
    filled_criterion(draws=draws)(*random_rows([4], dtype=torch.bfloat16))
    assert [(case.classes, case.copies) for case in checks] == [*SIZES]


@pytest.mark.parametrize(("classes", "dtype"), list(zip([1, 2, 37], FLOAT_TYPES, strict=True)))
@pytest.mark.parametrize(
    "features",
    [
        {"has_weight": True, "has_probabilities": True, "with_metrics": True},
        {"draws": 1, "has_probabilities": True},
        {
            "draws": 256,
            "padding": 11,
            "has_weight": True,
            "reduction": "none",
            "with_metrics": True,
        },
    ],
    ids=["dense", "sampled", "padded"],
)
def test_a_right_back_end_passes_whatever_the_call(backend, dtype, classes, features):
    case = Case(backend.device, dtype, classes, loss_dtype=dtype, **features)
    assert find_fault(BACKENDS[backend.name], case) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("call", ["dense", "sampled", "linear"])
def test_triton_is_checked_on_the_variants_that_the_call_compiles(monkeypatch, call):
    triton = BACKENDS["triton"]
    require(not triton.why_unavailable(torch.device("cpu")), "Triton is not installed")
    from softtarget_ext._backends.triton.variant import Variant

    monkeypatch.setitem(BACKENDS, "cuda", triton)
    monkeypatch.setattr(triton, "device_type", "cpu")
    criterion = filled_criterion(draws=None if call == "dense" else DRAWS, weight=class_weights())
    logits, target, index = random_rows([4, 2, 5], dtype=torch.bfloat16)
    head = (torch.eye(CLASSES).bfloat16(),) if call == "linear" else ()

    def variants_of_a_step():
        with mock.patch.object(Variant, "launch", autospec=True, side_effect=Variant.launch) as spy:
            loss = criterion.linear if head else criterion
            loss(logits.requires_grad_(), *head, target, index).backward()
        return spy.call_count, {each.args[0] for each in spy.call_args_list}

    (first_launches, first), (launches, later) = variants_of_a_step(), variants_of_a_step()
    assert first_launches > launches
    assert first == later
