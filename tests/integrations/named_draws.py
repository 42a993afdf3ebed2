"""Data in which no token occurs twice, with draws that name the token that they belong to."""

import itertools

import numpy as np
import torch

from tests.support.libraries import needs

from .tiny import LENGTHS

needs("datasets")

import pyarrow as pa  # noqa: E402
from datasets import Dataset  # noqa: E402

from softtarget_ext.integrations.transformers._column import with_draws  # noqa: E402
from softtarget_ext.integrations.transformers._draws import DRAWS, DrawsCollator  # noqa: E402
from softtarget_ext.integrations.transformers._tasks import Task  # noqa: E402

CLASSES, WIDTH = 80, 4
_ENDS = list(itertools.accumulate(LENGTHS, initial=2))
TOKENS = [list(range(start, end)) for start, end in itertools.pairwise(_ENDS)]


def masking_prompts(tokens):
    return [-100] * (len(tokens) // 2) + tokens[len(tokens) // 2 :]


def new_items(task=Task.CAUSAL):
    if task is Task.SEQUENCE_CLASSIFICATION:
        return [{"input_ids": ids, "label": ids[0]} for ids in TOKENS]
    targets = TOKENS[::-1] if task is Task.SEQ2SEQ else map(masking_prompts, TOKENS)
    return [{"input_ids": ids, "labels": y} for ids, y in zip(TOKENS, targets, strict=True)]


def named(items, task=Task.CAUSAL, width=WIDTH, temperature=1.0, num_classes=CLASSES):
    """A data set of ``items``, each of whose draws is its own label."""
    lists = [np.atleast_1d(x.get("labels", x.get("label", x.get("input_ids")))) for x in items]
    labels, names = np.concatenate(lists), [each.copy() for each in lists]
    if task is Task.CAUSAL:
        for each in names:
            each[0] = -1
    draws = np.concatenate(names)[labels != -100, None].repeat(width, 1)
    lengths = np.array([len(each) for each in lists])
    options = {"temperature": temperature, "num_classes": num_classes}
    return Dataset(with_draws(pa.Table.from_pylist(items), lengths, labels, draws, **options))


def load(dataset, collator, task=Task.CAUSAL, keep=None, batch_size=4, **options):
    draws = DrawsCollator(dataset, collator, task, CLASSES, keep)
    loader = torch.utils.data.DataLoader(
        draws.loader_dataset(), batch_size, collate_fn=draws, **options
    )
    return list(loader)


def assert_named(batches, expected):
    """Exactly the tokens ``expected`` have draws, and each has its own."""
    taught = []
    for batch in batches:
        labels, draws = batch.get("shift_labels", batch.get("labels")), batch[DRAWS]
        assert draws.dtype is torch.int32
        assert draws.shape[:-1] == labels.shape
        is_taught = draws[..., 0] != -1
        assert torch.equal(draws.long(), labels.where(is_taught, -1)[..., None].expand_as(draws))
        taught += labels[is_taught].tolist()
    assert taught
    assert sorted(taught) == sorted(expected)


def predicted(items, task=Task.CAUSAL):
    """The labels of ``items`` that a teacher has predicted."""
    lists = [np.atleast_1d(x.get("labels", x.get("label", x.get("input_ids")))) for x in items]
    return [int(y) for each in lists for y in each[int(task is Task.CAUSAL) :] if y != -100]


def edited(dataset, number, **changes):
    """With one item's columns changed, each by a function of its value."""
    items = dataset.to_list()
    items[number] |= {name: change(items[number][name]) for name, change in changes.items()}
    return Dataset.from_list(items, dataset.features)
