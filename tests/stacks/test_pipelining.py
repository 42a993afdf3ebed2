"""A pipeline runs the loss on made-up tensors to infer shapes, which must not count as a visit."""

import pytest
import torch
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from tests.support.problem import CLASSES, assert_same_bits, draw, new_criterion
from tests.support.world import on_every_rank


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("form", ["dense", "sampled", "linear", "compiled"])
@on_every_rank
def test_only_the_micro_batches_are_recorded(rank, size, form):
    options = {"burn_in": 0, "sync": False, "draws": 4 if form in ("sampled", "linear") else None}
    criterion, expected = new_criterion(**options), new_criterion(**options)
    call = torch.compile(criterion, backend="aot_eager") if form == "compiled" else criterion

    def loss_of(outputs, target):
        labels, index = target.unbind(1)
        if form == "linear":
            return criterion.linear(outputs, torch.eye(CLASSES), labels, index)
        return call(outputs, labels, index)

    layer = torch.nn.Linear(CLASSES, CLASSES, bias=False)
    torch.nn.init.eye_(layer.weight)
    stage = PipelineStage(layer, rank, size, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=loss_of)
    (logits, labels, _), index = draw(8, 0), torch.arange(8)
    if rank == 0:
        schedule.step(logits)
        return
    schedule.step(target=torch.stack([labels, index], 1))
    expected(logits, labels, index)
    assert_same_bits(criterion, expected)
