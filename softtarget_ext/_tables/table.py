"""What every kind of table provides, and the part that they share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._operands import NO_LABEL, StoredTensors
from .._ops.inputs import is_capturing
from .memory import host_memory
from .saved_state import check_saved_tensor, check_scalars, check_shapes


class Table(ABC):
    """Owns the tensors that the kernels read and write. The first of them holds the averages."""

    format_version: ClassVar[int]
    # The field of ``tensors`` that each saved tensor holds. The scalars are in ``state``.
    saved_fields: ClassVar[dict[str, str]]
    draws: int | None = None
    shares_memory = False  # share_memory() was called
    tensors: StoredTensors
    device: torch.device

    def __init__(
        self, num_samples: int, num_classes: int, burn_in: int, device: torch.device
    ) -> None:
        self.num_samples = num_samples
        self.num_classes = num_classes
        self.burn_in = burn_in
        self._adopt(self._allocate(num_samples, device))

    @property
    @abstractmethod
    def width(self) -> int:
        """How many 4-byte numbers hold one average."""

    @abstractmethod
    def _new_tensors(self, visits: Tensor, **rest: Tensor) -> StoredTensors:
        """Zeroed averages, followed by the tensors that every table has."""

    @abstractmethod
    def _expand(self, rows: Tensor) -> Tensor:
        """float32 ``[len(rows), classes]`` from a copy of some rows of the first tensor."""

    @abstractmethod
    def _describe_size(self, num_samples: int) -> tuple[str, str]:
        """For an error: the table's shape and size, and advice on a smaller one."""

    def without_labels(self) -> StoredTensors:
        """The tensors of a call that does not check labels."""
        return self.tensors._replace(labels=None, label_changes=None)

    def averages(self, samples: Tensor) -> Tensor:
        """float32 ``[len(samples), classes]``, with zeros where there is no average."""
        has_none = (self.tensors.visits.index_select(0, samples) <= self.burn_in)[:, None]
        rows = self.tensors[0].index_select(0, samples).masked_fill_(has_none, 0)
        return self._expand(rows).masked_fill_(has_none, 0)

    def may_have_averages(self) -> bool:
        """False only if no sample has one. Waits for the device."""
        return bool((self.tensors.visits > self.burn_in).any())

    def public_tensor(self, field: str) -> Tensor:
        """A field of ``tensors``, as the criterion's attribute and its state hold it."""
        tensor: Tensor = getattr(self.tensors, field)
        return tensor

    def reset(self) -> None:
        for name, tensor in self._named_tensors().items():
            tensor.fill_(_empty_value(name))

    def reindex(self, rows: Tensor) -> None:
        """Sample ``j`` becomes what sample ``rows[j]`` was, or a new one where that is -1."""
        new = self._allocate(len(rows), self.device)
        for name, tensor in self._named_tensors().items():
            if name != "label_changes":
                moved = torch.index_select(tensor, 0, rows.clamp(min=0), out=getattr(new, name))
                moved[rows < 0] = _empty_value(name)
                if len(rows) == self.num_samples:  # keep the address, which a graph may hold
                    tensor.copy_(moved)
        if len(rows) != self.num_samples:
            self._adopt(new)

    def move_to(self, device: torch.device) -> None:
        """The meta device would lose the table, so it never goes there."""
        if device == self.device or device.type == "meta":
            return
        old = self._named_tensors()
        if torch.compiler.is_compiling():
            self._adopt(type(self.tensors)(*[tensor.to(device) for tensor in old.values()]))
            return
        if is_capturing(device):
            raise RuntimeError(
                f"the table is on {self.device} and cannot move during CUDA graph capture: "
                f"call criterion.to('{device}') first"
            )
        new = self._allocate(self.num_samples, device)
        for name, tensor in old.items() if self.device.type != "meta" else ():
            getattr(new, name).copy_(tensor)
        self._adopt(new)

    def assign(self, field: str, tensor: Tensor) -> None:
        """Replace one tensor, as ``criterion.ema = ...`` does. The next call checks its shape."""
        self.move_to(tensor.device)
        changes: dict[str, Any] = {field: tensor}
        if field == "visits" and tensor.dim() == 1 and len(tensor) != self.num_samples:
            changes |= _label_tensors(tensor)
        self._adopt(self.tensors._replace(**changes))

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Take over a pickle's tensors. Format 1 has none for the label check."""
        visits = tensors["visits"]
        self._adopt(type(self.tensors)(**_label_tensors(visits) | dict(tensors)))

    def state(self) -> dict[str, Tensor]:
        """What ``state_dict`` holds."""
        tensors = {key: self.public_tensor(field) for key, field in self.saved_fields.items()}
        scalars = {key: torch.tensor(value, device="cpu") for key, value in self._scalars().items()}
        return tensors | scalars

    def keys_to_load(self, present: set[str]) -> list[str]:
        """The keys that this table reads from a state that has the keys ``present``."""
        return [*self.saved_fields, *self._scalars()]

    def check_state(self, saved: Mapping[str, Any]) -> None:
        """Raise ``ValueError`` if ``saved`` does not fit this table, or holds impossible values."""
        self._check_format(saved, list(self.saved_fields), self._scalars(), self.width)

    def check_scalars(self, saved: Mapping[str, Any]) -> None:
        check_scalars(saved, [], self._scalars())

    def load(self, saved: Mapping[str, Tensor]) -> None:
        """Copy a checked state into the table, which keeps its address."""
        if self.device.type == "meta":
            self.move_to(saved["visits"].device)
        for key, field in self.saved_fields.items():
            getattr(self.tensors, field).copy_(saved[key].detach())
        if "labels" not in self.saved_fields.values():
            self._named_tensors()["labels"].fill_(NO_LABEL)

    def _scalars(self) -> dict[str, int]:
        return {"_format_version": self.format_version, "_burn_in": self.burn_in}

    def _check_format(
        self, saved: Mapping[str, Any], keys: list[str], scalars: dict[str, int], width: int
    ) -> None:
        check_scalars(saved, keys, scalars)
        check_shapes(saved, keys, self.num_samples, width)
        for key in keys:
            if saved[key].is_meta and not all(t.is_meta for t in (self.tensors[0], saved[keys[0]])):
                raise ValueError(f"{key} is on the meta device, and so holds no values")
            check_saved_tensor(key, self._own_rows(key, saved[key]), self.num_classes)

    def _own_rows(self, key: str, saved: Tensor) -> Tensor:
        """The part of a saved tensor that this process holds."""
        if hasattr(saved, "placements"):
            raise ValueError(
                f"{key} is a DTensor from a sharded table: build the criterion with shard=True, "
                "or save and load it with torch.distributed.checkpoint"
            )
        return saved

    def _named_tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self.tensors, name) for name in self.tensors._fields}

    def _adopt(self, tensors: StoredTensors) -> None:
        self.tensors = tensors
        self.device = tensors.visits.device
        self.num_samples = tensors.visits.shape[0]

    def _allocate(self, num_samples: int, device: torch.device) -> StoredTensors:
        needs, advice = self._describe_size(num_samples)
        too_large = torch.OutOfMemoryError(f"{needs}, more than {device} has free{advice}")
        size = 4 * num_samples * (self.width + 2)
        # An overcommitting system would grant the request and kill the process while zeroing it.
        if size >= 2**63 or (device.type == "cpu" and size > host_memory()):
            raise too_large
        try:
            with torch.inference_mode(False):  # or training could not update it later
                visits = torch.zeros(num_samples, dtype=torch.int32, device=device)
                return self._new_tensors(visits=visits, **_label_tensors(visits))
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise too_large from error
            raise


def in_gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB ({size} bytes)"


def _label_tensors(visits: Tensor) -> dict[str, Tensor]:
    return {
        "labels": torch.full_like(visits, NO_LABEL, dtype=torch.int32),
        "label_changes": visits.new_zeros(4, dtype=torch.int64),
    }


def _empty_value(name: str) -> int:
    return NO_LABEL if name == "labels" else 0
