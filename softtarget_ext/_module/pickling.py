"""A criterion's private objects as plain data, so that a pickle does not name their classes."""

from typing import Any

import torch

from .._options import Options, make_options
from .._tables import ShardedTable, Table, make_table, shared_memory
from .rates import Rates

KEY = "_softtarget"


def to_plain(options: Options, rates: Rates, table: Table, lost_group: bool) -> dict[str, Any]:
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


def from_plain(plain: dict[str, Any]) -> tuple[Options, Rates, Table]:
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


def migrate_format_1(state: dict[str, Any]) -> dict[str, Any]:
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
