"""Every rank holds the table of one process that is given the ranks' batches in rank order."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

from softtarget_ext import IndexedDataset, SoftTargetLoss
from softtarget_ext._ranks import exchange
from softtarget_ext._ranks.exchange import checksum
from tests.ranks.steps import Traffic, pair, refused, step, train, trained_pair
from tests.support.problem import (
    CLASSES,
    SAMPLES,
    assert_same_bits,
    draw,
    new_criterion,
    new_dataset,
    new_model,
    soft_labels,
)
from tests.support.world import on_every_rank


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "torch"},
        {"init": "label", "lagged": True, "label_smoothing": 0.1, "reduction": "none"},
        {"weight": torch.linspace(0.5, 2, CLASSES), "ignore_index": 2, "update_every": 1},
    ],
    ids=["defaults", "torch", "from-label", "weighted"],
)
@on_every_rank
def test_uneven_and_empty_batches(rank, size, options):
    shared, alone = pair(**options)
    schedule = [(8, 8, 8), (7, 1, 30), (0, 5, 5), (5, 0, 5), (0, 0, 0), (3, 3, 0), (8, 8, 8)]
    for number, rows in enumerate(schedule):
        step(shared, alone, [draw(rows[r], 10 * number + r) for r in range(size)], rank)
    assert_same_bits(shared, alone)


@on_every_rank
def test_ranks_may_bring_different_types_and_shapes(rank, size):
    def forms(seed):
        logits, labels, index = draw(3, seed)
        soft = soft_labels(logits, labels)
        return [
            (logits.bfloat16(), labels.to(torch.uint8), index.tolist()),
            (logits.half(), soft, index.numpy()),
            (logits.double(), soft, index.int()),
            (logits.t()[None], labels[None], index[None]),
            (logits[0], labels[0], index[0]),
            (logits.t().contiguous().t(), soft, index),
        ]

    shared, alone = pair(weight=torch.linspace(0.5, 2, CLASSES), init="label")
    for number in range(12):
        stride = number // 6  # first one form on all ranks, then another on each
        batches = [forms(10 * number + r)[(number + stride * r) % 6] for r in range(size)]
        step(shared, alone, batches, rank)
    assert_same_bits(shared, alone)


@on_every_rank
def test_a_sample_on_several_ranks_is_visited_in_rank_order(rank, size):
    shared = new_criterion(burn_in=0, update_every=1, beta=0.5)
    certain = torch.eye(CLASSES).log()[rank]
    shared(certain, torch.tensor(0), 4)
    expected = {2: [0.5, 0.5, 0, 0, 0], 3: [0.25, 0.25, 0.5, 0, 0]}[size]
    assert shared.ema[4].tolist() == expected
    assert shared.visits[4] == shared.visits.sum() == size


@on_every_rank
def test_ignored_and_overflowed_rows_are_left_out_everywhere(rank, size):
    shared, alone = trained_pair(rank, size)
    visits = shared.visits.sum()
    batches = [draw(4, r) for r in range(size)]
    batches[0][0][1, 2] = torch.inf
    batches[1][1][3], batches[1][2][3] = -100, 10**9
    step(shared, alone, batches, rank)
    assert_same_bits(shared, alone)
    assert shared.visits.sum() == visits + 4 * size - 2


@on_every_rank
def test_observe(rank, size):
    shared, alone = pair(online=False)
    for number in range(3):
        batches = [draw(5 * r + number, 10 * number + r) for r in range(size)]
        with torch.inference_mode():
            shared.observe(batches[rank][0], batches[rank][2])
        for logits, _, index in batches:
            alone.observe(logits, index)
    assert_same_bits(shared, alone)


@on_every_rank
def test_nothing_else_is_a_collective(rank, size):
    shared, alone = trained_pair(rank, size)
    if rank == 0:
        batch = draw(4, 0)
        with Traffic() as traffic:
            shared(*batch, record=False)
            with torch.no_grad():
                shared(*batch)
            shared.eval()(*batch)
            shared.train().load_state_dict(copy.deepcopy(shared).state_dict())
            new_criterion(online=False)(*batch)
            new_criterion(sync=False)(*batch)
        assert traffic.collectives == []
    train(shared, alone, rank, size)


@pytest.mark.parametrize("num_samples", [SAMPLES, 100_000])
@on_every_rank
def test_a_step_costs_two_all_gathers_whatever_the_table(rank, size, num_samples):
    shared = SoftTargetLoss(num_samples, CLASSES)
    logits, labels, index = draw(12 if rank == 1 else 3, rank)
    shared(logits, labels, index)
    with Traffic() as traffic, mock.patch.object(exchange, "checksum") as spy:
        shared(logits.bfloat16(), labels, index)
    spy.assert_not_called()
    assert traffic.collectives == [
        ("_allgather_base_.default", 56),
        ("_allgather_base_.default", 12 * (2 * CLASSES + 16)),
    ]


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        ({"index": [0, SAMPLES]}, IndexError, f"index {SAMPLES} is out of range"),
        ({"index": [-1, 0]}, IndexError, "index -1 is out of range"),
        ({"target": torch.tensor([0, CLASSES])}, IndexError, f"target {CLASSES} is out of range"),
        ({"target": None}, TypeError, "target must be a tensor"),
        ({"index": None}, ValueError, "IndexedDataset"),
        ({"index": [0]}, ValueError, "one entry for each row"),
        ({"input": torch.zeros(2, CLASSES + 1)}, ValueError, f"input has {CLASSES + 1} classes"),
        ({"input": torch.zeros(2, CLASSES).double()}, TypeError, "backend='cpu' takes float32"),
    ],
    ids=["index", "negative", "label", "no-target", "no-index", "short", "classes", "float64"],
)
@on_every_rank
def test_an_error_on_one_rank_is_raised_on_all(rank, size, spoil, error, message):
    shared, alone = trained_pair(rank, size, backend="cpu")
    arguments = dict(zip(("input", "target", "index"), draw(2, rank), strict=True))
    with refused(shared, error, message if rank == 1 else f"(?s)on rank 1: .*{message}"):
        shared(**(arguments | spoil if rank == 1 else arguments))
    train(shared, alone, rank, size)


@on_every_rank
def test_a_bad_index_in_observe_is_raised_on_all(rank, size):
    shared, alone = trained_pair(rank, size)
    with refused(shared, IndexError, "index 99 is out of range"):
        shared.observe(torch.zeros(1, CLASSES), [99 if rank == 0 else 0])
    train(shared, alone, rank, size)


@pytest.mark.parametrize("change", ["load", "reset", "one-bit", "swap", "replace"])
@on_every_rank
def test_a_table_changed_on_one_rank_is_reported(rank, size, change):
    shared, alone = trained_pair(rank, size)
    if rank == size - 1:
        if change == "load":
            shared.load_state_dict(new_criterion().state_dict())
        elif change == "reset":
            shared.reset()
        elif change == "one-bit":
            shared.ema.view(torch.int32)[-1, -1] ^= 1
        elif change == "swap":
            shared.ema.copy_(shared.ema.flip(0))
        else:
            shared.visits = shared.visits + 1
    for _ in range(2):  # trying again does not make it go away
        with refused(shared, RuntimeError, f"ranks 0 and {size - 1} hold different"):
            shared(*draw(4, rank))
    shared.load_state_dict(alone.state_dict())
    train(shared, alone, rank, size)


@on_every_rank
def test_a_checkpoint_loaded_on_one_rank_before_the_first_step_is_reported(rank, size):
    shared = new_criterion()
    saved = trained_pair(rank, size)[1].state_dict()
    if rank == 0:
        shared.load_state_dict(saved)
    with refused(shared, RuntimeError, "load a checkpoint.* on every rank"):
        shared(*draw(4, rank))


def test_the_checksum_covers_a_table_of_several_chunks():
    table = torch.zeros(2**21 + 5)
    checksums = {checksum(table)}
    for position in (0, 1, 2**20, 2**21, -1):
        table[position] = -0.0
        checksums.add(checksum(table))
        table[position] = 0.0
    assert len(checksums) == 6


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("beta", 0.25),
        ("gamma", 0.25),
        ("update_every", 3),
        ("label_smoothing", 0.1),
        ("init", "label"),
        ("backend", "torch"),
    ],
)
@on_every_rank
def test_a_setting_changed_on_one_rank_is_named(rank, size, name, value):
    shared, _ = trained_pair(rank, size)
    if rank == 1:
        setattr(shared, name, value)
    with refused(shared, RuntimeError, f"agree on {name}, .* rank 1 has {value!r}"):
        shared(*draw(4, rank))


@on_every_rank
def test_tables_of_different_sizes_are_named(rank, size):
    shared = SoftTargetLoss(SAMPLES + rank, CLASSES)  # as from the length of each rank's shard
    with refused(shared, RuntimeError, f"num_samples, but rank 0 has {SAMPLES} and rank 1 has"):
        shared(*draw(4, rank))


@on_every_rank
def test_ranks_in_different_calls_are_told_so(rank, size):
    shared, _ = trained_pair(rank, size)
    logits, labels, index = draw(4, rank)
    with refused(shared, RuntimeError, "rank 0 has 'observe or refresh' and rank 1 has 'loss'"):
        shared.observe(logits, index) if rank == 0 else shared(logits, labels, index)


@on_every_rank
def test_recomputation_is_refused_before_any_second_visit(rank, size):
    shared, _ = trained_pair(rank, size)
    logits, labels, index = draw(4, rank)
    loss = checkpoint(shared, logits.requires_grad_(), labels, index, use_reentrant=False)
    with refused(shared, RuntimeError, "outside activation checkpointing"):
        loss.backward()


@pytest.mark.parametrize("world", [3], indirect=True)
@on_every_rank
def test_a_subgroup(rank, size):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(TypeError, match="a ProcessGroup that holds this rank"):
            new_criterion(process_group=group)
        return
    shared, alone = trained_pair(rank - 1, 2, process_group=group)
    with refused(shared, IndexError, "on rank 2: index 99" if rank == 1 else "^index 99"):
        shared.observe(torch.zeros(CLASSES), 99 if rank == 2 else 0)

    duplicate = copy.deepcopy(shared)
    assert duplicate.process_group is group
    train(duplicate, copy.deepcopy(alone), rank - 1, 2)

    unpickled = pickle.loads(pickle.dumps(shared))
    with refused(unpickled, RuntimeError, "assign criterion.process_group again"):
        unpickled(*draw(4, rank))
    unpickled.process_group = group
    train(unpickled, alone, rank - 1, 2)


@on_every_rank
def test_a_pickle_of_the_whole_world_needs_no_help(rank, size):
    shared, alone = trained_pair(rank, size, process_group=dist.group.WORLD)
    train(pickle.loads(pickle.dumps(shared)), alone, rank, size)


@on_every_rank
def test_a_group_of_one_costs_nothing_and_compiles_whole(rank, size):
    own_group, _ = dist.new_subgroups(group_size=1)
    shared, alone = pair(process_group=own_group)
    with Traffic() as traffic:
        train(shared, alone, 0, 1)
    assert traffic.collectives == []
    torch.compiler.reset()
    train(torch.compile(shared, fullgraph=True, backend="eager"), alone, 0, 1)


@pytest.mark.parametrize("world", [1], indirect=True)
@on_every_rank
def test_a_world_of_one_compiles_whole(rank, size):
    shared, alone = pair()
    train(torch.compile(shared, fullgraph=True, backend="eager"), alone, rank, size)


def observe_in_rank_order(alone, model, batches_by_rank):
    for number in range(max(map(len, batches_by_rank))):
        for batches in batches_by_rank:
            for features, _, index in batches[number : number + 1]:
                alone.observe(model(features), index)


@pytest.mark.parametrize("is_tracked", [False, True], ids=["indexed", "tracked"])
@on_every_rank
def test_refresh_with_a_distributed_sampler(rank, size, is_tracked):
    def loader(dataset, r):
        return DataLoader(dataset, 5, sampler=DistributedSampler(dataset, size, r))

    (shared, alone), model, dataset = pair(online=False), new_model(), new_dataset()
    indexed = [loader(IndexedDataset(dataset), r) for r in range(size)]
    shared.refresh(model, shared.track(loader(dataset, rank)) if is_tracked else indexed[rank])
    observe_in_rank_order(alone, model, [list(batches) for batches in indexed])
    assert_same_bits(shared, alone)
    assert (shared.visits > shared.burn_in).all()


@pytest.mark.parametrize("shards", [(20, 3, 0), (0, 9, 14), (0, 0, 0)], ids=str)
@on_every_rank
def test_refresh_with_different_numbers_of_batches(rank, size, shards):
    (shared, alone), model = trained_pair(rank, size), new_model()
    samples = torch.arange(sum(shards)).split(shards)
    dataset = IndexedDataset(new_dataset())
    loaders = [DataLoader(dataset, 4, sampler=samples[r].tolist()) for r in range(size)]
    shared.refresh(model, loaders[rank])
    observe_in_rank_order(alone, model, [list(loader) for loader in loaders])
    train(shared, alone, rank, size)


@pytest.mark.parametrize("fault", ["model", "index"])
@on_every_rank
def test_an_error_during_refresh_is_raised_on_all(rank, size, fault):
    def forward(model, batch):
        if batch[-1][0] == 8:  # only rank 1 gets this far, when the others have finished
            if fault == "model":
                raise OSError("unreadable image")
            batch[-1][0] = 99
        return model(batch[0])

    shared, _ = pair()
    loader = DataLoader(IndexedDataset(new_dataset()), 4, sampler=range(16 if rank == 1 else 4))
    error = IndexError if fault == "index" else OSError if rank == 1 else RuntimeError
    with pytest.raises(error, match=r"unreadable image|index 99"):
        shared.refresh(new_model(), loader, forward=forward)
    assert shared.visits.count_nonzero() == 8
    shared.reset()
    train(shared, new_criterion(sync=False), rank, size)
