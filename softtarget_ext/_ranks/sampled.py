"""A sampled table on every rank: each rank draws for its own rows, and all commit all the draws."""

from typing import Any

import torch
from torch import Tensor

from .._checks import check_in_memory
from .._operands import Rule, SampledTensors
from .call import Call, Header
from .gathered import Compute, GatheredRows, commit
from .ranges import Ranges, Rows


def record(
    call: Call, batch: Rows | None, tensors: SampledTensors, rule: Rule, compute: Compute
) -> Any:
    """``compute`` comes before the headers, so that they can report any error that it raises."""
    header, ranges, result = Header(), None, None
    own = tensors.drawn.new_empty(0, tensors.drawn.shape[1] + 4)
    if batch is not None:
        with call.raising_together():
            check_in_memory(*tensors)
            ranges = Ranges(batch, call.table, rule.options.ignore_index)
            samples = batch.samples.where(ranges.is_used, 0)
            drawn, visits = (tensor.index_select(0, samples) for tensor in tensors[:2])
            rows = GatheredRows(batch, ranges, drawn, visits)
            result = rows.run(compute, rule)
            own = torch.cat([samples.view(torch.int32).view(-1, 2), rows.updates()], 1)
            header = Header(rows=len(own), has_batch=True)
    most = max(each.rows for each in call.agree(header, ranges))
    joined = _all_gather_padded(call, own, most) if most else own
    call.collectives.finish()

    commit(joined[:, :2].reshape(-1).view(torch.int64), joined[:, 2:], tensors, rule)
    call.note_finished()
    return result


def _all_gather_padded(call: Call, own: Tensor, rows: int) -> Tensor:
    """All ranks' rows in rank order. Padding has visits of 0, which a commit skips."""
    width = own.shape[1]
    if len(own) < rows:
        own = torch.cat([own, own.new_zeros(rows - len(own), width)])
    return call.collectives.all_gather(own.view(-1)).view(-1, width)
