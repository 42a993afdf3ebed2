"""Keeps a distributed checkpoint from mixing tables that differ between ranks.

Its planner takes tensors of one name for copies of each other, and saves each name from any one
rank: the averages from this one, and the visits from that. So a table's entries in the plan carry
a checksum, and only equal ones count as copies.

Importing distributed checkpoints is slow, so this file is imported only in a distributed job.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from .exchange import checksum


def compared_when_saved(tensor: Tensor) -> Tensor:
    """A view of one of a table's tensors, for ``state_dict``."""
    if type(tensor) is not Tensor or tensor.is_meta or not tensor.dim():
        return tensor
    return tensor.as_subclass(_Replica)


class _Replica(Tensor):
    """Takes part in the planning of a distributed checkpoint, and pickles as a plain tensor."""

    def __create_write_items__(self, fqn: str, _: Any) -> list[WriteItem]:
        plain, offsets = self.as_subclass(Tensor), torch.Size([0] * self.dim())
        data = TensorWriteData(
            chunk=ChunkStorageMetadata(offsets, plain.size()),
            properties=TensorProperties.create_from_tensor(plain),
            size=plain.size(),
        )
        index = _ComparedIndex(fqn, offsets, None, checksum(plain))
        return [WriteItem(index, WriteItemType.SHARD, tensor_data=data)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


@dataclasses.dataclass(frozen=True)
class _ComparedIndex(MetadataIndex):
    """The coordinator drops the copies, and numbers the entries that are left in ``index``."""

    checksum: int = 0

    def __post_init__(self) -> None:
        if self.index:  # the coordinator's errors reach every rank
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
