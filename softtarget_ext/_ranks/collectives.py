"""The collectives of one call, which a rank either finishes or is known not to have finished."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_Result = TypeVar("_Result")


@dataclasses.dataclass
class _Progress:
    calls: int = 0
    is_midway: bool = False


# By group and not by criterion, since collectives are matched by their order in the group.
_PROGRESS: "weakref.WeakKeyDictionary[Any, _Progress]" = weakref.WeakKeyDictionary()


class Collectives:
    """Call :meth:`finish` after the last collective that the other ranks expect."""

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device) -> None:
        self.device = device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.interrupt: BaseException | None = None  # to be raised when the call is over
        self._group = group
        self._progress = _PROGRESS.setdefault(group or dist.group.WORLD, _Progress())

    @property
    def is_midway(self) -> bool:
        """Whether other ranks may be waiting in a collective that this one has not reached."""
        return self._progress.is_midway

    def begin(self) -> int:
        """The number of this call among the group's, from 1. It is the same on every rank."""
        if self._progress.is_midway:
            raise RuntimeError(
                "an earlier SoftTarget call stopped in the middle of its exchange with the other "
                "ranks, so this rank's collectives no longer match theirs. Restart the job from "
                "a checkpoint"
            )
        self._progress.is_midway = True
        self._progress.calls += 1
        return self._progress.calls

    def finish(self) -> None:
        self._progress.is_midway = False

    def all_gather(self, own: Tensor) -> Tensor:
        """Every rank's vector, one to a row."""
        gathered = own.new_empty(self.size * len(own))
        # torch 2.11 has only the second name, which later versions deprecate and may remove.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        self._wait(gather(gathered, own, self._group, async_op=True))
        return gathered.view(self.size, -1)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send so many rows to each rank, and return those that arrive, in rank order."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        self._wait(dist.all_to_all_single(arrived, rows, received, sent, self._group, True))
        return arrived

    def all_gather_objects(self, own: Any) -> dict[int, Any]:
        """Each rank's object, under its number in the whole job."""
        objects = [None] * self.size
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):  # for NCCL
            dist.all_gather_object(objects, own, self._group)
        return dict(zip(dist.get_process_group_ranks(self._group), objects, strict=True))

    def to_list(self, tensor: Tensor) -> Any:
        """Waits for the device, which under NCCL is where the host waits for the other ranks."""
        return self._despite_interrupt(tensor.tolist)

    def _wait(self, work: Any) -> None:
        self._despite_interrupt(work.wait)

    def _despite_interrupt(self, wait: Callable[[], _Result]) -> _Result:
        # A signal's handler raises as soon as a wait returns, while the other ranks go on to the
        # next collective. If the collective itself failed, the second wait raises too.
        try:
            return wait()
        except BaseException as error:
            result = wait()
            self.interrupt = error
            return result
