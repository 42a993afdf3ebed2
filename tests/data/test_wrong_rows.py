"""A collate_fn or sampler may be the user's own, and rows under the wrong sample are refused."""

import copy
import itertools
import os
import random
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    StackDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from softtarget_ext import IndexedDataset, SoftTargetLoss, SoftTargetWarning
from softtarget_ext._ranks import exchange
from tests.support.filing import (
    CLASSES,
    DATASET,
    LABELS,
    LOGITS,
    SAMPLES,
    assert_filed,
    make_criterion,
    make_loader,
)
from tests.support.libraries import needs
from tests.support.world import assert_same_on_all_ranks, on_every_rank

LABEL_CHECK = r"sample \d+ had label \d and now has label \d"
either_table = pytest.mark.parametrize("draws", [None, 4])


def stacked(items):
    return torch.stack([x for x, _ in items]), torch.tensor([int(y) for _, y in items])


def smoothed(items):
    logits, labels = default_collate(items)
    return logits, 0.9 * F.one_hot(labels, CLASSES) + 0.1 / CLASSES


def sorted_in_place(items):
    items.sort(key=lambda item: item[0][0])
    return default_collate(items)


def mixed(items):
    logits, labels, *index = default_collate(items)
    share, target = torch.rand(()), F.one_hot(labels, CLASSES).float()
    return logits.lerp(logits.flip(0), share), target.lerp(target.flip(0), share), *index


def with_second_labels(items):
    logits, labels = default_collate(items)
    return logits.lerp(logits.roll(1, 0), 0.3), labels, labels.roll(1, 0)


def sorted_one_hot(items):
    logits, labels, *index = sorted_in_place(items)
    return logits, F.one_hot(labels, CLASSES).float(), *index


def refilled(items):
    readable = [item for item in items if item is not None]
    return default_collate(readable + [DATASET[5]] * (len(items) - len(readable)))


# Each of these keeps its rows, and yet its labels often look reordered or mixed.


def classes_reversed(items):
    logits, labels = default_collate(items)
    return logits, CLASSES - 1 - labels


def with_sort_order(items):
    logits, labels = default_collate(items)
    return logits, labels, logits[:, 0].argsort()


def with_flags(items):
    return *default_collate(items), torch.arange(len(items)).flip(0)


def with_negatives(items):
    logits, labels = default_collate(items)
    return logits, labels, logits.roll(1, 0), labels.roll(1, 0)


def smoothed_towards_the_next_class(items):
    logits, labels = default_collate(items)
    target = F.one_hot(labels, CLASSES).float()
    return logits, target.lerp(target.roll(1, 1), 0.2)


def smoothed_at_random(items):
    logits, labels = default_collate(items)
    noise = torch.rand(len(items), CLASSES).softmax(1)
    return logits, F.one_hot(labels, CLASSES).float().lerp(noise, 0.2)


def train(criterion, loader, epochs=4):
    for _ in range(epochs):
        for batch in loader:
            criterion(*batch)


@pytest.mark.parametrize(
    "collate_fn",
    [
        stacked,
        smoothed,
        classes_reversed,
        with_sort_order,
        with_flags,
        with_negatives,
        smoothed_towards_the_next_class,
        smoothed_at_random,
    ],
)
@pytest.mark.parametrize("batch_size", [2, 3, 5])
def test_a_collate_fn_that_keeps_its_rows(collate_fn, batch_size):
    criterion = make_criterion()
    loader = criterion.track(make_loader(collate_fn=collate_fn, batch_size=batch_size))
    for _ in range(4):
        for logits, labels, *_ in loader:
            criterion(logits, labels)
    criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 5)


def test_rare_label_noise_that_swaps_two_labels_is_no_reordering():
    def collate_fn(items):
        logits, labels = default_collate(items)
        return logits, labels.flip(0) if next(calls) == 0 else labels

    criterion, calls = make_criterion(), itertools.count()
    train(criterion, criterion.track(DataLoader(DATASET, 2, collate_fn=collate_fn)), epochs=1)
    assert_filed(criterion, 1)


