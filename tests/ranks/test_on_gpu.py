"""As much of the exchange as one GPU can show."""

import os
from unittest import mock

import pytest
import torch.distributed as dist

from softtarget_ext._ranks.peers import Peers
from tests.ranks.steps import each_kind, pair, refused, step
from tests.support.problem import assert_same_bits, draw
from tests.support.world import LOOPBACK, on_every_rank

pytestmark = pytest.mark.gpu


def check_on_gpu(rank, size, **options):
    shared, alone = pair(**options)
    for number in range(6):
        batches = [draw(7 * r + number, 10 * number + r) for r in range(size)]
        step(shared, alone, [(z.cuda().bfloat16(), y, i) for z, y, i in batches], rank)
    assert_same_bits(shared, alone)
    logits, labels, index = draw(4, rank)
    with refused(shared, IndexError, "is out of range"):  # and no device-side assertion
        shared(logits.cuda(), labels, index + 99 * (rank == 0))


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.parametrize("name", ["cuda", "triton"])
@each_kind
@on_every_rank
def test_two_ranks_on_one_gpu_over_gloo(rank, size, name, kind):
    check_on_gpu(rank, size, **kind, backend=name)


@pytest.mark.parametrize("world", [1], indirect=True)
@each_kind
@on_every_rank
def test_every_collective_runs_on_nccl(rank, size, kind):
    with (
        mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME=LOOPBACK),
        mock.patch.object(Peers, "exist", return_value=True),  # NCCL takes one rank for each GPU
    ):
        check_on_gpu(rank, size, **kind, process_group=dist.new_group(backend="nccl"))
