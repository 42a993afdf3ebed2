"""Keeps a distributed checkpoint from mixing tables that differ between ranks.

It takes plain tensors of one name for copies of each other, and saves each name from any one rank:
the averages from this one, and the visits from that.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .checksum import checksum


def compared_when_saved(tensor: Tensor) -> Tensor:
    """A view of one of a table's tensors, for ``state_dict``."""
    has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if not has_peers or type(tensor) is not Tensor or tensor.is_meta or not tensor.dim():
        return tensor
    return tensor.as_subclass(_Replica)


class _Replica(Tensor):
    """Takes part in the planning of a distributed checkpoint, and pickles as a plain tensor."""

    def __create_write_items__(self, fqn: str, _: Any) -> list[Any]:
        from .checkpoint_plan import write_item  # importing distributed checkpoints is slow

        plain = self.as_subclass(Tensor)
        return [write_item(fqn, plain, checksum(plain))]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()
