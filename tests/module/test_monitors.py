"""Warnings about a loss that does nothing, and about labels that changed inside a graph."""

from unittest import mock

import pytest
import torch

from softtarget_ext import SoftTargetLoss, SoftTargetWarning
from softtarget_ext._module.monitors import LabelMonitor
from tests.support.batches import CLASSES, random_rows
from tests.support.tables import each_table

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")


def run_epochs(criterion, epochs, backward=True, call=None):
    for index in torch.arange(6).repeat(epochs).split(3):
        logits = torch.randn(3, CLASSES, requires_grad=True)
        loss = (call or criterion)(logits, index, index)
        if backward:
            loss.backward()


def test_training_in_evaluation_mode_warns_once():
    criterion = SoftTargetLoss(6, CLASSES).eval()
    run_epochs(criterion, 1)
    with pytest.warns(
        SoftTargetWarning, match=r"evaluation mode.*criterion\.train\(\)"
    ) as warnings:
        run_epochs(criterion, 5)
    assert len(warnings) == 1


def test_evaluation_and_attacks_between_epochs_do_not_warn():
    criterion = SoftTargetLoss(6, CLASSES)
    run_epochs(criterion.eval(), 5, backward=False)
    for _ in range(3):
        run_epochs(criterion.train(), 1)
        run_epochs(criterion.eval(), 1)


@pytest.mark.parametrize("uses_targets", [False, True], ids=["online=False", "targets"])
def test_nothing_observed_past_burn_in_warns_once(uses_targets):
    criterion = SoftTargetLoss(6, CLASSES, online=uses_targets)
    call = (lambda z, y, i: (z * criterion.targets(y, i)).sum()) if uses_targets else None
    run_epochs(criterion, criterion.burn_in, call=call)
    with pytest.warns(SoftTargetWarning, match=r"no sample has an average.*refresh") as warnings:
        run_epochs(criterion, 3, call=call)
    assert len(warnings) == 1


def test_an_observation_when_burn_in_ends_is_in_time():
    criterion = SoftTargetLoss(6, CLASSES, online=False)
    run_epochs(criterion, criterion.burn_in)
    criterion.observe(torch.randn(6, CLASSES), range(6))
    run_epochs(criterion, 3)


def test_an_images_index_expanded_over_its_pixels_warns_at_once():
    labels, index = torch.randint(CLASSES, (2, 4, 4)), torch.arange(2)[:, None, None]
    with pytest.warns(SoftTargetWarning, match="an image's index repeated for each pixel"):
        SoftTargetLoss(2, CLASSES)(torch.randn(2, CLASSES, 4, 4), labels, index.expand_as(labels))


@each_table
@pytest.mark.parametrize("then", ["call", "eval", "state_dict"])
def test_a_change_inside_a_compiled_graph_is_reported_afterwards(draws, then):
    torch.compiler.reset()
    criterion, rows = SoftTargetLoss(6, CLASSES, draws=draws), random_rows([4, 2])
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    for labels in ([1, 2], [1, 3]):
        compiled(*rows._replace(target=torch.tensor(labels)))
    with pytest.warns(SoftTargetWarning, match="sample 2 had label 2 and now has label 3"):
        criterion(*random_rows([0])) if then == "call" else getattr(criterion, then)()


class OnGpu:
    """Label changes on a device that runs ``lag`` calls behind the host."""

    is_cuda, device = True, None

    def __init__(self, lag):
        self.values, self.lag = torch.zeros(4, dtype=torch.int64), lag

    def to(self, device, non_blocking):
        assert non_blocking
        self._arrivals = iter([False] * self.lag + [True])
        return self.values.clone()

    def record_event(self):
        return mock.Mock(spec=["query"], query=lambda: next(self._arrivals))


@pytest.mark.parametrize("lag", [0, 30])
@pytest.mark.parametrize("quiet_calls", [0, 1, 20])
def test_on_a_gpu_a_change_is_reported_within_100_calls_with_no_wait(monkeypatch, lag, quiet_calls):
    monitor, changes = LabelMonitor(), OnGpu(lag)
    monkeypatch.setattr(monitor, "_can_read", lambda _: not monitor.has_warned)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: changes)
    for _ in range(quiet_calls):
        monitor.poll(changes)
    changes.values[:] = torch.tensor([1, 5, 2, 3])
    with pytest.warns(SoftTargetWarning, match="sample 5 had label 2"):  # noqa: PT031
        for _ in range(100):
            monitor.poll(changes)
