"""TRL's preparation of tokenised data, with the teacher's columns kept in line.

TRL's own would truncate only the tokens, drop the draws before it packs, and make a Python object
of each draw on the way. So its steps are taken here on Arrow tables, and checked against it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ._alignment import check_lengths
from ._column import COLUMNS, Integers, lengths_of, offsets_of, read_column, read_entries, to_lists
from ._datasets import check_columns, column_names, format_of, is_arrow_stream, without_draws
from ._tasks import IGNORED

_COMPARED_ITEMS = 32
_ITEMS_PER_STEP = 64


def prepare_for_sft(prepare: Callable[[Any], Any], dataset: Any, args: Any) -> Any:
    """What ``prepare`` makes of a training set under the ``SFTConfig`` ``args``, with its draws."""
    from trl.trainer.utils import global_then_local_main_first

    names = column_names(dataset)
    check_columns(names)
    if "input_ids" not in names:
        raise ValueError(
            "the training set has a teacher's draws but no 'input_ids'. TRL would tokenise its "
            "text anew, and the draws might not line up: keep the tokens that the teacher read"
        )
    _check_same_as_trl(prepare, dataset, args)
    with global_then_local_main_first():  # the others then read its cache
        return _prepared(dataset, names, args)


def _check_same_as_trl(prepare: Callable[[Any], Any], dataset: Any, args: Any) -> None:
    """A subclass, or a later TRL, may take other steps. This also raises TRL's own refusals."""
    plain = without_draws(dataset)
    if isinstance(plain, datasets.Dataset):
        start = plain.take(min(_COMPARED_ITEMS, len(plain)))
    else:
        start = datasets.Dataset.from_list(list(plain.with_format(None).take(_COMPARED_ITEMS)))
    expected, actual = prepare(start), _prepared(start, start.column_names, args)
    expected, actual = (each.with_format(None)[:] for each in (expected, actual))
    if other := [name for name, column in expected.items() if column != actual.get(name, [])]:
        raise ValueError(
            f"this trainer prepares {other} in a way that SoftTarget cannot follow with a "
            "teacher's draws. Prepare the data set first, capture the draws of that, and pass "
            "dataset_kwargs={'skip_prepare_dataset': True}"
        )


def _prepared(dataset: Any, names: Sequence[str], args: Any) -> Any:
    from trl import pack_dataset

    is_stream = isinstance(dataset, datasets.IterableDataset)
    options = {} if is_stream else {"num_proc": args.dataset_num_proc}
    # Python items may each give a column another type, and cannot share a table before the cut.
    step = 1 if is_stream and not is_arrow_stream(dataset) else _ITEMS_PER_STEP
    prepared = dataset.with_format("arrow")
    if args.packing:
        kept = {"input_ids", "labels", *_masks(names, args), *COLUMNS}
        prepared = prepared.select_columns([name for name in names if name in kept])
    prepared = prepared.map(
        _label_and_truncate,
        with_indices=True,
        batched=True,
        batch_size=step,
        fn_kwargs={
            "masks": _masks(names, args),
            "max_length": None if args.packing else args.max_length,
            "keeps_end": args.truncation_mode == "keep_end",
        },
        **options | ({} if is_stream else {"desc": "Labelling and truncating train dataset"}),
    )
    if args.packing:
        if args.shuffle_dataset:
            prepared = prepared.shuffle(seed=args.seed)
        options |= {} if is_stream else {"desc": "Packing train dataset"}
        prepared = pack_dataset(prepared, args.max_length, args.packing_strategy, options)
    if args.shuffle_dataset:
        prepared = prepared.shuffle(seed=args.seed)
    return prepared.with_format(format_of(dataset)["type"])


def _masks(names: Sequence[str], args: Any) -> list[str]:
    """The columns that TRL masks the tokens with, for items that have no labels."""
    if "labels" in names:
        return []
    is_completion_only = args.completion_only_loss
    if is_completion_only is None:
        is_completion_only = "prompt" in names and "completion" in names
    masks = ["completion_mask"] * is_completion_only + ["assistant_masks"]
    return [name for name in masks if name in names]


def _label_and_truncate(
    items: pa.Table, numbers: list[int], masks: list[str], max_length: int | None, keeps_end: bool
) -> pa.Table:
    own = [name for name in ("input_ids", "labels", *masks) if name in items.column_names]
    lists = {name: items[name].combine_chunks().cast(pa.list_(pa.int64())) for name in own}
    lengths = lengths_of(lists["input_ids"])
    if other := [name for name in own if not np.array_equal(lengths_of(lists[name]), lengths)]:
        raise ValueError(f"each item must have as many {other[0]!r} as 'input_ids'")
    values = {name: each.flatten() for name, each in lists.items()}
    if teachers := [name for name in COLUMNS if name in items.column_names]:
        check_lengths(read_entries(items), lengths.tolist(), numbers)  # the cut would hide a fault
        values |= {name: read_column(items, name).flatten() for name in teachers}
    labels = values.get("labels", values["input_ids"]).to_numpy()
    for name in masks:
        labels = np.where(values.pop(name).to_numpy() != 0, labels, IGNORED)
    values["labels"] = pa.array(labels)

    items = items.drop_columns([*own, *teachers])
    if max_length is not None:
        is_kept, kept_lengths = _truncation(lengths, labels, max_length, keeps_end)
        if not is_kept.all():
            values = {name: each.filter(is_kept) for name, each in values.items()}
        items, lengths = items.filter(kept_lengths > 0), kept_lengths[kept_lengths > 0]
    columns = dict(zip(items.column_names, items.columns, strict=True))
    return pa.table({name: to_lists(lengths, each) for name, each in values.items()} | columns)


def _truncation(
    lengths: Integers, labels: Integers, max_length: int, keeps_end: bool
) -> tuple[Any, Integers]:
    """Which positions stay, and how many of each item: none, if they would have no label."""
    items, offsets = np.arange(len(lengths)).repeat(lengths), offsets_of(lengths)
    positions = np.arange(len(items))
    distances = offsets[items + 1] - 1 - positions if keeps_end else positions - offsets[items]
    is_kept = distances < max_length
    has_label = np.bincount(items[is_kept & (labels != IGNORED)], minlength=len(lengths)) > 0
    return is_kept & has_label[items], np.minimum(lengths, max_length) * has_label
