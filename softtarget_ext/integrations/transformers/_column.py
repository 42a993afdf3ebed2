"""How a teacher's draws are stored in a data set: two columns, with an entry for each position.

The positions are those of an item's ``labels``, or of its ``input_ids``; a class label has one.
Whatever cuts or joins the lists of all columns alike therefore keeps the draws with their tokens.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ._tasks import IGNORED

DRAWS_COLUMN = "teacher_draws"  # an entry is the draws for predicting that label, or empty
INFO_COLUMN = "teacher_info"  # an entry says how its draws were made
COLUMNS = (DRAWS_COLUMN, INFO_COLUMN)
NO_TEACHER = -1  # each draw of a label that no teacher can predict, such as a causal item's first

DRAWS_TYPE = pa.list_(pa.list_(pa.int32()))
# Parquet stores a value that repeats in next to no space.
INFO_TYPE = pa.list_(
    pa.struct({"label": pa.int32(), "temperature": pa.float64(), "num_classes": pa.int32()})
)

Integers = NDArray[np.integer[Any]]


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
    entries = _lists(is_labelled * draws.shape[1], pa.array(draws.ravel(), pa.int32()))
    facts = labels, np.full(len(labels), float(temperature)), np.full(len(labels), num_classes)
    fields = list(INFO_TYPE.value_type)
    info = pa.StructArray.from_arrays(
        [pa.array(fact, field.type) for fact, field in zip(facts, fields, strict=True)],
        fields=fields,
    )
    items = items.drop_columns([name for name in COLUMNS if name in items.column_names])
    items = items.append_column(DRAWS_COLUMN, _lists(lengths, entries))
    return items.append_column(INFO_COLUMN, _lists(lengths, info))


def _offsets(lengths: Integers) -> Integers:
    return np.concatenate([[0], lengths.cumsum(dtype=np.int64)])


def _lists(lengths: Integers, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(_offsets(lengths), pa.int32()), values)
