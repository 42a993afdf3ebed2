"""A table is in memory shared between processes only after ``share_memory()``.

``torch.multiprocessing`` shares every tensor that it sends. Ranks that were started with one
criterion would then each write every visit into the same table.
"""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from .table import Table


def is_share_memory(fn: Callable[[Tensor], Tensor]) -> bool:
    """Whether ``fn`` is what ``share_memory()`` applies to the tensors of a module."""
    probe = torch.empty(0, dtype=torch.int32, device="cpu")
    return fn(probe) is probe and probe.is_shared()


def share(table: Table) -> None:
    for tensor in table.tensors:
        if tensor is not None and not tensor.is_meta:
            tensor.share_memory_()
    table.shares_memory = True


def make_private(table: Table) -> None:
    """Copy a table on the CPU out of shared memory, if it is there."""
    if table.device.type == "cpu" and any(t is not None and t.is_shared() for t in table.tensors):
        table.restore(_cloned(table.tensors._asdict()))
        table.shares_memory = False


def tensors_to_pickle(table: Table) -> dict[str, Tensor]:
    tensors = table.tensors._asdict()
    return tensors if table.shares_memory else _CopiedByReceiver(tensors)


class _CopiedByReceiver(dict[str, Tensor]):
    """Unpickles as a plain dict, whose tensors are copies if multiprocessing sent it."""

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _cloned(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    with torch.inference_mode(False):  # or training could not update them
        return {name: tensor.clone() for name, tensor in tensors.items()}


ForkingPickler.register(_CopiedByReceiver, lambda tensors: (_cloned, (dict(tensors),)))
