"""Opens the criteria that the first release pickled. Later ones pickle plain data.

Those pickles also name ``_module.distributed.Peers``, which this file stands in for, and
``_data.tracking.Tracker``.
"""

import sys
from typing import Any

sys.modules[f"{__package__}.distributed"] = sys.modules[__name__]


class Peers:
    """Holds the pickled attributes until they have been read."""

    _lost_group: bool


def plain_data_of_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Take the first release's attributes out of ``state``, as the data of today's pickles."""
    names = ("update_every", "ignore_index", "reduction", "label_smoothing", "init", "lagged")
    options = {name: state.pop(name) for name in (*names, "online", "backend", "sync")}
    options["burn_in"] = state.pop("_burn_in_visits")
    options["weighs_by_confidence"] = state.pop("_weighs_by_confidence")
    del state["_rates"], state["_tracker"]
    return {
        "options": options,
        "rates": {"beta": state.pop("_beta"), "gamma": state.pop("_gamma")},
        "lost_group": state.pop("_peers")._lost_group,
        "num_classes": state.pop("_shape")[1],
        "draws": None,
        "tensors": {"ema": state.pop("ema"), "visits": state.pop("visits")},
        "shares_memory": False,
        "shard": None,
    }
