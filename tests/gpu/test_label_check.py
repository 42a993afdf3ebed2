"""A changed label reaches the host with no synchronisation, also from inside a graph."""

import pytest
import torch

from softtarget_ext import SoftTargetWarning
from tests.gpu.steps import (
    CLASSES,
    DEVICE,
    SAMPLES,
    CapturedStep,
    forbidding_synchronisation,
    make_criterion,
    rehearsed,
    take_step,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning"),
]

WARNING = "sample 5 had label 5 and now has label 77"


def batch_and_relabelled():
    """Every sample with its own number as its label, and the same with sample 5's label changed."""
    logits, index = (
        torch.randn(SAMPLES, CLASSES, device=DEVICE),
        torch.arange(SAMPLES, device=DEVICE),
    )
    return (logits, index, index), (logits, index.where(index != 5, 77), index)


def train(criterion, batch, steps):
    for _ in range(steps):
        with forbidding_synchronisation():
            take_step(criterion, *batch)
        criterion.visits.cpu()  # a GPU that other tests share may fall far behind the host


@rehearsed
@pytest.mark.parametrize("steps_before", [1, 2, 40])
def test_a_changed_label_warns_within_100_calls(backend, draws, steps_before):
    criterion = make_criterion(backend.name, draws=draws)
    batch, relabelled = batch_and_relabelled()
    train(criterion, batch, steps_before)
    with pytest.warns(SoftTargetWarning, match=WARNING) as warnings:
        train(criterion, relabelled, 100 if DEVICE.type == "cuda" else 1)
    assert sum(warning.category is SoftTargetWarning for warning in warnings) == 1


@pytest.mark.parametrize("method", ["eval", "state_dict"])
def test_a_change_in_a_replayed_graph_warns_when_the_host_next_looks(backend, draws, method):
    criterion = make_criterion(backend.name, draws=draws)
    batch, relabelled = batch_and_relabelled()
    replay = CapturedStep(criterion, batch)
    replay(*batch)
    replay(*batch)
    getattr(criterion, method)()
    criterion.train()
    replay(*relabelled)
    with pytest.warns(SoftTargetWarning, match=WARNING):
        getattr(criterion, method)()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_change_in_a_compiled_graph_warns_at_eval(backend, draws, mode):
    torch.compiler.reset()
    criterion = make_criterion(backend.name, draws=draws)
    compiled = torch.compile(criterion, fullgraph=True, mode=mode)
    batch, relabelled = batch_and_relabelled()
    for rows in (batch, batch, batch, relabelled):
        torch.compiler.cudagraph_mark_step_begin()
        take_step(compiled, *rows)
    with pytest.warns(SoftTargetWarning, match=WARNING):
        criterion.eval()
