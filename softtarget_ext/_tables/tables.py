"""The dense, sampled and sharded tables: the tensors that kernels use, and their life cycle."""

import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .. import _compat
from .._backends import native
from .._backends.reference import draw_systematically
from .._checks import check_is_tensor, is_capturing
from .._operands import (
    MAX_DRAWS,
    NO_LABEL,
    DenseTensors,
    SampledTensors,
    TableTensors,
    labels_in,
    to_words,
    visit_counts,
)
from .._options import checked_count
from .saved_state import (
    check_saved_tensor,
    check_scalars,
    check_shapes,
    check_sums,
    row_chunks,
    unsaveable_version,
)

SUGGESTED_DRAWS = 16
# Where a container sees its own limit, under cgroup v2 and v1.
MEMORY_LIMIT_FILES = [
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
]
RankAndSize = tuple[int, int]  # this rank's number in its group, and the group's size
ALONE = (0, 1)
BLOCK_IS_NOT_THE_TABLE = (
    "this rank holds only its own block of a sharded SoftTarget table, so torch.save or pickle "
    "would lose the rest: save it on every rank with torch.distributed.checkpoint, or build the "
    "criterion without shard=True"
)
_DISTRIBUTED_LOAD = "a distributed checkpoint was written into it, and then failed or was refused"


def make_table(
    num_samples: int,
    num_classes: int,
    burn_in: int,
    draws: int | None,
    device: torch.device,
    shard: bool = False,
) -> "Table":
    num_samples = checked_count("num_samples", num_samples, 1, 2**63 - 1)
    num_classes = checked_count("num_classes", num_classes, 1, 2**30)
    if draws is None:
        if shard:
            raise ValueError("shard=True needs a sampled table: pass draws too, such as draws=16")
        return DenseTable(num_samples, num_classes, burn_in, None, device)
    draws = checked_count("draws", draws, 1, MAX_DRAWS)
    kind = ShardedTable if shard else SampledTable
    return kind(num_samples, num_classes, burn_in, draws, device)


