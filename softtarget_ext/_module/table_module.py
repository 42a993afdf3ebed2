"""The criterion's state as ``nn.Module`` attributes: options, rates, class weights and table."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._checks import check_class_count, check_weight
from .._data.tracking import Tracker
from .._operands import Rule, TableTensors
from .._ops.inputs import to_weight
from .._options import Options, with_option
from .._ranks.peers import Peers
from .._tables import ShardedTable, Table, shared_memory
from .idle_monitor import IdleMonitor
from .label_monitor import LabelMonitor
from .rates import Rates, moved

if TYPE_CHECKING:
    from typing_extensions import Self

_OTHER_KIND = {
    "ema": "a sampled table has no ema: read its averages with criterion.averages(index)",
    "drawn": "a dense table has no drawn: build the criterion with draws, or read criterion.ema",
}


def _option(name: str) -> Any:
    def get(module: "TableModule") -> Any:
        return getattr(module._options, name)

    def assign(module: "TableModule", value: Any) -> None:
        module._options = with_option(module._options, name, value)

    return property(get, assign, doc=f"The option ``{name}``. Assignable between steps.")


def _rate(name: str) -> Any:
    def get(module: "TableModule") -> float:
        return module._rates.values[name]

    def assign(module: "TableModule", value: float) -> None:
        module._rates.assign(name, value)

    return property(get, assign, doc=f"``{name}``. Assignable with no recompilation.")


def _table_tensor(field: str) -> Any:
    def get(module: "TableModule") -> Any:
        getattr(module._table.tensors, field)  # raises for the other kind of table
        return module._table.public_tensor(field)

    def assign(module: "TableModule", tensor: Tensor) -> None:
        getattr(module, field)  # raises for the other kind of table
        module._table.assign(field, tensor)

    return property(get, assign, doc=f"The table's ``{field}``.")


class TableModule(nn.Module):
    """The table's tensors are not buffers.

    DDP would overwrite buffers with rank 0's at every step, and ``.bfloat16()`` would round them
    until the averages stall.
    """

    beta: float = _rate("beta")
    gamma: float = _rate("gamma")
    ema: Tensor = _table_tensor("ema")
    drawn: Tensor = _table_tensor("drawn")
    visits: Tensor = _table_tensor("visits")
    weight: Tensor | None

    def __init__(self, options: Options, rates: Rates, table: Table, weight: Tensor | None) -> None:
        nn.Module.__init__(self)
        self._start(options, rates, table)
        self.register_buffer("weight", None)
        self.weight = weight

    @property
    def num_samples(self) -> int:
        """The table's number of rows; if it is sharded, over all ranks."""
        return self._table.num_samples

    @property
    def num_classes(self) -> int:
        """The model's number of outputs."""
        return self._table.num_classes

    @property
    def draws(self) -> int | None:
        """How many draws a sampled table keeps of each average; None for a dense table."""
        return self._table.draws

    @property
    def shard(self) -> bool:
        """Whether each rank keeps a part of the table. Read-only."""
        return isinstance(self._table, ShardedTable)

    @property
    def burn_in(self) -> int:
        """Visits before a sample's average starts. Read-only: ``visits`` is counted against it."""
        return self._options.burn_in

    def __getattr__(self, name: str) -> Any:
        if name in _OTHER_KIND:
            raise AttributeError(_OTHER_KIND[name])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and value is not None:
            check_weight(value, self.num_classes)
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> "Self":
        if self.training and not mode:
            self._report_label_changes()
        return super().train(mode)

    def _start(
        self, options: Options, rates: Rates, table: Table, lost_group: bool = False
    ) -> None:
        self._options = options
        self._rates = rates
        self._table = table
        self._peers = Peers(table, lost_group)
        self._tracker = Tracker()
        self._label_monitor = LabelMonitor()
        self._idle = IdleMonitor()

    def _report_label_changes(self) -> None:
        self._label_monitor.read(self._table.tensors.label_changes)

    def _operands_for(
        self, logits: Tensor, classes: int, record: bool
    ) -> tuple[TableTensors, Rule]:
        """The table and the rule on the device of ``logits``, in the types that go with theirs."""
        table, device = self._table, logits.device
        check_class_count(classes, table.num_classes)
        if device != table.device or device != self._rates.tensor.device:
            self._move_to(device)
        weight = self._buffers["weight"]  # as self.weight, without nn.Module's slow look-up
        if weight is not None and weight.device != device:
            weight = self._buffers["weight"] = moved(weight, device)
        tensors = table.tensors if record and self._options.check_labels else table.without_labels()
        return tensors, Rule(self._rates.tensor, to_weight(weight, logits), self._options)

    def _move_to(self, device: torch.device) -> None:
        self._table.move_to(device)
        self._rates.move_to(self._table.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TableModule":
        # Take the device from .to(), .cuda() and the like, and never the type.
        self._move_to(fn(self._table.tensors.visits.new_empty(0)).device)
        if shared_memory.is_share_memory(fn):
            shared_memory.share(self._table)
        nn.Module._apply(self, fn, recurse)
        return self

    def _replicate_for_data_parallel(self) -> "TableModule":
        if self.training:
            raise RuntimeError(
                "nn.DataParallel would record into copies of the table and throw them away: "
                "keep the criterion outside the wrapped module, or use DistributedDataParallel"
            )
        replica: TableModule = nn.Module._replicate_for_data_parallel(self)
        return replica


for _name in Options._fields:
    if _name not in ("burn_in", "weighs_by_confidence"):
        setattr(TableModule, _name, _option(_name))
