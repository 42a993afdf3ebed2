"""A sampled table of which each rank holds one block of samples."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .. import _compat
from .._operands import StoredTensors
from .sampled import SampledTable
from .table import in_gigabytes

RankAndSize = tuple[int, int]  # this rank's number in its group, and the group's size
ALONE = (0, 1)


class ShardedTable(SampledTable):
    """``tensors`` hold this rank's block, and ``num_samples`` counts all ranks' samples.

    A criterion may be built before the job starts, so the block is allocated when first used.
    """

    def __init__(
        self, num_samples: int, num_classes: int, burn_in: int, device: torch.device, draws: int
    ) -> None:
        self.layout: RankAndSize | None = None
        # Blocks cannot be compared between ranks, but what was last done to them can.
        self.last_change = "new"
        # The group of the criterion that owns the table; None outside a distributed job.
        self.find_group: Callable[[], dist.ProcessGroup | None] = lambda: None
        super().__init__(num_samples, num_classes, burn_in, device, draws)

    def block_size(self, num_samples: int) -> int:
        """As DTensor splits rows: the last blocks may be shorter, or empty."""
        return 0 if self.layout is None else -(-num_samples // self.layout[1])

    def block(self, num_samples: int) -> range:
        """This rank's samples in a table of that length."""
        size = self.block_size(num_samples)
        start = 0 if self.layout is None else self.layout[0] * size
        return range(num_samples)[start : start + size]

    @property
    def first_sample(self) -> int:
        return self.block(self.num_samples).start

    def place(self, layout: RankAndSize) -> None:
        """Allocate this rank's block, unless it has it already."""
        if layout != self.layout:
            self._change_layout(layout)

    def allocate_block(self, num_samples: int) -> StoredTensors:
        return self._allocate(num_samples, self.device)

    def replace_block(self, tensors: StoredTensors, num_samples: int) -> None:
        self._adopt(tensors)
        self.num_samples, self.last_change = num_samples, "reindexed"

    def may_have_averages(self) -> bool:
        return self.last_change not in ("new", "reset") or super().may_have_averages()

    def reset(self) -> None:
        super().reset()
        self.last_change = "reset"

    def reindex(self, rows: Tensor) -> None:
        """For a rank that holds the only block."""
        super().reindex(rows)
        self.num_samples = len(rows)

    def assign(self, field: str, tensor: Tensor) -> None:
        raise RuntimeError(
            f"{field} of a sharded table cannot be replaced: use load_state_dict, or load a "
            "distributed checkpoint"
        )

    def public_tensor(self, field: str) -> Tensor:
        """In a distributed job, a DTensor over the blocks."""
        group = self._place_in_group()
        block = super().public_tensor(field)
        if group is None:
            return block
        from torch.distributed.tensor import DTensor, Shard  # slow to import

        mesh = DeviceMesh.from_group(group, "cpu" if block.is_meta else block.device.type)
        whole = torch.empty(self.num_samples, *block.shape[1:], device="meta")
        return DTensor.from_local(block, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def check_state(self, saved: Mapping[str, Any]) -> None:
        self._place_in_group()
        super().check_state(saved)

    def load(self, saved: Mapping[str, Tensor]) -> None:
        keys = [key for key in ("ema", *self.saved_fields) if key in saved]
        super().load({key: self._own_rows(key, saved[key]) for key in keys})
        self.last_change = "loaded"

    def _own_rows(self, key: str, saved: Any) -> Tensor:
        if not hasattr(saved, "placements"):
            block = self.block(self.num_samples)
            return super()._own_rows(key, saved)[block.start : block.stop]
        mesh = saved.device_mesh
        layout = (*(mesh.get_coordinate() or ()), mesh.size())
        if layout != self.layout or not saved.placements[0].is_shard(0):
            raise ValueError(
                f"{key} holds another rank's part of a sharded table, or was sharded for another "
                "number of ranks: save and load it with torch.distributed.checkpoint"
            )
        local: Tensor = saved.to_local()
        return local

    def _place_in_group(self) -> "dist.ProcessGroup | None":
        group = self.find_group()
        self.place(ALONE if group is None else (dist.get_rank(group), dist.get_world_size(group)))
        return group

    @_compat.never_compiled
    def _change_layout(self, layout: RankAndSize) -> None:
        old, is_blank = self.layout, self.last_change in ("new", "reset")
        if old is not None and not (is_blank and not self._has_visits()):
            raise RuntimeError(
                f"this criterion holds the part of a sharded table that belongs to rank {old[0]} "
                f"of {old[1]}, but is used as rank {layout[0]} of {layout[1]}: move a sharded "
                "table between jobs or groups with torch.distributed.checkpoint"
            )
        self.layout = layout
        try:
            self._adopt(self.allocate_block(self.num_samples))
        except BaseException:
            self.layout = old
            raise

    def _has_visits(self) -> bool:
        return self.device.type != "meta" and bool(self.tensors.visits.any())

    def _adopt(self, tensors: StoredTensors) -> None:
        self.tensors, self.device = tensors, tensors.visits.device

    def _allocate(self, num_samples: int, device: torch.device) -> StoredTensors:
        return super()._allocate(len(self.block(num_samples)), device)

    def _describe_size(self, num_samples: int) -> tuple[str, str]:
        size = in_gigabytes(4 * num_samples * (self.draws + 2))
        return f"this rank's {num_samples} samples with draws={self.draws} need {size}", ""