def test_sorting_padded_sequences_by_length_is_refused():
    def collate_fn(items):
        sequences, labels = zip(*sorted(items, key=lambda item: -len(item[0])), strict=True)
        return nn.utils.rnn.pad_sequence(sequences, batch_first=True), torch.tensor(labels)

    criterion, items = make_criterion(), [(torch.ones(n + 1), n % 3) for n in range(SAMPLES)]
    batches = iter(criterion.track(DataLoader(items, 5, collate_fn=collate_fn)))
    with pytest.raises(ValueError, match="reorders or mixes rows"):
        criterion(LOGITS[:5], next(batches)[1])
    assert_filed(criterion, 0)


def test_a_suspicion_leaves_the_batches_and_the_random_generators_as_they_were():
    def collate_fn(items):
        labels = torch.tensor([item.pop("y") for item in items])
        noise = random.random() + np.random.rand() + torch.rand(())
        return default_collate(items)["x"] + noise, CLASSES - 1 - labels

    def epoch(wrap):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        return list(wrap(DataLoader(StackDataset(x=LOGITS, y=LABELS), 3, collate_fn=collate_fn)))

    torch.testing.assert_close(epoch(make_criterion().eval().track), epoch(lambda plain: plain))


def test_a_data_set_that_collates_its_own_batches():
    class Batched(list):
        def __getitems__(self, keys):
            return {"x": LOGITS[keys], "y": LABELS[keys]}

    criterion = make_criterion()
    for batch in criterion.track(make_loader(Batched(range(SAMPLES)), collate_fn=lambda b: b)):
        criterion(batch["x"], batch["y"])
    assert_filed(criterion, 1)


@pytest.mark.parametrize("change", [lambda items: items[1:], lambda items: items * 2])
def test_a_changed_row_count_is_refused(change):
    criterion = make_criterion()
    loader = criterion.track(make_loader(collate_fn=lambda items: stacked(change(items))))
    for call in (criterion, lambda _, labels: criterion.targets(labels)):
        batches = iter(loader)
        with pytest.raises(ValueError, match=r"samples of shape \[4\].*one row for each item"):
            call(*next(batches))
    with pytest.raises(ValueError, match="one entry for each row"):
        criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 0)


@either_table
def test_the_label_check_catches_data_sets_joined_after_wrapping(draws):
    first, second = (IndexedDataset(Subset(DATASET, part)) for part in (range(5), range(5, 10)))
    with pytest.warns(SoftTargetWarning, match=LABEL_CHECK):
        train(make_criterion(draws=draws), make_loader(first + second), epochs=1)


@either_table
def test_the_label_check_catches_mixup_in_a_collate_fn(draws):
    with pytest.warns(SoftTargetWarning, match=LABEL_CHECK):
        train(make_criterion(draws=draws), make_loader(IndexedDataset(DATASET), collate_fn=mixed))


@pytest.mark.parametrize(
    "collate_fn", [sorted_in_place, sorted_one_hot, mixed, with_second_labels, refilled]
)
@pytest.mark.parametrize("use", ["record", "record=False", "targets", "refresh"])
def test_changed_rows_are_refused_before_anything_is_written(collate_fn, use):
    criterion = make_criterion(check_labels=False)
    dataset = [None, *Subset(DATASET, range(1, SAMPLES))] if collate_fn is refilled else DATASET
    loader = criterion.track(make_loader(dataset, shuffle=False, collate_fn=collate_fn))
    batches = iter(loader)
    logits, labels, *_ = next(batches)
    call = {
        "record": lambda: criterion(logits, labels),
        "record=False": lambda: criterion(logits, labels, record=False),
        "targets": lambda: criterion.targets(labels),
        "refresh": lambda: criterion.refresh(nn.Identity(), loader),
    }[use]
    with pytest.raises(ValueError, match=r"(?s)reorders or mixes rows.*IndexedDataset"):
        call()
    assert_filed(criterion, 0)


