"""Work goes to the current stream, and the host never waits for it."""

import pytest
import torch

from softtarget_ext.functional import sampled_soft_target_cross_entropy, soft_target_cross_entropy
from tests.gpu.steps import (
    ROWS,
    SPANNING_ROWS,
    assert_same_bits,
    forbidding_synchronisation,
    make_batches,
    make_criterion,
    take_step,
)
from tests.support.tables import stored_of

pytestmark = pytest.mark.gpu

INDEX_FORMS = {
    "device": lambda index: index,
    "device-int32": lambda index: index.int(),
    "cpu": lambda index: index.cpu(),
    "cpu-int32": lambda index: index.cpu().int(),
    "pinned": lambda index: index.cpu().pin_memory(),  # as DataLoader(pin_memory=True) gives it
    "numpy": lambda index: index.cpu().numpy(),
    "list": lambda index: index.tolist(),
}


def stall_stream():
    """For tens of milliseconds, so that the host and any other stream get far ahead."""
    torch.cuda._sleep(10**8)


def arrive_late(value):
    """A copy of ``value`` that is NaN to any kernel that does not queue behind this stream."""
    copy = torch.full_like(value, torch.nan)
    torch.cuda.synchronize()
    stall_stream()
    return copy.copy_(value)


def test_forward_and_backward_queue_on_the_current_stream(backend, draws):
    criterion, other = (make_criterion(backend.name, draws=draws) for _ in range(2))
    for logits, labels, index in make_batches(3):
        expected = take_step(other, logits, labels, index)
        with torch.cuda.stream(torch.cuda.Stream()):  # a new one each time: none may be remembered
            logits = arrive_late(logits).requires_grad_()
            loss = criterion(logits, labels, index)
            loss.backward(arrive_late(torch.full_like(loss, 4)))
        torch.cuda.synchronize()
        assert_same_bits((loss, logits.grad / 4, stored_of(criterion), criterion.visits), expected)


@pytest.mark.parametrize("form", INDEX_FORMS)
def test_a_step_never_waits_for_the_device(backend, draws, form):
    criterion, other = (make_criterion(backend.name, draws=draws) for _ in range(2))
    for logits, labels, index in make_batches(3):
        expected = take_step(other, logits, labels, index)
        index = INDEX_FORMS[form](index)
        with forbidding_synchronisation():
            actual = take_step(criterion, logits, labels, index)
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("rows", [ROWS, SPANNING_ROWS])
def test_no_other_call_waits_for_the_device(backend, draws, rows):
    ((logits, labels, index),) = make_batches(1, rows, samples=rows, classes=10)
    function = soft_target_cross_entropy if draws is None else sampled_soft_target_cross_entropy

    def use(criterion):
        criterion.reset()
        criterion.beta, criterion.gamma = 0.9, 0.25
        criterion.observe(logits, index)
        function(
            logits, labels, index, stored_of(criterion), criterion.visits, backend=backend.name
        )
        return take_step(criterion, logits, labels, index, record=False)

    criterion = make_criterion(backend.name, rows, 10, draws=draws, weight=torch.rand(10))
    expected = use(criterion)
    with forbidding_synchronisation():
        actual = use(criterion)
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("form", ["cpu", "pinned"])
def test_the_caller_may_reuse_a_host_index_at_once(backend, draws, form):
    criterion, other = (make_criterion(backend.name, draws=draws) for _ in range(2))
    for logits, labels, index in make_batches(3):
        expected = take_step(other, logits, labels, index)
        on_host = INDEX_FORMS[form](index)
        stall_stream()
        actual = take_step(criterion, logits, labels, on_host)
        on_host.zero_()
        assert_same_bits(actual, expected)
