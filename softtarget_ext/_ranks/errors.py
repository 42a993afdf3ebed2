"""Errors that every rank raises."""

import itertools
from typing import Any

_KEPT_TYPES = (IndexError, TypeError, ValueError)
_MARK = "_is_on_all_ranks"
_ONE_ORDER = (
    "Every rank must call its criteria in the same order, with zero rows where it has none for "
    "one. For a table on each rank, pass sync=False"
)
_ALL_OR_NONE = (
    "load a checkpoint, call reset() and edit the table on every rank or on none. A call that an "
    "error cut short on one rank has the same effect, and needs a checkpoint loaded on every rank"
)
_DIFFERENCES = {
    "last call": "ranks {first} and {other} called different SoftTarget criteria. " + _ONE_ORDER,
    "table": "ranks {first} and {other} hold different SoftTarget tables: " + _ALL_OR_NONE,
    "shards": "ranks {first} and {other} hold parts of two SoftTarget tables: " + _ALL_OR_NONE,
}
_OTHER_SETTING = (
    "ranks that share a SoftTarget table must agree on {name}, but rank {first} has {ours!r} and "
    "rank {other} has {theirs!r}: run the same code on every rank, or pass sync=False for a table "
    "on each"
)

Failure = tuple[type[Exception], str]


def describe(error: Exception) -> Failure:
    """What other ranks raise in place of ``error``, which itself may not pickle."""
    if type(error) in _KEPT_TYPES:
        return type(error), str(error)
    return RuntimeError, f"{type(error).__name__}: {error}"


def mark_as_shared(error: Exception) -> Exception:
    vars(error)[_MARK] = True
    return error


def is_shared(error: Exception) -> bool:
    return hasattr(error, _MARK)


def first_failure(failures: dict[int, Failure | None]) -> Exception:
    rank, (error_type, message) = next((r, failure) for r, failure in failures.items() if failure)
    return error_type(f"on rank {rank}: {message}")


def first_difference(facts: dict[int, dict[str, Any]]) -> Exception | None:
    """An error for the first fact on which two ranks differ. A rank may leave a fact out."""
    for name in dict.fromkeys(itertools.chain(*facts.values())):
        known = [(rank, own[name]) for rank, own in facts.items() if name in own]
        for (first, ours), (other, theirs) in itertools.product(known[:1], known):
            if ours == theirs:
                continue
            message = _DIFFERENCES.get(name, _OTHER_SETTING)
            return RuntimeError(
                message.format(name=name, first=first, other=other, ours=ours, theirs=theirs)
            )
    return None


def describe_twins(counts: dict[int, int]) -> str | None:
    """A warning if the ranks' criteria differ in how many of their shape were built before them."""
    (first, ours), *others = counts.items()
    for other, theirs in others:
        if theirs != ours:
            return (
                f"ranks {first} and {other} may have called different SoftTarget criteria, which "
                f"now share one table: of the criteria of this shape, rank {first} called number "
                f"{ours + 1} that it built, and rank {other} number {theirs + 1}. {_ONE_ORDER}"
            )
    return None