class Table(ABC):
    """Owns the tensors that the kernels read and write. The first of them holds the averages."""

    format_version: ClassVar[int]
    # The field of ``tensors`` that each saved tensor holds. The scalars are in ``state``.
    saved_fields: ClassVar[dict[str, str]]
    is_sharded = False
    shares_memory = False  # share_memory() was called
    # A sharded table's blocks cannot be compared between ranks, but what was last done to them can.
    last_change = "new"
    tensors: TableTensors
    device: torch.device

    def __init__(
        self,
        num_samples: int,
        num_classes: int,
        burn_in: int,
        draws: int | None,
        device: torch.device,
    ) -> None:
        self.num_samples = num_samples
        self.num_classes = num_classes
        self.burn_in = burn_in
        self.draws = draws
        self.width = draws or num_classes  # how many 4-byte numbers hold one average
        # Why the tensors cannot be trusted. A write of several steps sets it before its first and
        # clears it after its last, so whatever stops the write leaves it set.
        self.damage: str | None = None
        self._assigned: dict[str, Tensor] = {}  # the keys so far of a load key by key
        self._adopt(self.allocate(num_samples, device))

    @abstractmethod
    def _new_tensors(self, num_samples: int, device: torch.device) -> TableTensors:
        """Those of an empty table."""

    @abstractmethod
    def _with_visits(self, visits: Tensor) -> TableTensors:
        """The tensors with these counts, and with no labels if their number has changed."""

    @abstractmethod
    def _describe_size(self, num_samples: int) -> tuple[str, str]:
        """For an error: the table's shape and size, and advice on a smaller one."""

    def check_undamaged(self) -> None:
        if self.damage is not None:
            raise RuntimeError(self._describe_damage())

    def may_have_averages(self) -> bool:
        """False only if no sample has one. Waits for the device."""
        return bool((visit_counts(self.tensors.visits) > self.burn_in).any())

    def public_tensor(self, field: str) -> Tensor:
        """A field of ``tensors``, as the criterion's attribute holds it."""
        tensor = self._saved_tensor(field)
        return visit_counts(tensor) if field == "visits" else tensor

    def reset(self) -> None:
        self.damage = "reset() did not finish"
        for name, tensor in self.tensors._asdict().items():
            tensor.fill_(_empty_value(name))
        self._finish_overwriting("reset")

    def reindex(self, rows: Tensor) -> None:
        """Sample ``j`` becomes what sample ``rows[j]`` was, or a new one where that is -1."""
        self.check_undamaged()
        old, new = self.tensors._asdict(), self.allocate(len(rows), self.device)
        del old["label_changes"]
        for name, tensor in old.items():
            moved = torch.index_select(tensor, 0, rows.clamp(min=0), out=getattr(new, name))
            moved[rows < 0] = _empty_value(name)
        if len(rows) != self.num_samples:
            self.tensors, self.num_samples = new, len(rows)
            return
        self.damage = "reindex() did not finish"
        for name, tensor in old.items():  # keep the address, which a graph may hold
            tensor.copy_(getattr(new, name))
        self.damage = None

    def move_to(self, device: torch.device) -> None:
        """The meta device would lose the table, so it never goes there."""
        if device == self.device or device.type == "meta":
            return
        old = {name: getattr(self.tensors, name) for name in self.tensors._fields}
        if torch.compiler.is_compiling():
            self._adopt(type(self.tensors)(*[tensor.to(device) for tensor in old.values()]))
            return
        if is_capturing(device):
            raise RuntimeError(
                f"the table is on {self.device} and cannot move during CUDA graph capture: "
                f"call criterion.to('{device}') first"
            )
        new = self.allocate(self.num_samples, device)
        for name, tensor in old.items() if self.device.type != "meta" else ():
            getattr(new, name).copy_(tensor)
        self._adopt(new)

    def assign(self, field: str, tensor: Tensor) -> None:
        """Replace one tensor, as ``criterion.ema = ...`` does. The next call checks its shape."""
        check_is_tensor(field, tensor)
        if field == "visits" and (tensor.dtype is not torch.int32 or tensor.dim() != 1):
            raise TypeError(
                f"visits must be torch.int32 [num_samples], got {tensor.dtype} {list(tensor.shape)}"
            )
        self.move_to(tensor.device)
        if field == "visits":
            with torch.inference_mode(False):
                self.tensors, self.num_samples = self._with_visits(tensor), len(tensor)
        else:
            changes: dict[str, Any] = {field: tensor}
            self._adopt(self.tensors._replace(**changes))

    def share_memory(self) -> None:
        for tensor in self.tensors:
            if tensor is not None and not tensor.is_meta:
                tensor.share_memory_()
        self.shares_memory = True

    def leave_shared_memory(self) -> None:
        tensors = self.tensors._asdict()
        if self.device.type == "cpu" and any(tensor.is_shared() for tensor in tensors.values()):
            self._adopt(type(self.tensors)(**_cloned(tensors)))
            self.shares_memory = False

    def to_plain(self) -> dict[str, Any]:
        """The table as plain data, for a pickle."""
        self.check_undamaged()
        tensors = self.tensors._asdict()
        del tensors["label_changes"]  # they are this table's to report
        return {
            "num_classes": self.num_classes,
            "draws": self.draws,
            "tensors": tensors if self.shares_memory else _CopiedByReceiver(tensors),
            "shares_memory": self.shares_memory,
            "shard": None,
        }

    @staticmethod
    def from_plain(plain: Mapping[str, Any], burn_in: int) -> "Table":
        tensors, shard = plain["tensors"], plain["shard"]
        meta = torch.device("meta")  # so that a large table is never held twice
        table = make_table(1, plain["num_classes"], burn_in, plain["draws"], meta, bool(shard))
        vars(table).update(shard or {"num_samples": len(tensors["visits"])})
        table.shares_memory = plain["shares_memory"] and tensors["visits"].is_shared()
        changes = _no_label_changes(tensors["visits"].device)
        table._adopt_pickled({**tensors, "label_changes": changes})
        if type(tensors.get("ema")) is Tensor and not _compat.is_in_legacy_load():
            try:
                check_saved_tensor("ema", tensors["ema"], table.num_classes)
            except ValueError as error:  # raising it would lose the rest of the pickle too
                table.damage = f"its pickle is damaged: {error}"
        return table

    def state(self) -> dict[str, Tensor]:
        """What is saved. The tensors are the table's own, since loaders write into them."""
        tensors = {key: self._saved_tensor(field) for key, field in self.saved_fields.items()}
        with torch.inference_mode(False):  # or they would not count their versions
            return tensors | {
                key: torch.tensor(n, device="cpu") for key, n in self.scalars().items()
            }

    def state_dict(self, for_saving: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """The state, for a caller that may save it or may load into it."""
        if self.damage is not None and not _compat.may_be_loading():
            self.check_undamaged()
        state = {key: for_saving(tensor) for key, tensor in self.state().items()}
        if self.damage is not None:
            state["_format_version"] = unsaveable_version(self._describe_damage())
        if self.device.type != "meta" and _compat.is_in_distributed_load():
            for key in self.saved_fields:
                self._mark_when_filled(state[key])
        return state

    def scalars(self) -> dict[str, int]:
        return {"_format_version": self.format_version, "_burn_in": self.burn_in}

    def keys_to_load(self, present: set[str]) -> list[str]:
        """The keys that this table reads from a state that has the keys ``present``."""
        return [*self.saved_fields, *self.scalars()]

    def check_state(self, saved: Mapping[str, Any], init: str) -> None:
        """Raise ``ValueError`` if ``saved`` does not fit this table, or holds impossible values."""
        is_own = self._is_own_memory(saved)
        try:
            self._check_state(saved)
            if init == "prediction" and "ema" in saved:
                check_sums(saved["ema"], saved["visits"].int() > self.burn_in)
        except ValueError:
            if is_own:
                self.damage = self.damage or _DISTRIBUTED_LOAD
            raise
        # A loader that has filled the table's tensors has written the state's scalars too.
        if is_own and self.damage and not _compat.version_of(saved["_format_version"]):
            raise ValueError(f"the state is a view of this table, and {self.damage}")

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """Copy a checked state into the table, which keeps its address."""
        sources = self._as_own_state(saved)
        self.damage = "a load did not finish"
        if self.device.type == "meta":
            self.move_to(sources["visits"].device)
        for key, field in self.saved_fields.items():
            getattr(self.tensors, field).copy_(sources[key].detach())
        self._finish_overwriting("loaded")

    def load_key(self, key: str, tensor: Tensor, init: str) -> None:
        """Keep one key of a state, and check and load them together once all have come."""
        saved, self._assigned = self._assigned | {key: tensor}, {}
        if key in self.saved_fields:
            self.damage = "a load that assigns one key at a time was refused, or lacked a key"
            check_saved_tensor(key, tensor, self.num_classes, has_words=True)
        else:
            check_scalars(self.state() | {key: tensor}, [], self.scalars())
        if len(saved) < len(self.saved_fields) + len(self.scalars()):
            self._assigned = saved
        else:
            self.check_state(saved, init)
            self.load(saved)

    def allocate(self, num_samples: int, device: torch.device) -> TableTensors:
        """The tensors of an empty table of this kind."""
        needs, advice = self._describe_size(num_samples)
        too_large = torch.OutOfMemoryError(f"{needs}, more than {device} has free{advice}")
        size = 4 * num_samples * (self.width + 2)
        # An overcommitting system would grant the request and kill the process while zeroing it.
        if size >= 2**63 or (device.type == "cpu" and size > _host_memory()):
            raise too_large
        try:
            with torch.inference_mode(False):  # or training could not update it later
                return self._new_tensors(num_samples, device)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise too_large from error
            raise

    def _saved_tensor(self, field: str) -> Tensor:
        tensor: Tensor = getattr(self.tensors, field)
        return tensor

    def _adopt_pickled(self, tensors: dict[str, Tensor]) -> None:
        self._adopt(type(self.tensors)(**tensors))

    def _describe_damage(self) -> str:
        return (
            f"the SoftTarget table cannot be used or saved, because {self.damage}. Load a "
            "checkpoint, or call criterion.reset(). To load into the tensors of state_dict(), "
            "call reset() first"
        )

    def _finish_overwriting(self, change: str) -> None:
        self.last_change, self._assigned, self.damage = change, {}, None

    def _mark_when_filled(self, tensor: Tensor) -> None:
        """A distributed checkpoint calls this attribute just before it writes to the tensor."""
        local = _local(tensor).detach()

        def begin_writing(index: Any) -> Tensor:
            self.damage = _DISTRIBUTED_LOAD  # until it ends with load_state_dict
            return local

        vars(tensor)["__get_tensor_shard__"] = begin_writing

    def _is_own_memory(self, saved: Mapping[str, Any]) -> bool:
        return all(
            isinstance(saved.get(key), Tensor)
            and _is_same_memory(_local(saved[key]), getattr(self.tensors, field))
            for key, field in self.saved_fields.items()
        )

    def _check_state(self, saved: Mapping[str, Any]) -> None:
        self._check_format(saved, list(self.saved_fields), self.scalars(), self.width)

    def _as_own_state(self, saved: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """This process's rows of a checked state, under the keys of ``saved_fields``."""
        return {key: self._own_rows(key, saved[key]) for key in self.saved_fields}

    def _check_format(
        self, saved: Mapping[str, Any], keys: list[str], scalars: dict[str, int], width: int
    ) -> None:
        check_scalars(saved, keys, scalars)
        check_shapes(saved, keys, self.num_samples, width)
        has_words = bool(saved["_format_version"] == DenseTable.format_version)
        for key in keys:
            if saved[key].is_meta and not all(t.is_meta for t in (self.tensors[0], saved[keys[0]])):
                raise ValueError(f"{key} is on the meta device, and so holds no values")
            check_saved_tensor(key, self._own_rows(key, saved[key]), self.num_classes, has_words)

    def _own_rows(self, key: str, saved: Tensor) -> Tensor:
        """The part of a saved tensor that this process holds."""
        if hasattr(saved, "placements"):
            raise ValueError(
                f"{key} is a DTensor from a sharded table: build the criterion with shard=True, "
                "or save and load it with torch.distributed.checkpoint"
            )
        return saved

    def _adopt(self, tensors: TableTensors) -> None:
        self.tensors, self.device = tensors, tensors.visits.device


class DenseTable(Table):
    """Each sample's whole average."""

    format_version = 3
    # The labels are in the words of "visits". Under a key of their own, a distributed checkpoint
    # of format 1 would fail to load for lack of it.
    saved_fields: ClassVar = {"ema": "ema", "visits": "visits"}
    _pickled: dict[str, Tensor]

    @functools.cached_property
    def tensors(self) -> TableTensors:  # type: ignore[override]
        """From the pickle of an earlier release, whose visits and labels are separate."""
        old = self._pickled
        with torch.inference_mode(False):
            words = to_words(old["visits"], old.get("labels", old["visits"].new_tensor(NO_LABEL)))
        self._pickled = {}
        return DenseTensors(old["ema"], words, old["label_changes"])

    def _adopt_pickled(self, tensors: dict[str, Tensor]) -> None:
        if tensors["visits"].dtype is torch.int64:
            super()._adopt_pickled(tensors)
            return
        self._pickled, self.device = tensors, tensors["visits"].device
        del self.tensors
        if not _compat.is_in_legacy_load():  # or else on first use, when there are values to pack
            self._adopt(self.tensors)

    def _new_tensors(self, num_samples: int, device: torch.device) -> DenseTensors:
        words = torch.zeros(num_samples, dtype=torch.int64, device=device)
        ema = _zero_rows(words, self.width, torch.float32)
        return DenseTensors(ema, words, _no_label_changes(device))

    def _with_visits(self, visits: Tensor) -> TableTensors:
        words = self.tensors.visits
        labels = labels_in(words) if len(visits) == len(words) else visits.new_tensor(NO_LABEL)
        return self.tensors._replace(visits=to_words(visits, labels))

    def _describe_size(self, num_samples: int) -> tuple[str, str]:
        size, sampled = (4 * num_samples * n for n in (self.width + 1, SUGGESTED_DRAWS + 2))
        needs = (
            f"a table of num_samples={num_samples} by num_classes={self.num_classes} needs "
            f"{_in_gigabytes(size)}"
        )
        advice = f". With draws={SUGGESTED_DRAWS}, a sampled table needs {_in_gigabytes(sampled)}"
        return needs, advice if sampled < size else ""


class SampledTable(Table):
    """A few random draws from each sample's average. It loads a dense table's state by drawing."""

    format_version = 2
    saved_fields: ClassVar = {"drawn": "drawn", "visits": "visits", "_labels": "labels"}

    @property
    def first_sample(self) -> int:
        """The sample that the first row of ``tensors`` belongs to."""
        return 0

    def scalars(self) -> dict[str, int]:
        return super().scalars() | {"_num_classes": self.num_classes}

    def keys_to_load(self, present: set[str]) -> list[str]:
        if "ema" in present:
            return [*DenseTable.saved_fields, *self._dense_scalars()]
        return super().keys_to_load(present)

    def _check_state(self, saved: Mapping[str, Any]) -> None:
        if "ema" in saved:
            keys = list(DenseTable.saved_fields)
            self._check_format(saved, keys, self._dense_scalars(), self.num_classes)
        else:
            super()._check_state(saved)

    def _as_own_state(self, saved: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if "ema" not in saved:
            return super()._as_own_state(saved)
        return self._drawn_from(*(self._own_rows(key, saved[key]) for key in ("ema", "visits")))

    def _drawn_from(self, ema: Tensor, visits: Tensor) -> dict[str, Tensor]:
        """A dense table's state as this table's."""
        words = visits.to(ema.device, torch.int64)
        visits = words.int()
        drawn = _zero_rows(visits, self.width, torch.int32)
        for chunk in () if ema.is_meta else row_chunks(*ema.shape):
            averages, counts = ema[chunk].detach().float(), visits[chunk]
            has_mass = (averages > 0).any(1)
            # An average with no mass cannot be drawn from, so that sample starts a new one.
            counts.copy_(counts.where(has_mass, counts.clamp(max=self.burn_in)))
            rows = (counts > self.burn_in).nonzero()[:, 0]
            samples = rows + chunk.start
            seeds = samples + self.first_sample
            drawn[samples] = draw_systematically(averages[rows], seeds, counts[rows], self.width)
        return {"drawn": drawn, "visits": visits, "_labels": labels_in(words)}

    def _dense_scalars(self) -> dict[str, int]:
        return super().scalars() | {"_format_version": DenseTable.format_version}

    def _new_tensors(self, num_samples: int, device: torch.device) -> SampledTensors:
        visits = torch.zeros(num_samples, dtype=torch.int32, device=device)
        drawn, labels = _zero_rows(visits, self.width, torch.int32), visits + NO_LABEL
        return SampledTensors(drawn, visits, labels, _no_label_changes(device))

    def _with_visits(self, visits: Tensor) -> TableTensors:
        assert isinstance(self.tensors, SampledTensors)
        tensors = self.tensors._replace(visits=visits.contiguous())
        if len(visits) == self.num_samples:
            return tensors
        return tensors._replace(labels=visits.new_full(visits.shape, NO_LABEL))

    def _describe_size(self, num_samples: int) -> tuple[str, str]:
        size = _in_gigabytes(4 * num_samples * (self.width + 2))
        return f"a table of num_samples={num_samples} with draws={self.draws} needs {size}", ""


class ShardedTable(SampledTable):
    """``tensors`` hold this rank's block of samples, and ``num_samples`` counts all ranks'.

    A criterion may be built before the job starts, so the block is allocated when first used.
    """

    is_sharded = True
    layout: RankAndSize | None = None
    # Gives the group of the criterion that owns the table; None outside a distributed job.
    find_group: Callable[[], "dist.ProcessGroup | None"]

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

    def check_is_whole(self) -> None:
        """Refuse a block that stands for a table of which other ranks have recorded a part."""
        if self.layout not in (None, ALONE) and self._is_used():
            raise RuntimeError(BLOCK_IS_NOT_THE_TABLE)

    def replace_block(self, tensors: TableTensors, num_samples: int) -> None:
        self.tensors, self.num_samples = tensors, num_samples
        self._finish_overwriting("reindexed")

    def may_have_averages(self) -> bool:
        return self.last_change not in ("new", "reset") or super().may_have_averages()

    def _saved_tensor(self, field: str) -> Tensor:
        """In a distributed job, a DTensor over the blocks."""
        group = self._place_in_group()
        block = super()._saved_tensor(field)
        if group is None:
            return block
        from torch.distributed.tensor import DTensor, Shard  # slow to import

        mesh = DeviceMesh.from_group(group, "cpu" if block.is_meta else block.device.type)
        whole = torch.empty(self.num_samples, *block.shape[1:], device="meta")
        return DTensor.from_local(block, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())

    def assign(self, field: str, tensor: Tensor) -> None:
        raise RuntimeError(
            f"{field} of a sharded table cannot be replaced: use load_state_dict, or load a "
            "distributed checkpoint"
        )

    def to_plain(self) -> dict[str, Any]:
        shard = {name: getattr(self, name) for name in ("num_samples", "layout", "last_change")}
        return super().to_plain() | {"shard": shard}

    def check_state(self, saved: Mapping[str, Any], init: str) -> None:
        self._place_in_group()
        super().check_state(saved, init)

    def allocate(self, num_samples: int, device: torch.device) -> TableTensors:
        return super().allocate(len(self.block(num_samples)), device)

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

    def _is_used(self) -> bool:
        has_visits = self.device.type != "meta" and bool(self.tensors.visits.any())
        return has_visits or self.last_change not in ("new", "reset")

    @_compat.never_compiled
    def _change_layout(self, layout: RankAndSize) -> None:
        old = self.layout
        if old is not None and self._is_used():
            raise RuntimeError(
                f"this criterion holds the part of a sharded table that belongs to rank {old[0]} "
                f"of {old[1]}, but is used as rank {layout[0]} of {layout[1]}: move a sharded "
                "table between jobs or groups with torch.distributed.checkpoint"
            )
        self.layout = layout
        try:
            self._adopt(self.allocate(self.num_samples, self.device))
        except BaseException:
            self.layout = old
            raise

    def _describe_size(self, num_samples: int) -> tuple[str, str]:
        size = _in_gigabytes(4 * num_samples * (self.width + 2))
        return f"this rank's {num_samples} samples with draws={self.draws} need {size}", ""


class _CopiedByReceiver(dict[str, Tensor]):
    """Unpickles as a plain dict, whose tensors are copies if multiprocessing sent it.

    ``torch.multiprocessing`` shares every tensor that it sends. Ranks that were started with one
    criterion would then each write every visit into the same table.
    """

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _cloned(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    with torch.inference_mode(False):  # or training could not update them
        return {name: tensor.clone() for name, tensor in tensors.items()}


ForkingPickler.register(_CopiedByReceiver, lambda tensors: (_cloned, (dict(tensors),)))


def _local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    local: Tensor = tensor.to_local() if hasattr(tensor, "placements") else tensor
    return local


def _is_same_memory(tensor: Tensor, own: Tensor) -> bool:
    if own.is_meta or tensor.device != own.device or not _compat.has_storage(tensor):
        return False
    return tensor.untyped_storage() is own.untyped_storage()


def _zero_rows(visits: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """A row for each sample. On huge pages, scattered rows miss the TLB far less often."""
    rows = visits.new_empty((len(visits), width), dtype=dtype)
    is_plain = not _compat.is_intercepted() and type(rows) is Tensor and _compat.has_storage(rows)
    if is_plain and rows.is_cpu and not native.unavailable:
        native.module.ask_for_huge_pages(rows.data_ptr(), rows.nbytes)
    return rows.zero_()


def _no_label_changes(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(4, dtype=torch.int64, device=device)


def _empty_value(name: str) -> int:
    return NO_LABEL if name == "labels" else 0


def _host_memory() -> float:
    """The machine's memory in bytes, or a container's limit if that is lower."""
    if not hasattr(os, "sysconf"):  # Windows does not overcommit, so its allocator refuses
        return math.inf
    limits = [file.read_text().strip() for file in MEMORY_LIMIT_FILES if file.exists()]
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(int(limit) for limit in limits if limit != "max")])


def _in_gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB ({size} bytes)"
