"""What only a sharded table does. ``test_sampled.py`` compares its calls with one process."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, DistributedSampler

from softtarget_ext import SoftTargetLoss
from softtarget_ext._backends.native import CpuBackend
from softtarget_ext._ranks import peers
from softtarget_ext.diagnostics import colabel_covariance, find_label_issues
from tests.ranks.steps import (
    KINDS,
    Traffic,
    at_sizes,
    joined,
    loss_and_gradient,
    pair,
    refused,
    step,
    train,
    trained_pair,
)
from tests.support.problem import (
    CLASSES,
    SAMPLES,
    assert_same_bits,
    draw,
    new_criterion,
    new_dataset,
    new_model,
)
from tests.support.tables import DRAWS, assert_identical
from tests.support.world import on_every_rank

SHARDED = KINDS["sharded"]


class LargestTensor(TorchDispatchMode):
    """The most bytes in a tensor that any operator has returned."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.size = max(self.size, tensor.nbytes)
        return result


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def test_it_needs_draws_and_sync():
    with pytest.raises(ValueError, match="shard=True needs a sampled table"):
        new_criterion(shard=True)
    with pytest.raises(ValueError, match="needs sync=True"):
        new_criterion(**SHARDED, sync=False)
    criterion = new_criterion(**SHARDED)
    criterion.sync = False
    with pytest.raises(ValueError, match="needs sync=True"):
        criterion(*draw(4, 0))


def test_one_process_holds_the_only_block():
    shared, alone = trained_pair(0, 1, **SHARDED)
    assert (shared.shard, alone.shard) == (True, False)
    assert "shard=True" in repr(shared)
    assert "shard" not in repr(alone)
    assert_identical(dict(shared.state_dict()), dict(alone.state_dict()))
    for criterion in (shared, alone):
        criterion.reindex([*range(SAMPLES), -1, 3])
    assert shared.num_samples == SAMPLES + 2
    train(pickle.loads(pickle.dumps(shared)), alone, 0, 1)


def test_nothing_is_allocated_before_the_job_starts():
    with LargestTensor() as largest:
        criterion = SoftTargetLoss(10**12, 128_256, draws=16, shard=True).to("cpu").eval()
        criterion = pickle.loads(pickle.dumps(copy.deepcopy(criterion)))
    assert criterion.num_samples == 10**12
    assert largest.size <= 32


@at_sizes(1, 2, 3, 4)
@on_every_rank
def test_its_state_is_a_dtensor_over_the_blocks(rank, size):
    shared, alone = trained_pair(rank, size, **SHARDED)
    assert shared.num_samples == len(shared.visits) == SAMPLES
    state, whole = shared.state_dict(), alone.state_dict()
    assert list(state) == list(whole)
    for key in ("drawn", "visits", "_labels"):
        for tensor in (state[key], getattr(shared, key)):
            assert isinstance(tensor, DTensor)
            assert tensor.placements == (Shard(0),)
            assert_identical(tensor.to_local(), whole[key].chunk(size)[rank])
    with pytest.raises(RuntimeError, match="visits of a sharded table cannot be replaced"):
        shared.visits = alone.visits


@on_every_rank
def test_its_state_keeps_its_own_group_where_another_has_the_same_ranks(rank, size):
    for group in (dist.new_group(), dist.new_group()):
        criterion = SoftTargetLoss(9, 5, draws=DRAWS, shard=True, process_group=group)
        assert criterion.state_dict()["drawn"].device_mesh.get_group() is group


@at_sizes(4)
@on_every_rank
def test_ranks_that_hold_no_sample(rank, size, tmp_path):
    shared = SoftTargetLoss(2, CLASSES, draws=DRAWS, burn_in=0, shard=True)
    alone = SoftTargetLoss(2, CLASSES, draws=DRAWS, burn_in=0, sync=False)
    for number in range(3):
        batches = [draw(3, 10 * number + r) for r in range(size)]
        step(shared, alone, [(z, i % 2, i % 2) for z, _, i in batches], rank)
    dcp.save({"criterion": shared}, checkpoint_id=tmp_path)
    shared.reset()
    dcp.load({"criterion": shared}, checkpoint_id=tmp_path)
    assert_identical(shared.averages([1, 0]), alone.averages([1, 0]))
    assert_same_bits(shared, alone)


