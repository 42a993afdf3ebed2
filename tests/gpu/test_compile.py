"""Inductor on a GPU, with and without its CUDA graphs."""

from unittest import mock

import pytest
import torch

from tests.gpu.steps import (
    DEVICE,
    assert_same_bits,
    assert_steps_agree,
    make_batches,
    make_criterion,
    rehearsed,
    take_step,
)
from tests.support.backends import CPU
from tests.support.tables import stored_of

pytestmark = rehearsed


@pytest.mark.parametrize("start", [DEVICE, CPU], ids=["table-on-gpu", "table-on-cpu"])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_steps_match_eager_ones(backend, draws, mode, start):
    torch.compiler.reset()
    criterion, other = (
        make_criterion(backend.name, draws=draws, device=d) for d in (start, DEVICE)
    )
    compiled = torch.compile(criterion, fullgraph=True, mode=mode)

    def check_step(batch):
        torch.compiler.cudagraph_mark_step_begin()
        actual, expected = take_step(compiled, *batch), take_step(other, *batch)
        assert_steps_agree(actual, expected)
        assert_same_bits(actual.stored, expected.stored)

    *settling, last = make_batches(6)
    for batch in settling:
        check_step(batch)

    criterion.gamma = other.gamma = 0.9
    address = stored_of(criterion).data_ptr()
    graph = torch.cuda.CUDAGraph
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay,
    ):
        check_step(last)
    assert stored_of(criterion).data_ptr() == address
    # Inductor gives up its graphs quietly if it meets a mutated input whose address may change.
    assert replay.call_count == (2 if mode == "reduce-overhead" and DEVICE != CPU else 0)