def test_timms_and_torchvisions_mixers_are_refused():
    needs("timm")
    from timm.data import FastCollateMixup
    from torchvision.transforms import v2

    np.random.seed(0)
    images = [(np.random.randint(256, size=(3, 8, 8), dtype=np.uint8), n % 3) for n in range(8)]
    cutmix = v2.CutMix(num_classes=CLASSES)
    for mixer in (FastCollateMixup(num_classes=CLASSES), lambda b: cutmix(*default_collate(b))):
        criterion = make_criterion()
        batches = iter(criterion.track(DataLoader(images, 4, collate_fn=mixer)))
        with pytest.raises(ValueError, match="reorders or mixes rows"):
            criterion.targets(next(batches)[1])


def test_a_loop_that_passes_its_own_index_may_reorder_rows():
    criterion = make_criterion()
    loader = make_loader(IndexedDataset(DATASET), collate_fn=sorted_one_hot)
    train(criterion, criterion.track(loader), epochs=1)
    criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 2)


@pytest.mark.parametrize("as_dict", [False, True])
def test_refresh_refuses_mixup_in_an_indexed_loader_even_if_only_some_batches_are_mixed(as_dict):
    def collate_fn(items):
        rows = [tuple(item.values()) for item in items] if as_dict else items
        batch = mixed(rows) if next(calls) % 3 == 2 else default_collate(rows)
        return dict(zip(["x", "y", "index"], batch, strict=True)) if as_dict else batch

    criterion, calls = make_criterion(), itertools.count()
    dataset = IndexedDataset(StackDataset(x=LOGITS, y=LABELS) if as_dict else DATASET)
    with pytest.raises(ValueError, match=r"(?s)mixes rows.*criterion\.targets"):
        criterion.refresh(nn.Identity(), make_loader(dataset, collate_fn=collate_fn))
    assert_filed(criterion, 0)


@pytest.mark.parametrize("as_dict", [False, True])
def test_refresh_reads_a_data_set_only_in_workers_if_the_loader_has_them(as_dict):
    class OpenedInWorker(list):
        def __getitem__(self, key):
            return {"x": self.file[key]} if as_dict else (self.file[key],)

    def open_file(worker):
        get_worker_info().dataset.file = LOGITS

    criterion, dataset = make_criterion(), IndexedDataset(OpenedInWorker(range(SAMPLES)))
    options = {"num_workers": 1, "worker_init_fn": open_file, "multiprocessing_context": "fork"}
    loader = make_loader(dataset, collate_fn=lambda items: default_collate(items), **options)
    criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 1)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_repeated_augmentation_over_ranks(rank, size):
    order = [sample for sample in range(SAMPLES) for _ in range(3)]
    criterion = make_criterion()
    loader = criterion.track(DataLoader(DATASET, 4, sampler=order[rank::size]))
    with warnings.catch_warnings():
        warnings.simplefilter("error", SoftTargetWarning)
        train(criterion, loader, epochs=1)
        criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 6)
    assert_same_on_all_ranks(criterion)


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("kind", ["subset", "copy", "sorted by class", "split with own seed"])
@pytest.mark.parametrize("use", ["record", "refresh"])
@on_every_rank
def test_ranks_with_different_data_sets_are_refused_before_anything_is_written(
    rank, size, kind, use
):
    shard = {
        "copy": TensorDataset(*DATASET[rank::size]),
        "sorted by class": TensorDataset(LOGITS[rank::size], torch.full((5,), rank)),
    }.get(kind, Subset(DATASET, range(rank, SAMPLES, size)))
    sampler = DistributedSampler(shard) if kind == "split with own seed" else None
    criterion = SoftTargetLoss(len(shard), CLASSES, check_labels=False)
    loader = criterion.track(DataLoader(shard, 2, sampler=sampler))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"ranks \d and \d track different data sets"):
            train(criterion, loader) if use == "record" else criterion.refresh(
                nn.Identity(), loader
            )
    assert not criterion.visits.any()