@pytest.mark.sweep
@at_sizes(4)
@on_every_rank
def test_no_rank_ever_holds_more_than_its_block(rank, size, tmp_path):
    samples, draws = 40_000, 64
    with LargestTensor() as largest, mock.patch.object(peers, "REINDEX_CHUNK_ROWS", 4096):
        criterion = SoftTargetLoss(samples, CLASSES, draws=draws, shard=True, burn_in=0)
        criterion(*draw(9, rank))
        criterion.reindex(torch.arange(samples).flip(0))
        dcp.save({"criterion": criterion}, checkpoint_id=tmp_path)
        dcp.load({"criterion": criterion}, checkpoint_id=tmp_path)
    block = samples // size * draws * 4
    assert block <= largest.size <= 2 * block  # the check of a loaded state widens it to int64


@at_sizes(2, 4)
@pytest.mark.parametrize(("samples", "classes"), [(SAMPLES, CLASSES), (100_000, 4096)])
@on_every_rank
def test_traffic_follows_the_rows_that_count(rank, size, samples, classes):
    shared = SoftTargetLoss(samples, classes, **SHARDED)
    index = torch.zeros(5 + rank, dtype=torch.int64)  # rank 0 owns them all
    labels = torch.tensor([-100, -100, *[0] * (3 + rank)])
    batch = torch.zeros(len(index), classes), labels, index
    shared(*batch)
    own, served = 3 + rank, sum(range(3, 3 + size)) * (rank == 0)
    expected = [56 * size, 8 * own, (4 * DRAWS + 8) * served, (4 * DRAWS + 8) * own]
    for record, sizes in ((True, expected), (False, expected[:3])):
        with Traffic() as traffic:
            shared(*batch, record=record)
        assert traffic.collectives == [("alltoall_base_.default", each) for each in sizes]


@at_sizes(2, 3, 4)
@on_every_rank
def test_every_reader_gives_what_the_whole_table_does(rank, size):
    shared, alone = trained_pair(rank, size, **SHARDED, ignore_index=2, label_smoothing=0.1)
    logits, labels, index = draw(6 * rank, rank)
    stray = index.where(labels != 2, 10**9)
    readers = [
        lambda c: loss_and_gradient(c, logits, labels, stray, record=False),
        lambda c: c.averages(index.view(2, -1) if rank else []),
        lambda c: c.averages(rank),
        lambda c: c.targets(labels, stray),
        lambda c: c.targets(labels.view(rank, 6), index.view(rank, 6)),
        lambda c: c.targets(logits.softmax(1), index.tolist()),
        lambda c: tuple(find_label_issues(c, new_dataset().tensors[1])),
        colabel_covariance,
    ]
    for read in readers:
        assert_identical(read(shared), read(alone))
    train(shared, alone, rank, size)


@on_every_rank
def test_a_readers_error_is_raised_on_all(rank, size):
    shared, alone = trained_pair(rank, size, **SHARDED)
    with refused(shared, IndexError, "index 99 is out of range"):
        shared.averages([99 if rank == 1 else 0])
    with refused(shared, ValueError, "one entry for each row of target"):
        shared.targets(torch.tensor([0]), [0, 0] if rank == 1 else [0])
    with refused(shared, RuntimeError, "rank 0 has 'read' and rank 1 has 'loss'"):
        shared(*draw(4, rank), record=rank != 0)
    with refused(shared, IndexError, "old sample numbers .* got 99"):
        shared.reindex([99 if rank == 1 else 0])
    with refused(shared, RuntimeError, "agree on the rows to reindex by"):
        shared.reindex([0, rank])
    train(shared, alone, rank, size)


