"""An entry in a distributed checkpoint's plan that refuses to be merged with a different tensor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


def write_item(fqn: str, tensor: Tensor, checksum: int) -> WriteItem:
    """What the default planner makes of a plain tensor, with the checksum in its index."""
    offsets = torch.Size([0] * tensor.dim())
    data = TensorWriteData(
        chunk=ChunkStorageMetadata(offsets, tensor.size()),
        properties=TensorProperties.create_from_tensor(tensor),
        size=tensor.size(),
    )
    index = _checked_index(fqn, offsets, dist.get_rank(), checksum)
    return WriteItem(index, WriteItemType.TENSOR, tensor_data=data)


class _CheckedIndex(MetadataIndex):
    """The coordinator compares the ranks' indices to find copies. Its errors reach every rank."""

    rank = 0
    checksum: int | None = None  # the planner's own copies of an index have none

    def __hash__(self) -> int:
        return super().__hash__()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MetadataIndex):
            return NotImplemented
        if (self.fqn, self.offset) != (other.fqn, other.offset):
            return False
        if isinstance(other, _CheckedIndex) and len({self.checksum, other.checksum} - {None}) > 1:
            first, second = sorted((self.rank, other.rank))
            raise RuntimeError(
                f"ranks {first} and {second} hold different SoftTarget tables under {self.fqn!r}, "
                "and a distributed checkpoint would keep a mixture of them. With sync=False or "
                "a process_group, save each table under a key of its own, such as "
                "f'criterion_{rank}'. Otherwise the table was changed on some ranks only"
            )
        return True

    def __reduce__(self) -> Any:
        if self.checksum is None:  # bound for the checkpoint, which must not name this class
            return MetadataIndex, (self.fqn, self.offset, self.index)
        return _checked_index, (self.fqn, self.offset, self.rank, self.checksum)


def _checked_index(fqn: str, offset: torch.Size, rank: int, checksum: int) -> _CheckedIndex:
    index = _CheckedIndex(fqn, offset)
    vars(index).update(rank=rank, checksum=checksum)
    return index
