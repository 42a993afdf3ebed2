"""The kinds of table: what each keeps of a sample, and how it is saved and loaded."""

import torch

from .._operands import MAX_DRAWS
from .._options import checked_count
from .dense import DenseTable
from .sampled import SampledTable
from .sharded import ShardedTable
from .table import Table

__all__ = ["ShardedTable", "Table", "make_table"]


def make_table(
    num_samples: int,
    num_classes: int,
    burn_in: int,
    draws: int | None,
    device: torch.device,
    shard: bool = False,
) -> Table:
    num_samples = checked_count("num_samples", num_samples, 1, 2**63 - 1)
    num_classes = checked_count("num_classes", num_classes, 1, 2**30)
    if draws is None:
        if shard:
            raise ValueError("shard=True needs a sampled table: pass draws too, such as draws=16")
        return DenseTable(num_samples, num_classes, burn_in, device)
    draws = checked_count("draws", draws, 1, MAX_DRAWS)
    return (ShardedTable if shard else SampledTable)(
        num_samples, num_classes, burn_in, device, draws
    )
