"""NCCL takes one rank for each GPU, so one GPU allows a world of one."""

import pytest
import torch.distributed as dist

from softtarget_ext._ranks.peers import Peers
from tests.gpu.steps import assert_same_bits, make_batches, make_criterion, take_step
from tests.support.backends import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def world_of_one(monkeypatch):
    monkeypatch.setattr(Peers, "exist", lambda _: True)  # a lone rank would skip the collectives
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=GPU)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("world_of_one")
def test_a_shared_table_equals_a_private_one(backend, draws):
    shared, private = (
        make_criterion(backend.name, draws=draws, sync=sync) for sync in (True, False)
    )
    for logits, labels, index in make_batches(3):
        expected = take_step(private, logits, labels, index)
        assert_same_bits(take_step(shared, logits, labels, index), expected)
        shared.observe(logits.flip(0), index)
        private.observe(logits.flip(0), index)
    assert_same_bits(shared.state_dict(), private.state_dict())
