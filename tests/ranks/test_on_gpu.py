"""As much of the exchange as one GPU can show."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from softtarget_ext._ranks.peers import Peers
from tests.gpu.steps import DEVICE, IS_REHEARSAL, rehearsed
from tests.ranks.steps import each_kind, pair, refused, step
from tests.support.problem import CLASSES, assert_same_bits, draw
from tests.support.world import LOOPBACK, on_every_rank

pytestmark = rehearsed
each_backend = pytest.mark.parametrize("name", ["cpu" if IS_REHEARSAL else "cuda", "triton"])


def batch_on_gpu(rows, seed):
    logits, _, index = draw(rows, seed)
    return logits.to(DEVICE, torch.bfloat16), index % CLASSES, index


def through_the_head(criterion, input, target, index):
    input = input.clone().requires_grad_()
    loss = criterion.linear(input, torch.eye(CLASSES).to(input), target, index)
    return loss, *torch.autograd.grad(loss, input)


def check_on_gpu(rank, size, group, **options):
    shared, alone = pair(**options, process_group=group)
    for number in range(6):
        batches = [batch_on_gpu(7 * (r + number % 3), 10 * number + r) for r in range(size)]
        collectives = group._get_sequence_number_for_group()
        step(shared, alone, batches, rank, *[through_the_head] * (number > 3))
        assert group._get_sequence_number_for_group() > collectives
    everyone = [batch_on_gpu(5, r) for r in range(size)]
    shared.observe(*everyone[rank][::2])
    alone.observe(*(torch.cat([batch[part] for batch in everyone]) for part in (0, 2)))
    assert_same_bits(shared, alone)
    logits, labels, index = batch_on_gpu(4, rank)
    with refused(shared, IndexError, "is out of range"):  # and no device-side assertion
        shared(logits, labels, index + 99 * (rank == 0))


@pytest.mark.parametrize("world", [1], indirect=True)
@each_backend
@each_kind
@on_every_rank
def test_every_collective_runs_on_nccl(rank, size, name, kind):
    # NCCL takes one rank for each GPU, and a lone rank would skip the collectives.
    with (
        mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME=LOOPBACK),
        mock.patch.object(Peers, "exist", return_value=True),
    ):
        group = dist.new_group(backend="gloo" if IS_REHEARSAL else "nccl")
        check_on_gpu(rank, size, group, **kind, backend=name)


@pytest.mark.parametrize("world", [2], indirect=True)
@each_backend
@each_kind
@on_every_rank
def test_two_ranks_on_one_gpu_over_gloo(rank, size, name, kind):
    check_on_gpu(rank, size, dist.group.WORLD, **kind, backend=name)
