"""What two ranks saved with a release opens on ranks again."""

import pytest
import torch
import torch.distributed as dist

from softtarget_ext import SoftTargetWarning
from tests.released.test_format_routes import (
    RELEASES,
    SAVED_TABLES,
    assert_whole,
    change_every_label,
    from_distributed_checkpoint,
    unpickled,
    without_class_weights,
)
from tests.support.world import on_every_rank

two_ranks = pytest.mark.parametrize("world", [2], indirect=True)


def saved_block(saved, rank):
    # A state holds DTensors, whose pickles torch 2.11 and 2.16 cannot read from each other.
    if saved == "state" and torch.__version__ < "2.12":
        saved = "state_torch_2.11"
    return unpickled("36056dc", f"sharded_{saved}_rank_{rank}")


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.sweep)], indirect=True)
@pytest.mark.parametrize(("release", "table"), [*SAVED_TABLES, ("36056dc", "sharded")])
@on_every_rank
def test_a_distributed_checkpoint(rank, size, release, table):
    assert_whole(from_distributed_checkpoint(release, table), release, table)


@two_ranks
@pytest.mark.parametrize("saved", ["criterion", "state"])
@on_every_rank
def test_each_ranks_own_block(rank, size, saved):
    def load():
        block = saved_block(saved, rank)
        if saved == "criterion":
            return block
        criterion = without_class_weights("sharded")
        criterion.load_state_dict(block)
        return criterion

    assert_whole(load(), "36056dc", "sharded")
    with pytest.warns(SoftTargetWarning, match=r"sample \d had label"):
        change_every_label(load())


@two_ranks
@on_every_rank
def test_another_ranks_block_is_refused(rank, size):
    with pytest.raises(RuntimeError, match="another rank's part of a sharded table"):
        without_class_weights("sharded").load_state_dict(saved_block("state", 1 - rank))
    with pytest.raises(RuntimeError, match=r"belongs to rank \d of 2, but is used as rank"):
        change_every_label(saved_block("criterion", 1 - rank))


@two_ranks
@pytest.mark.parametrize("release", RELEASES)
@on_every_rank
def test_a_criterion_of_a_subgroup_waits_for_its_group(rank, size, release):
    criterion = unpickled(release, "subgroup_criterion")
    with pytest.raises(RuntimeError, match=r"assign criterion\.process_group again"):
        criterion(torch.zeros(1, 3), torch.tensor([0]), [0])
    criterion.process_group = [dist.new_group([member]) for member in range(size)][rank]
    assert_whole(criterion, release, "dense")
