"""A distributed checkpoint never holds a mixture of the ranks' tables."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from softtarget_ext import SoftTargetLoss
from softtarget_ext._tables.tables import ShardedTable
from tests.ranks.steps import KINDS, at_sizes, each_kind, kinds, train, trained_pair
from tests.support.problem import assert_same_bits, draw, new_criterion
from tests.support.tables import assert_identical
from tests.support.world import on_every_rank

two_ranks = at_sizes(2)
unsharded = kinds("dense", "sampled")
MIXTURE = "ranks hold different SoftTarget tables under 'criterion."


def private_criterion(rank, kind):
    criterion = new_criterion(**kind, sync=False)
    for number in range(4):
        criterion(*draw(20, 10 * number + rank))
    return criterion


@unsharded
@two_ranks
@on_every_rank
def test_tables_that_differ_are_refused_on_every_rank(rank, size, kind, tmp_path):
    criterion = private_criterion(rank, kind)
    with pytest.raises(dcp.CheckpointException, match=MIXTURE):
        dcp.save({"criterion": criterion}, checkpoint_id=tmp_path)
    state = get_model_state_dict(nn.ModuleDict({"criterion": criterion}))
    with pytest.raises(dcp.CheckpointException, match=MIXTURE):
        dcp.save(state, checkpoint_id=tmp_path)
    assert not (tmp_path / ".metadata").exists()


@unsharded
@two_ranks
@on_every_rank
def test_an_asynchronous_save_compares_too(rank, size, kind, tmp_path):
    shared, alone = trained_pair(rank, size, **kind)
    dcp.async_save({"criterion": shared}, checkpoint_id=tmp_path / "good").result()
    loaded = new_criterion(**kind)
    dcp.load({"criterion": loaded}, checkpoint_id=tmp_path / "good")
    assert_same_bits(loaded, alone)
    if rank == 1:
        shared.reset()
    with pytest.raises(dcp.CheckpointException, match=MIXTURE):
        dcp.async_save({"criterion": shared}, checkpoint_id=tmp_path / "bad").result()


@unsharded
@pytest.mark.parametrize("way", ["own-key", "own-folder", "equal-tables"])
@two_ranks
@on_every_rank
def test_private_tables_that_cannot_mix_are_saved(rank, size, kind, way, tmp_path):
    criterion = private_criterion(0 if way == "equal-tables" else rank, kind)
    key, options = f"criterion_{rank}" if way == "own-key" else "criterion", {}
    if way == "own-folder":
        tmp_path, options = tmp_path / str(rank), {"process_group": dist.new_subgroups(1)[0]}
    dcp.save({key: criterion}, checkpoint_id=tmp_path, **options)
    assert b"softtarget_ext" not in (tmp_path / ".metadata").read_bytes()
    loaded = new_criterion(**kind, sync=False)
    dcp.load({key: loaded}, checkpoint_id=tmp_path, **options)
    assert_same_bits(loaded, criterion)


@unsharded
@two_ranks
@on_every_rank
def test_other_savers_see_plain_tensors(rank, size, kind):
    state, file = dict(private_criterion(rank, kind).state_dict()), io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert {type(tensor) for tensor in loaded.values()} == {torch.Tensor}
    assert_identical(loaded, state)
    assert_identical(safetensors.torch.load(safetensors.torch.save(state)), state)
    assert_identical(copy.deepcopy(state), state)


@each_kind
@two_ranks
@on_every_rank
def test_a_checkpoint_that_is_refused_after_it_was_written_stops_every_rank(
    rank, size, kind, tmp_path
):
    shared, alone = trained_pair(rank, size, **kind)
    dcp.save({"criterion": shared}, checkpoint_id=tmp_path / "good")
    dcp.save({"criterion": new_criterion(**kind, burn_in=7)}, checkpoint_id=tmp_path / "bad")
    with pytest.raises(RuntimeError, match="saved with burn_in=7"):
        dcp.load({"criterion": shared}, checkpoint_id=tmp_path / "bad")
    if rank == 0:
        shared.reset()
    with pytest.raises(RuntimeError, match="cannot be used or saved"):
        shared(*draw(4, rank))
    dcp.load({"criterion": shared}, checkpoint_id=tmp_path / "good")
    train(shared, alone, rank, size)


@two_ranks
@on_every_rank
def test_a_rank_that_did_not_finish_a_sharded_reindex_does_not_save_its_old_block(rank, size):
    shared, alone = trained_pair(rank, size, **KINDS["sharded"])
    rows = torch.arange(shared.num_samples).flip(0)
    if rank == 0:
        shared.reindex(rows)
    else:
        interrupt = mock.patch.object(ShardedTable, "replace_block", side_effect=KeyboardInterrupt)
        with interrupt, pytest.raises(KeyboardInterrupt):
            shared.reindex(rows)
        with pytest.raises(RuntimeError, match=r"reindex\(\) did not finish"):
            shared.state_dict()
    with pytest.raises(RuntimeError, match=r"reindex\(\) did not finish"):
        shared.reindex(rows)
    shared.load_state_dict(alone.state_dict())
    train(shared, alone, rank, size)


def save_asynchronously(state, **options):
    dcp.async_save(state, **options).result()


@at_sizes(4)
@pytest.mark.parametrize("groups", [[[0, 1], [2, 3]], [[0], [1, 2, 3]]], ids=["even", "uneven"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@on_every_rank
def test_sharded_tables_of_two_groups(rank, size, groups, is_async, tmp_path):
    save = save_asynchronously if is_async else dcp.save
    number = int(rank in groups[1])
    group = [dist.new_group(ranks) for ranks in groups][number]
    options = KINDS["sharded"] | {"process_group": group}
    shared, alone = trained_pair(dist.get_rank(group), dist.get_world_size(group), **options)

    def assert_resumes(key, folder):
        save({key: shared}, checkpoint_id=folder)
        assert b"softtarget_ext" not in (folder / ".metadata").read_bytes()
        loaded = new_criterion(**options)
        dcp.load({key: loaded}, checkpoint_id=folder)
        assert_same_bits(loaded, alone)

    if len(groups[0]) == len(groups[1]):  # equal tables, as under tensor parallelism
        assert_resumes("criterion", tmp_path / "equal")
    for criterion in (shared, alone):
        criterion.reindex(torch.arange(shared.num_samples).roll(number))
    with pytest.raises(dcp.CheckpointException, match=MIXTURE):
        save({"criterion": shared}, checkpoint_id=tmp_path / "mixed")
    assert_resumes(f"criterion_{number}", tmp_path / "apart")
    if groups[number] == [rank]:  # its one block is the table
        file = io.BytesIO()
        torch.save(shared.state_dict(), file)
        assert b"softtarget_ext" not in file.getvalue()
        loaded = new_criterion(**options)
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert_same_bits(loaded, alone)


@two_ranks
@on_every_rank
def test_a_sharded_table_with_an_empty_block_survives_each_way_of_staging(rank, size, tmp_path):
    shared = SoftTargetLoss(1, 3, draws=2, shard=True)
    shared.observe(torch.tensor([0.0, 0.0, 50.0]), 0)
    state = shared.state_dict()
    staged = {
        "writer": (state, {"storage_writer": dcp.FileSystemWriter(tmp_path / "writer")}),
        # As a save in a process of its own receives it.
        "sent": (pickle.loads(ForkingPickler.dumps(copy.deepcopy(state))), {}),
    }
    for name, (each, options) in staged.items():
        save_asynchronously(each, checkpoint_id=tmp_path / name, **options)
        loaded = SoftTargetLoss(1, 3, draws=2, shard=True)
        dcp.load(loaded.state_dict(), checkpoint_id=tmp_path / name)
        assert loaded.drawn.full_tensor().tolist() == [[2, 2]]
