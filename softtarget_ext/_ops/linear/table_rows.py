"""Operators that copy a batch's rows out of a sampled table, and commit their updates."""

from torch import Tensor

from ... import _compat
from ..._backends import select_backend
from ..._checks import check_draws, check_in_memory, check_samples, check_updates
from ..._operands import SampledTensors, Updates
from ..library import define, table_schema
from ..visits import mark_written, refuse_recomputation


def _gather(
    drawn: Tensor, visits: Tensor, samples: Tensor, counted: Tensor, classes: int, burn_in: int
) -> tuple[Tensor, Tensor]:
    refuse_recomputation()
    check_in_memory(drawn, visits)
    if samples.is_cpu:  # elsewhere this would wait for the device, whose own indexing asserts
        check_samples(samples[counted], len(visits))
        check_draws(SampledTensors(drawn, visits), samples[counted], classes, burn_in)
    samples = samples.where(counted, 0)
    return drawn.index_select(0, samples), visits.index_select(0, samples)


def _fake_gather(
    drawn: Tensor, visits: Tensor, samples: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return drawn.new_empty(samples.shape[0], drawn.shape[1]), visits.new_empty(samples.shape)


def _commit(
    samples: Tensor, drawn: Tensor, visits: Tensor, labels: Tensor, *tensors: Tensor, backend: str
) -> None:
    if _compat.is_inferring_pipeline_shapes():  # the input is made up
        return
    table = SampledTensors(*tensors)
    is_in_table = (samples >= 0) & (samples < len(table.visits))
    updates = Updates(drawn, visits.where(is_in_table, 0), None if table.labels is None else labels)
    check_updates(samples, updates, table)
    check_in_memory(samples, *updates, *table)
    select_backend(backend, drawn).commit(samples, updates, table)
    mark_written(table)


gather_rows = define(
    "gather_rows",
    "(Tensor drawn, Tensor visits, Tensor samples, Tensor counted, int classes, int burn_in)"
    " -> (Tensor, Tensor)",
    _gather,
    _fake_gather,
)
commit_rows = define(
    "commit_rows",
    "(Tensor samples, Tensor new_drawn, Tensor new_visits, Tensor new_labels, "
    f"{table_schema(SampledTensors, is_written=True)}, *, str backend) -> ()",
    _commit,
    lambda *_, backend: None,
)
