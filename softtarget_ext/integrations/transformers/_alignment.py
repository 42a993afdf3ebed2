"""Finds each stored entry's label in a batch, however a collator has laid the items out.

A collator may pad, join, truncate and mask. Each such layout is tried, and is taken only if it
puts the items' tokens, and the labels that the draws were made for, where the batch has them.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ._column import DRAWS_COLUMN, INFO_COLUMN, Entries, Integers, offsets_of
from ._numbering import label_key
from ._tasks import IGNORED, Task

NO_POSITION = -1


class Stored(NamedTuple):
    """What some items hold, before they are collated."""

    entries: Entries
    tokens: Integers | None  # at each position, if the items have them


class Misfit(NamedTuple):
    """Why a batch's labels are not those of its items."""

    cause: str


def token_key(task: Task) -> str:
    """The column that shows where an item's positions are in a batch."""
    return "labels" if task is Task.SEQ2SEQ else "input_ids"


def joined(lists: Sequence[Any], lengths: Integers) -> Integers | None:
    """The items' tokens one after another, if they have one for each position."""
    own = [length_of(each) or 0 for each in lists]
    if own != lengths.tolist() or not any(own):
        return None
    return np.concatenate([np.asarray(each, np.int64) for each in itertools.compress(lists, own)])


def length_of(value: Any) -> int | None:
    """None for what is no list of tokens, such as text that the collator will tokenise."""
    is_list = getattr(value, "ndim", 0) == 1 or isinstance(value, list | tuple)
    return len(value) if is_list else None


def check_lengths(
    entries: Entries, lengths: Sequence[int | None], numbers: Sequence[int | None]
) -> None:
    """``lengths`` are how many positions the items have, where that is known."""
    for at, (length, number) in enumerate(zip(lengths, numbers, strict=True)):
        if entries.is_null[at] and length != 0:
            raise ValueError(
                f"{_name(number)} has no {DRAWS_COLUMN!r}, as after concatenating with a data set "
                "that has none: add the draws to every part"
            )
        if length is not None and length != entries.lengths[at]:
            cause = f"it has {length} positions, but draws for {entries.lengths[at]}"
            raise out_of_line(number, cause)


def out_of_line(number: int | None, cause: str) -> ValueError:
    return ValueError(
        f"{DRAWS_COLUMN!r} does not line up with {_name(number)}: {cause}. Whatever cuts or joins "
        f"an item's tokens must do the same to {DRAWS_COLUMN!r} and {INFO_COLUMN!r}. After any "
        "other change than masking more labels, capture the draws again"
    )


def find_positions(
    batch: Mapping[str, Any], is_predicted: Tensor, stored: Stored, task: Task
) -> Integers | Misfit:
    """The stored position of each label that ``is_predicted``, in order."""
    entries, key = stored.entries, label_key(batch)
    labels = _array(batch[key]).reshape(len(batch[key]), -1)
    places = np.flatnonzero(_array(is_predicted))
    if not len(places):
        return places
    wanted = labels.ravel()[places]
    tokens = _like(batch.get(token_key(task)), labels) if stored.tokens is not None else None
    mask = _like(batch.get("attention_mask"), labels) if task is not Task.SEQ2SEQ else None
    misfit, shift = None, int(key == "shift_labels")  # such a label lies one place early
    # By their labels alone, joined items could not be told from what is left of dropped ones.
    may_join = tokens is not None and task is not Task.SEQ2SEQ
    for layout in _layouts(labels.shape, mask, entries.lengths, may_join):
        positions = layout[places] + shift
        if positions.min() < shift or positions.max() >= len(entries.counts):
            continue
        if stored.tokens is not None and tokens is not None:
            is_other = (tokens.ravel() != stored.tokens[layout]) & (layout != NO_POSITION)
            if (is_other & (tokens.ravel() != IGNORED)).any():
                continue
        if (found := _misfit(wanted, positions, entries, task)) is None:
            return positions
        misfit = misfit or found
    return misfit or Misfit("the data collator does more than pad, truncate and mask its tokens")


def _layouts(
    shape: tuple[int, ...], mask: Integers | None, lengths: Integers, may_join: bool
) -> Iterator[Integers]:
    """For each place in a batch, the position that may be there. The likeliest come first."""
    everything = np.ones(shape, bool)  # an item may bring padding of its own
    for is_real in [everything] if mask is None else [mask != 0, everything]:
        real = np.flatnonzero(is_real)
        # How many places and positions each run has: an item in each row, or all of them joined.
        runs = [(is_real.sum(1), lengths)] if len(lengths) == shape[0] else []
        if may_join and (shape[0] == 1 or len(real) == lengths.sum()):
            runs.append((np.array([len(real)]), lengths.sum(keepdims=True)))
        for widths, sizes in runs:
            for positions in _fits(widths, sizes):
                layout = np.full(is_real.size, NO_POSITION)
                layout[real] = positions
                yield layout


def _fits(widths: Integers, sizes: Integers) -> Iterator[Integers]:
    """Runs of positions laid over runs of places, so that they start together, or end so."""
    places = np.arange(widths.sum())
    if (widths == sizes).all():
        yield places
        return
    within = places - offsets_of(widths)[:-1].repeat(widths)
    starts, limits = offsets_of(sizes)[:-1].repeat(widths), sizes.repeat(widths)
    for own in (within, within + (sizes - widths).repeat(widths)):
        yield np.where((own >= 0) & (own < limits), starts + own, NO_POSITION)


def _misfit(wanted: Integers, positions: Integers, entries: Entries, task: Task) -> Misfit | None:
    is_empty = entries.counts[positions] == 0
    if entries.labels is not None:
        labels = entries.labels[positions]
        if len(wrong := np.flatnonzero((labels != wanted) & ~is_empty)):
            at = wrong[0]
            return Misfit(
                f"the label at position {positions[at]} is {wanted[at]}, "
                f"but the draws there were made for the label {labels[at]}"
            )
    missing = positions[is_empty]
    if len(missing) and task is Task.CAUSAL:  # no teacher can predict an item's first token
        missing = np.setdiff1d(missing, offsets_of(entries.lengths))
    if len(missing):
        return Misfit(
            f"position {missing[0]} has a label but no draws, since it was masked when they were "
            "captured"
        )
    return None


def _name(number: int | None) -> str:
    return "an item of the stream" if number is None else f"item {number} of the training set"


def _like(value: Any, labels: Integers) -> Integers | None:
    return _array(value) if isinstance(value, Tensor) and value.shape == labels.shape else None


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.numpy(force=True)
