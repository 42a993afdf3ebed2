"""A dense table on every rank: each rank receives the others' logits and replays their rows."""

from collections.abc import Callable
from typing import Any

from .._checks import check_operands
from .._operands import Batch, Rule, TableTensors
from .._ops.cross_entropy import update_table
from .._ops.inputs import to_weight
from .call import Call, Header
from .logits import BatchFormat, exchange_rows, format_of
from .ranges import Ranges


def record(
    call: Call,
    batch: Batch | None,
    tensors: TableTensors,
    rule: Rule,
    compute: Callable[[Any, TableTensors, Rule], Any],
) -> Any:
    """Replay the lower ranks' rows, ``compute`` this rank's, then replay the higher ranks'."""
    header, ranges = Header(), None
    if batch is not None:
        with call.raising_together():
            check_operands(batch, tensors, rule)
            ranges = Ranges(batch, call.table, rule.options.ignore_index)
            header = Header(has_batch=True, **format_of(batch)._asdict())
    headers = call.agree(header, ranges)
    formats = [BatchFormat(each.rows, each.target_dtype, each.logit_dtype) for each in headers]
    earlier, later = exchange_rows(batch, formats, tensors[0], call.collectives)
    call.collectives.finish()

    _replay(earlier, tensors, rule)
    result = None if batch is None else compute(batch, tensors, rule)
    _replay(later, tensors, rule)
    call.note_finished()
    return result


def _replay(batches: list[Batch], tensors: TableTensors, rule: Rule) -> None:
    for batch in batches:
        weight = to_weight(rule.weight, batch.logits)  # another rank's logits may be float64
        update_table(batch, tensors, rule._replace(weight=weight))