@at_sizes(2, 3, 4)
@pytest.mark.parametrize("length", [SAMPLES, 50])
@on_every_rank
def test_reindex_moves_samples_between_ranks(rank, size, length):
    shared, alone = trained_pair(rank, size, **SHARDED)
    rows = torch.randint(-1, SAMPLES, (length,), generator=torch.Generator().manual_seed(0))
    rows[1] = -1
    with mock.patch.object(peers, "REINDEX_CHUNK_ROWS", 5):
        shared.reindex(rows)
    alone.reindex(rows)
    assert shared.num_samples == length
    assert_same_bits(shared, alone)
    train(shared, alone, rank, size)
    for criterion in (shared, alone):
        criterion.reindex([5, 20])
    assert_same_bits(shared, alone)


@on_every_rank
def test_a_tracked_loader(rank, size):
    (shared, alone), model, dataset = pair(**SHARDED), new_model(), new_dataset()
    samplers = [DistributedSampler(dataset, size, r) for r in range(size)]
    loader = shared.track(DataLoader(dataset, SAMPLES, sampler=samplers[rank]))
    for _ in range(3):
        for features, labels in loader:
            shared(model(features), labels)
        shards = [torch.tensor(list(sampler)) for sampler in samplers]
        alone(*joined([(model(dataset[i][0]), dataset[i][1], i) for i in shards]))
    assert_same_bits(shared, alone)


@on_every_rank
def test_reductions_of_the_visits_cover_every_block(rank, size):
    shared = new_criterion(**SHARDED)
    assert not shared.visits.any()
    shared(torch.zeros(CLASSES), torch.tensor(0), 0)
    assert shared.visits.any()


@on_every_rank
def test_a_rank_with_no_averages_of_its_own_does_not_take_the_table_for_empty(rank, size):
    shared = new_criterion(**SHARDED, online=False)
    shared.observe(torch.zeros(CLASSES), 0)
    shared(*draw(2 * SAMPLES, rank))
    with pytest.raises(RuntimeError, match="no sample has an average"):
        new_criterion(**SHARDED, online=False)(*draw(2 * SAMPLES, rank))


@on_every_rank
def test_a_pass_that_fails_on_one_rank_leaves_out_only_its_rows(rank, size):
    shared, alone = trained_pair(rank, size, **SHARDED, backend="cpu")
    batches = [draw(9, r) for r in range(size)]
    if rank == 0:
        fault = mock.patch.object(CpuBackend, "sampled_pass", side_effect=torch.OutOfMemoryError)
        with fault, pytest.raises(torch.OutOfMemoryError):
            shared(*batches[rank])
    else:
        shared(*batches[rank])
    alone(*joined(batches[1:]))
    assert_same_bits(shared, alone)
    train(shared, alone, rank, size)


@pytest.mark.parametrize("change", ["reset", "load", "edit", "load-first"])
@on_every_rank
def test_a_block_changed_on_one_rank_is_reported(rank, size, change):
    shared, alone = trained_pair(rank, size, **SHARDED)
    if change == "load-first":
        shared = new_criterion(**SHARDED)
    if rank == 1:
        if change == "reset":
            shared.reset()
        elif change == "edit":
            shared.visits.to_local().add_(1)
        else:
            shared.load_state_dict(alone.state_dict())
    for _ in range(2):
        with refused(shared, RuntimeError, "ranks 0 and 1 hold parts of two SoftTarget tables"):
            shared(*draw(4, rank))
    shared.load_state_dict(alone.state_dict())
    train(shared, alone, rank, size)


@on_every_rank
def test_a_dense_state_is_drawn_from_as_by_one_process(rank, size):
    dense = trained_pair(rank, size)[1].state_dict()
    shared, alone = pair(**SHARDED)
    for criterion in (shared, alone):
        criterion.load_state_dict(dense)
    assert_same_bits(shared, alone)


