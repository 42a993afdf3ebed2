"""Pickles and copies. A pickle holds plain data, and so does not name the private classes."""

import copy
from typing import Any

import torch
from torch import nn

from .._options import Options, make_options
from .._tables import ShardedTable, Table, make_table, shared_memory
from .rates import Rates
from .table_module import TableModule

_KEY = "_softtarget"
_PRIVATE_OBJECTS = ("_options", "_rates", "_table", "_peers", "_tracker", "_label_monitor", "_idle")


class PickledModule(TableModule):
    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        kept = {name: value for name, value in state.items() if name not in _PRIVATE_OBJECTS}
        plain = _to_plain(self._options, self._rates, self._table, self._peers.is_subgroup)
        return kept | {_KEY: plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        plain = state.pop(_KEY, None) or _migrate_format_1(state)
        nn.Module.__setstate__(self, state)
        self._start(*_from_plain(plain), lost_group=plain["lost_group"])

    def __copy__(self) -> "PickledModule":
        """It shares the table, and has options, rates and class weights of its own to assign."""
        twin = type(self).__new__(type(self))
        rates = Rates(**self._rates.values, device=self._rates.tensor.device)
        vars(twin).update(
            vars(self), _rates=rates, _buffers=dict(self._buffers), _peers=copy.copy(self._peers)
        )
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "PickledModule":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin._peers.take_group_of(self._peers)  # which a pickle cannot hold
        return twin


def _to_plain(options: Options, rates: Rates, table: Table, lost_group: bool) -> dict[str, Any]:
    return {
        "options": options._asdict(),
        "rates": dict(rates.values),
        "num_classes": table.num_classes,
        "draws": table.draws,
        "tensors": shared_memory.tensors_to_pickle(table),
        "shares_memory": table.shares_memory,
        "lost_group": lost_group,
        "shard": _shard_of(table),
    }


def _from_plain(plain: dict[str, Any]) -> tuple[Options, Rates, Table]:
    options, tensors = make_options(**plain["options"]), plain["tensors"]
    # On the meta device, so that a large table is never held twice.
    shard, meta = plain.get("shard"), torch.device("meta")
    table = make_table(1, plain["num_classes"], options.burn_in, plain["draws"], meta, bool(shard))
    vars(table).update(shard or {})
    table.restore(tensors)
    table.shares_memory = plain.get("shares_memory", False) and table.tensors.visits.is_shared()
    return options, Rates(**plain["rates"], device=table.device), table


def _shard_of(table: Table) -> dict[str, Any] | None:
    names = ("num_samples", "layout", "last_change")
    return {name: vars(table)[name] for name in names} if isinstance(table, ShardedTable) else None


def _migrate_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Take the attributes that the first release pickled out of ``state``."""
    names = ("update_every", "ignore_index", "reduction", "label_smoothing", "init", "lagged")
    options = {name: state.pop(name) for name in (*names, "online", "backend", "sync")}
    options["burn_in"] = state.pop("_burn_in_visits")
    options["weighs_by_confidence"] = state.pop("_weighs_by_confidence")
    del state["_rates"], state["_tracker"]
    return {
        "options": options,
        "rates": {"beta": state.pop("_beta"), "gamma": state.pop("_gamma")},
        "num_classes": state.pop("_shape")[1],
        "draws": None,
        "tensors": {"ema": state.pop("ema"), "visits": state.pop("visits")},
        "lost_group": state.pop("_peers")._lost_group,
    }
