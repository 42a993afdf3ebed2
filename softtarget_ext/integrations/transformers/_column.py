"""How a teacher's draws are stored in a data set: two columns, with an entry for each position.

The positions are those of an item's ``labels``, or of its ``input_ids``; a class label has one.
Whatever cuts or joins the lists of all columns alike therefore keeps the draws with their tokens.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..._ops.distillation import NO_TEACHER
from ._numbering import as_python
from ._tasks import IGNORED

DRAWS_COLUMN = "teacher_draws"  # an entry is the draws for predicting that label, or empty
INFO_COLUMN = "teacher_info"  # an entry says how its draws were made
COLUMNS = (DRAWS_COLUMN, INFO_COLUMN)

DRAWS_TYPE = pa.list_(pa.list_(pa.int32()))
# Parquet stores a value that repeats in next to no space.
INFO_TYPE = pa.list_(
    pa.struct(
        {
            "label": pa.int32(),
            "check_bit": pa.bool_(),
            "temperature": pa.float64(),
            "num_classes": pa.int32(),
        }
    )
)
_TYPES = {DRAWS_COLUMN: DRAWS_TYPE, INFO_COLUMN: INFO_TYPE}
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # the usual multiplier of a hash

Integers = NDArray[np.integer[Any]]


class Entries(NamedTuple):
    """The teacher's columns of some items, position after position.

    Where the companion column is gone, the last four are None or empty.
    """

    is_null: NDArray[np.bool_]  # for each item
    lengths: Integers  # for each item, its number of positions
    counts: Integers  # for each position, its number of draws
    draws: Integers  # flat
    labels: Integers | None  # for each position, what its draws were for
    check_bits: NDArray[np.bool_] | None  # for each position
    temperatures: set[float]  # the least and the greatest, of the positions that have draws
    class_counts: set[int]  # likewise


def with_draws(
    items: pa.Table,
    lengths: Integers,
    labels: Integers,
    draws: Integers,
    *,
    temperature: float,
    num_classes: int,
) -> pa.Table:
    """``items`` with the two columns, in place of any that it had.

    Args:
        items: The items, which may be none.
        lengths: The number of positions of each item.
        labels: The label at each position, item after item; ``IGNORED`` where it is masked.
        draws: ``[labels that are not masked, K]``.
        temperature: What the teacher's logits were divided by.
        num_classes: How many classes were drawn from.
    """
    is_labelled = labels != IGNORED
    if lengths.sum() != len(labels) or is_labelled.sum() != len(draws):
        raise ValueError(
            f"got {len(draws)} rows of draws for {is_labelled.sum()} labels, "
            f"and {len(labels)} positions for items of {lengths.sum()}"
        )
    counts = is_labelled * draws.shape[1]
    entries = to_lists(counts, pa.array(draws.ravel(), pa.int32()))
    settings = (np.full(len(labels), each) for each in (float(temperature), num_classes))
    facts = labels, _check_bits(draws.ravel(), counts), *settings
    fields = list(INFO_TYPE.value_type)
    info = pa.StructArray.from_arrays(
        [pa.array(fact, field.type) for fact, field in zip(facts, fields, strict=True)],
        fields=fields,
    )
    items = items.drop_columns([name for name in COLUMNS if name in items.column_names])
    items = items.append_column(DRAWS_COLUMN, to_lists(lengths, entries))
    return items.append_column(INFO_COLUMN, to_lists(lengths, info))


def read_entries(items: pa.Table) -> Entries:
    """Through Arrow's buffers. Refuses columns that are malformed, or that disagree."""
    stored = read_column(items, DRAWS_COLUMN)
    entries = _whole(stored.flatten(), DRAWS_COLUMN)
    lengths, counts = lengths_of(stored), lengths_of(entries)
    draws = _whole(entries.flatten(), DRAWS_COLUMN).to_numpy()
    is_null = stored.is_null().to_numpy(zero_copy_only=False)
    if INFO_COLUMN not in items.column_names:
        return Entries(is_null, lengths, counts, draws, None, None, set(), set())
    info = read_column(items, INFO_COLUMN)
    if not np.array_equal(lengths_of(info), lengths):
        raise ValueError(
            f"{DRAWS_COLUMN!r} does not line up with {INFO_COLUMN!r}, which has another length in "
            "some items: whatever cuts or replaces one of them must do the same to the other"
        )
    labels, bits, *facts = (np.asarray(_whole(f, INFO_COLUMN)) for f in info.flatten().flatten())
    temperatures, class_counts = (_extremes(fact[counts > 0]) for fact in facts)
    return Entries(is_null, lengths, counts, draws, labels, bits, temperatures, class_counts)