class Augmented(list):
    """Has a field that is drawn at random and one of the rank's own, and needs a worker if told."""

    def __init__(self, rank, needs_worker):
        super().__init__(range(SAMPLES))
        self.rank, self.needs_worker = rank, needs_worker

    def __getitem__(self, key):
        assert (get_worker_info() is not None) == self.needs_worker
        return *DATASET[key], random.randrange(1000), 100 * self.rank + key


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("workers", [0, 1])
@on_every_rank
def test_every_rank_may_read_the_whole_of_one_data_set(rank, size, workers):
    torch.manual_seed(rank)
    random.seed(rank)
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    criterion = make_criterion(check_labels=False)
    loader = criterion.track(make_loader(Augmented(rank, bool(workers)), **options))
    with warnings.catch_warnings():
        warnings.simplefilter("error", SoftTargetWarning)
        criterion.refresh(nn.Identity(), loader)
        for logits, labels, *_ in loader:
            criterion(logits, labels)
    assert_filed(criterion, 2 * size)


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_each_fold_and_each_reindexed_table_is_compared_anew(rank, size):
    def train_on(criterion, samples):
        train(criterion, criterion.track(make_loader(Subset(DATASET, samples))), epochs=1)

    for fold in (range(5), range(5, 10)):
        criterion = make_criterion(5)
        train_on(criterion, fold)
        assert (criterion.visits == size).all()
    criterion.reindex([-1] * 5)
    with pytest.raises(ValueError, match="track different data sets"):
        train_on(criterion, range(rank, SAMPLES, size))
    criterion.reset()
    train_on(criterion, range(5))
    criterion.reset()
    with pytest.raises(ValueError, match="track different data sets"):
        train_on(criterion, range(rank, SAMPLES, size))


def fold_loader(fold):
    return make_loader(Subset(DATASET, range(fold, fold + 5)))


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("difference", ["own index", "copied criterion", "loop of its own"])
@on_every_rank
def test_what_one_rank_does_alone_leaves_later_folds_in_step(rank, size, difference):
    for fold in range(3):
        criterion, plain = make_criterion(5), fold_loader(fold)
        is_alone = rank == fold == 0
        if is_alone and difference == "own index":
            train(criterion, make_loader(IndexedDataset(plain.dataset)), epochs=2)
            continue
        train(criterion, criterion.track(plain), epochs=1)
        if is_alone and difference == "copied criterion":
            criterion = copy.deepcopy(criterion)
        if is_alone and difference == "loop of its own":
            for batch in criterion.track(plain):
                criterion(*batch, record=False)
        train(criterion, criterion.track(plain), epochs=1)
        assert (criterion.visits == 2 * size).all()


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("use", ["record", "refresh", "crash"])
@on_every_rank
def test_a_restarted_job_may_find_the_same_store_and_train_on_other_data(rank, size, use):
    group = dist.new_group()
    for fold in range(2):
        exchange._PROGRESS.pop(group, None)  # as in a new process
        criterion = make_criterion(5, process_group=group)
        loader = criterion.track(fold_loader(fold))
        restarts = {"TORCHELASTIC_RESTART_COUNT": str(fold if use == "crash" else 0)}
        with mock.patch.dict(os.environ, restarts):
            if use == "crash" and fold == 0:
                batches = iter(loader)
                with pytest.raises(IndexError):
                    criterion(next(batches)[0], torch.full((4,), CLASSES))
            elif use == "refresh":
                criterion.refresh(nn.Identity(), loader)
            else:
                train(criterion, loader, epochs=1)
        dist.barrier()
    assert (criterion.visits == size).all()


@pytest.mark.parametrize("world", [2], indirect=True)
@on_every_rank
def test_a_random_field_that_repeats_on_one_rank_only_is_no_other_data_set(rank, size):
    class RarelyFlipped(list):
        def __getitem__(self, key):
            return LOGITS[key], 0, int(rank == 1 and next(reads) % 7 == 0)

    criterion, reads = make_criterion(), itertools.count()
    for logits, labels, _ in criterion.track(make_loader(RarelyFlipped(range(SAMPLES)))):
        criterion(logits, labels)
    assert (criterion.visits == size).all()
