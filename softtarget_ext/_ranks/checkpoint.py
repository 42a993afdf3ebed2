"""Keeps a checkpoint from mixing tables that differ between ranks, or holding a part of one.

The planner takes tensors of one name for copies of each other, and saves each name from any one
rank: the averages from this one, and the visits from that. So a table's entries in the plan carry
a checksum, and only equal ones count as copies. The same goes for the blocks of sharded tables,
which also refuse to be pickled: such a file would look like the whole table.

Importing distributed checkpoints is slow, so this file is imported only in a distributed job.
"""

import dataclasses
from collections import OrderedDict
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from .._tables.tables import BLOCK_IS_NOT_THE_TABLE
from .exchange import checksum


def compared_when_saved(tensor: Tensor) -> Tensor:
    """A view of one of a table's tensors, for ``state_dict``."""
    if tensor.is_meta or not tensor.dim():
        return tensor
    if hasattr(tensor, "device_mesh"):
        # An attribute and not a subclass, since asynchronous saves copy a DTensor's attributes.
        vars(tensor)["__create_write_items__"] = _Block(is_whole=tensor.device_mesh.size() == 1)
        return tensor
    return tensor.as_subclass(_Replica) if type(tensor) is Tensor else tensor


def _write_item(fqn: str, part: Tensor, first_row: int, size: torch.Size, parts: int) -> WriteItem:
    offsets = torch.Size([first_row, *[0] * (part.dim() - 1)])
    data = TensorWriteData(
        chunk=ChunkStorageMetadata(offsets, part.size()),
        properties=TensorProperties.create_from_tensor(part),
        size=size,
    )
    index = _ComparedIndex(fqn, offsets, None, checksum(part), parts)
    return WriteItem(index, WriteItemType.SHARD, tensor_data=data)


class _Replica(Tensor):
    """Takes part in the planning of a distributed checkpoint, and pickles as a plain tensor."""

    def __create_write_items__(self, fqn: str, _: Any) -> list[WriteItem]:
        return [_write_item(fqn, self.as_subclass(Tensor), 0, self.size(), 1)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


class _Block:
    """Does that planning for a DTensor, and keeps ``torch.save`` from pickling it."""

    def __init__(self, is_whole: bool) -> None:
        self.is_whole = is_whole  # the group has one rank

    def __call__(self, fqn: str, table: Any) -> list[WriteItem]:
        block, mesh = table.to_local(), table.device_mesh
        if not len(block):
            return []
        rows = -(-len(table) // mesh.size())
        blocks = -(-len(table) // rows)  # those that are not empty
        return [_write_item(fqn, block, mesh.get_coordinate()[0] * rows, table.size(), blocks)]

    def __reduce__(self) -> Any:
        if not self.is_whole:
            raise RuntimeError(BLOCK_IS_NOT_THE_TABLE)
        return OrderedDict, ()  # which weights_only allows; the file must not name this class

    def __deepcopy__(self, memo: Any) -> "_Block":
        return self


# An asynchronous save may hand the state to a process of its own.
ForkingPickler.register(_Block, lambda block: (_Block, (block.is_whole,)))


@dataclasses.dataclass(frozen=True)
class _ComparedIndex(MetadataIndex):
    """The coordinator drops the copies, and numbers the entries that are left in ``index``."""

    checksum: int = 0
    parts: int = 1  # how many entries one table has

    def __post_init__(self) -> None:
        if (self.index or 0) >= self.parts:  # the coordinator's errors reach every rank
            raise ValueError(
                f"ranks hold different SoftTarget tables under {self.fqn!r}, and a distributed "
                "checkpoint would keep a mixture of them. With sync=False or a process_group, "
                "save each table under a key of its own, such as f'criterion_{rank}'. Otherwise "
                "the table was changed on some ranks only"
            )

    def __reduce__(self) -> Any:
        if self.index is None:
            return _ComparedIndex, dataclasses.astuple(self)
        # Numbered, and so bound for the checkpoint, which must not name this class.
        return MetadataIndex, (self.fqn, self.offset, self.index)