@on_every_rank
def test_a_block_is_copied_but_never_saved_as_the_table(rank, size):
    shared, alone = trained_pair(rank, size, **SHARDED)
    state = shared.state_dict()
    for part in (shared, state, copy.deepcopy(state), state["visits"]):
        for save in (through_torch_save, pickle.dumps):
            with pytest.raises(RuntimeError, match="holds only its own block"):
                save(part)
    with pytest.raises(RuntimeError, match="drawn is a DTensor from a sharded table"):
        alone.load_state_dict(state)

    resumed, gathered = new_criterion(**SHARDED), new_criterion(**SHARDED)
    resumed.load_state_dict(copy.deepcopy(state))
    whole = {key: each.full_tensor() if each.dim() else each for key, each in state.items()}
    gathered.load_state_dict(torch.load(io.BytesIO(through_torch_save(whole))))
    for each in (resumed, gathered, copy.deepcopy(shared)):
        train(each, copy.deepcopy(alone), rank, size)
    shared.reset()
    assert not pickle.loads(pickle.dumps(shared)).visits.any()  # there is nothing to lose


@on_every_rank
def test_draws_out_of_range_are_refused_by_their_owner_and_then_by_all(rank, size):
    shared, alone = trained_pair(rank, size, **SHARDED)
    state = copy.deepcopy(alone.state_dict())
    state["drawn"][-1, 0] = CLASSES
    if rank == size - 1:
        with refused(shared, RuntimeError, f"drawn holds {CLASSES}"):
            shared.load_state_dict(state)
    else:
        shared.load_state_dict(state)
    with refused(shared, RuntimeError, "hold parts of two SoftTarget tables"):
        shared(*draw(4, rank))


@at_sizes(3)
@on_every_rank
def test_a_subgroup(rank, size, tmp_path):
    group = dist.new_group([1, 2])
    if rank == 0:
        return
    shared, alone = trained_pair(rank - 1, 2, **SHARDED, process_group=group)
    dcp.save({"criterion": shared}, checkpoint_id=tmp_path, process_group=group)
    resumed = new_criterion(**SHARDED)
    resumed.process_group = group
    dcp.load({"criterion": resumed}, checkpoint_id=tmp_path, process_group=group)
    train(resumed, alone, rank - 1, 2)


def train_alone(alone, steps):
    for number in steps:
        alone(*draw(12, number))
    return alone


def train_together(shared, rank, size, steps):
    for number in steps:
        shared(*(part.chunk(size)[rank] for part in draw(12, number)))


@on_every_rank
def save_after_the_first_half(rank, size, kind, folder):
    shared = new_criterion(**kind)
    train_together(shared, rank, size, range(6))
    dcp.save({"criterion": shared}, checkpoint_id=folder)


@on_every_rank
def resume_for_the_second_half(rank, size, kind, folder):
    shared = new_criterion(**kind, device="meta" if size == 3 else "cpu")
    dcp.load({"criterion": shared}, checkpoint_id=folder)
    train_together(shared, rank, size, range(6, 12))
    assert_same_bits(shared, train_alone(new_criterion(draws=DRAWS, sync=False), range(12)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("sharded", 2), ("sharded", 3)),
        (("sharded", 4), ("sharded", 2)),
        (("sharded", 3), ("sharded", 1)),
        (("sharded", 3), ("sampled", 2)),
        (("sampled", 2), ("sharded", 4)),
    ],
    ids=lambda value: "{}-{}".format(*value),
)
def test_a_distributed_checkpoint_resumes_at_another_world_size(worlds, tmp_path, before, after):
    save_after_the_first_half(worlds[before[1]], kind=KINDS[before[0]], folder=tmp_path)
    resume_for_the_second_half(worlds[after[1]], kind=KINDS[after[0]], folder=tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_outside_any_job(worlds, tmp_path):
    save_after_the_first_half(worlds[2], kind=SHARDED, folder=tmp_path)
    loaded = new_criterion(draws=DRAWS)
    dcp.load({"criterion": loaded}, checkpoint_id=tmp_path)
    assert_same_bits(loaded, train_alone(new_criterion(draws=DRAWS), range(6)))