def is_displaced(entries: Entries) -> NDArray[np.bool_]:
    """For each position, whether it has draws that are surely not those that were stored there."""
    if entries.check_bits is None or not len(entries.draws):
        return np.zeros(len(entries.counts), bool)
    firsts = entries.draws.take(offsets_of(entries.counts)[:-1], mode="clip")
    is_other = _check_bits(entries.draws, entries.counts) != entries.check_bits
    displaced: NDArray[np.bool_] = is_other & (entries.counts > 0) & (firsts != NO_TEACHER)
    return displaced


def read_column(items: pa.Table, name: str) -> pa.Array:
    """One of the two columns in its own type, which files and formats may have widened."""
    try:
        column = items[name].combine_chunks()
        return column if column.type == _TYPES[name] else column.cast(_TYPES[name])
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise _malformed(name, error) from error


def to_table(items: Sequence[Mapping[str, Any]]) -> pa.Table:
    """The teacher's columns of items that are Python objects: lists, arrays or tensors."""
    has_info = any(item.get(INFO_COLUMN) is not None for item in items)
    columns = {}
    for name in COLUMNS[: 1 + has_info]:
        try:
            columns[name] = pa.array([_plain(item.get(name)) for item in items], _TYPES[name])
        except (pa.ArrowInvalid, TypeError, OverflowError) as error:
            raise _malformed(name, error) from error
    return pa.table(columns)


def lengths_of(lists: pa.Array) -> Integers:
    """0 for a null."""
    lengths = lists.value_lengths()
    return np.array(lengths.fill_null(0) if lengths.null_count else lengths, np.int64)


def offsets_of(lengths: Integers) -> Integers:
    """Where each list starts, and then where the last one ends."""
    return np.concatenate([[0], lengths.cumsum(dtype=np.int64)])


def to_lists(lengths: Integers, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets_of(lengths), pa.int32()), values)


def _check_bits(draws: Integers, counts: Integers) -> NDArray[np.bool_]:
    """A hash of each entry, to tie it to its label. One bit will do, since entries move together.

    It is part of the format, and must not change.
    """
    bits, offsets = np.zeros(len(counts), bool), offsets_of(counts[counts > 0])
    ends = (draws[offsets[:-1]].astype(np.int64) + draws[offsets[1:] - 1]).view(np.uint64)
    mixed = ends * _GOLDEN_RATIO
    bits[counts > 0] = (mixed ^ (mixed >> np.uint64(32))) * _GOLDEN_RATIO >> np.uint64(63)
    return bits


def _extremes(values: NDArray[Any]) -> set[Any]:
    return {values.min().item(), values.max().item()} if len(values) else set()


def _plain(entries: Any) -> Any:
    entries = entries.tolist() if hasattr(entries, "tolist") else entries
    if entries is None:
        return None
    # A list is left whole, or there would be a call for each draw.
    return [entry if isinstance(entry, list) else as_python(entry) for entry in entries]


def _whole(values: pa.Array, name: str) -> pa.Array:
    if values.null_count:
        raise _malformed(name, "it has a null inside an item")
    return values


def _malformed(name: str, cause: object) -> ValueError:
    return ValueError(
        f"{name!r} must be a {_TYPES[name]}, as add_teacher_draws makes it, with an entry for "
        f"each position of an item: {cause}"
    )
