"""What goes wrong on one rank leaves the right table, or is an error on every rank."""

import contextlib
import copy
import functools
import gc
import os
import signal
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from softtarget_ext._backends import BACKENDS
from softtarget_ext._backends.native import CpuBackend
from softtarget_ext._ranks import exchange, peers
from softtarget_ext._ranks.exchange import Collectives
from tests.ranks.steps import (
    KINDS,
    at_sizes,
    each_kind,
    joined,
    kinds,
    pair,
    refused,
    step,
    train,
    trained_pair,
    with_draws,
)
from tests.support.problem import CLASSES, SAMPLES, assert_same_bits, draw, new_criterion
from tests.support.tables import assert_identical
from tests.support.world import on_every_rank


def failing(owner, name, error, is_here, after=0):
    """Makes a method raise ``error`` on the rank where ``is_here``, after some calls that work."""
    if not is_here:
        return contextlib.nullcontext()
    method, calls = getattr(owner, name), iter(range(after))

    def fail(*arguments, **keywords):
        if next(calls, None) is None:
            raise error
        return method(*arguments, **keywords)

    return mock.patch.object(owner, name, fail)


@contextlib.contextmanager
def interrupted_while_waiting(collective, is_here):
    """This rank gets a real signal while it waits for the collective at that position."""
    wait, number = Collectives._wait, iter(range(100))

    def delayed(self, work):
        if next(number) == collective and is_here:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            work = SimpleNamespace(wait=functools.partial(wait_for_signal, work))
        wait(self, work)

    def wait_for_signal(work):
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            time.sleep(0.01)
        work.wait()

    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    expectation = pytest.raises(KeyboardInterrupt) if is_here else contextlib.nullcontext()
    with mock.patch.object(Collectives, "_wait", delayed), expectation:
        yield
    signal.signal(signal.SIGALRM, handler)


@each_kind
@pytest.mark.parametrize("collective", [0, 1])
@on_every_rank
def test_an_interrupt_during_a_wait_is_raised_when_the_call_is_over(rank, size, kind, collective):
    shared, alone = trained_pair(rank, size, **kind)
    batches = [draw(4, r) for r in range(size)]
    with interrupted_while_waiting(collective, rank == 0):
        shared(*batches[rank])
    alone(*joined(batches))
    assert_same_bits(shared, alone)
    train(shared, alone, rank, size)


@each_kind
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@on_every_rank
def test_a_write_that_is_cut_short_is_an_error_on_all_at_the_next_call(rank, size, kind, error):
    shared, alone = trained_pair(rank, size, **kind, backend="cpu")
    name, after = ("commit", 0) if kind else ("visit", 1)
    with failing(BACKENDS["cpu"], name, error, rank == 0, after), contextlib.suppress(error):
        shared(*draw(40, rank))
    for _ in range(2):
        with refused(shared, RuntimeError, "ranks 0 and 1 .* SoftTarget table.* cut short"):
            shared(*draw(4, rank))
    shared.load_state_dict(alone.state_dict())
    train(shared, alone, rank, size)


@kinds("sampled")
@on_every_rank
def test_running_out_of_memory_in_the_pass_is_raised_on_all(rank, size, kind):
    shared, alone = trained_pair(rank, size, **kind, backend="cpu")
    with (
        failing(CpuBackend, "sampled_pass", torch.OutOfMemoryError("no room"), rank == 1),
        refused(shared, RuntimeError, "^no room" if rank == 1 else "rank 1: OutOfMemoryError"),
    ):
        shared(*draw(4, rank))
    train(shared, alone, rank, size)


@at_sizes(2)
@with_draws
@pytest.mark.parametrize("call", ["cpu", "torch", "linear"])
@on_every_rank
def test_a_damaged_row_is_named_by_its_sample(rank, size, kind, call):
    shared = new_criterion(**kind, backend="auto" if call == "linear" else call)
    visits = shared.visits.to_local() if shared.shard else shared.visits
    if not shared.shard or rank == size - 1:
        visits[-1] = -1
    logits, labels, _ = draw(3, rank)
    operands = (logits, torch.eye(CLASSES)) if call == "linear" else (logits,)
    with refused(shared, IndexError, f"damaged: sample {SAMPLES - 1} has"):
        (shared.linear if call == "linear" else shared)(*operands, labels, [4, SAMPLES - 1, 7])


@at_sizes(2)
@each_kind
@on_every_rank
def test_a_rank_that_misses_a_collective_never_joins_another(rank, size, kind):
    group = dist.new_group()
    shared, _ = trained_pair(rank, size, **kind, process_group=group)
    other = new_criterion(process_group=group)

    def read_headers(_, headers):
        if rank == 0:
            raise torch.OutOfMemoryError("no room")
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
        return headers.tolist()

    with (
        mock.patch.object(Collectives, "to_list", read_headers),
        refused(shared, RuntimeError, "no room" if rank == 0 else "(?i)timed out|closed"),
    ):
        shared(*draw(4, rank))
    for criterion in (shared, other):
        with refused(criterion, RuntimeError, "stopped in the middle of its exchange"):
            criterion(*draw(4, rank))
    dist.barrier()


@on_every_rank
def lose_the_last_rank(rank, size, folder):
    criteria = [
        trained_pair(rank, size, **kind, process_group=dist.new_group())[0]
        for kind in KINDS.values()
    ]
    (folder / str(rank)).touch()  # a barrier could itself be cut short by the death
    if rank == size - 1:
        while len(list(folder.iterdir())) < size:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    for shared in criteria:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3), shared.process_group)
        with refused(shared, RuntimeError, "(?i)closed|reset|broken pipe|timed out"):
            shared(*draw(4, rank))


def test_a_killed_rank_is_an_error_on_the_others(worlds, tmp_path):
    worlds[3].run(lose_the_last_rank, {"folder": tmp_path}, dying={2})


@each_kind
@on_every_rank
def test_ranks_that_call_different_criteria_are_told_so(rank, size, kind):
    pairs = [trained_pair(rank, size, **kind) for _ in range(2)]  # even their tables are equal
    crossed, _ = pairs[rank == 1]
    with refused(crossed, RuntimeError, "ranks 0 and 1 called different SoftTarget criteria"):
        crossed(*draw(4, rank))
    for shared, alone in pairs:
        train(shared, alone, rank, size)


@each_kind
@on_every_rank
def test_different_new_criteria_are_refused_at_once(rank, size, kind):
    pairs = [pair(**kind) for _ in range(2)]
    crossed, _ = pairs[rank == 1]
    with refused(crossed, RuntimeError, "ranks 0 and 1 called different SoftTarget criteria"):
        crossed(*draw(4, rank))
    for shared, alone in pairs:
        train(shared, alone, rank, size)


@on_every_rank
def test_a_discarded_criterion_or_a_later_copy_on_one_rank_is_no_fault(rank, size):
    gc.collect()  # earlier scenarios' criteria
    if rank == 0:
        new_criterion()
    shared, alone = pair()
    later = copy.deepcopy(shared) if rank == 1 else None
    train(shared, alone, rank, size)
    train(copy.deepcopy(shared) if later else shared, alone, rank, size)


@on_every_rank
def test_a_criterion_that_only_some_ranks_have_freed_is_no_fault(rank, size):
    awaiting_the_collector = [new_criterion()]
    if rank == 0:
        awaiting_the_collector.clear()
    trained_pair(rank, size)


@at_sizes(2)
@kinds("dense", "sampled")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@on_every_rank
def test_no_checksum_follows_a_compiled_read(rank, size, kind, compiler):
    torch.compiler.reset()
    shared, alone = trained_pair(rank, size, **kind)
    read = torch.compile(lambda *batch: shared(*batch, record=False), backend=compiler)
    with mock.patch.object(exchange, "checksum", wraps=exchange.checksum) as checksum:
        for number in range(2):
            logits, labels, index = draw(9, rank)
            read(logits.requires_grad_(), labels, index).backward()
            step(shared, alone, [draw(9, 10 * number + r) for r in range(size)], rank)
        checksum.assert_not_called()
        shared.visits.add_(0)
        shared(*draw(9, rank))
        checksum.assert_called()


@at_sizes(2)
@on_every_rank
def test_the_exchange_needs_no_deprecated_name_of_torch(rank, size):
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    with mock.patch.dict(vars(dist), all_gather_single=gather):
        vars(dist).pop("all_gather_into_tensor", None)
        trained_pair(rank, size)


@at_sizes(2)
@each_kind
@on_every_rank
def test_uneven_inputs_under_join_are_refused_by_name(rank, size, kind):
    model = DistributedDataParallel(torch.nn.Linear(CLASSES, CLASSES))
    (shared, alone), private = pair(**kind), new_criterion(sync=False)

    def run(criterion, **options):
        with model.join(**options):
            for number in range(1 + rank):
                features, labels, index = draw(4, number)
                criterion(model(features), labels, index).backward()

    run(private)
    assert private.visits.sum() == 4 * (1 + rank)
    with refused(shared, RuntimeError, r"under DDP\.join\(\)"):
        run(shared)
    train(shared, alone, rank, size)
    model = DistributedDataParallel(torch.nn.Linear(CLASSES, CLASSES))
    with pytest.raises(RuntimeError, match="exhausted"):
        run(shared, throw_on_early_termination=True)


@each_kind
@on_every_rank
def test_a_relabelled_sample_starts_anew_on_every_rank(rank, size, kind):
    shared, alone = trained_pair(rank, size, **kind)
    batches = [draw(3, r)[0] for r in range(size)]
    indices = torch.arange(3 * size).split(3)
    batches = [(z, (3 * i + (i % 2)) % CLASSES, i) for z, i in zip(batches, indices, strict=True)]
    assert_identical(shared.targets(*batches[rank][1:]), alone.targets(*batches[rank][1:]))
    step(shared, alone, batches, rank)
    assert_same_bits(shared, alone)
    assert alone.visits[1] == 1

    observed = [
        (z, i, (y + 1).where(i % 3 > 0, -100).clamp(max=CLASSES - 1)) for z, y, i in batches
    ]
    shared.observe(*observed[rank])
    alone.observe(*joined(observed))
    assert_same_bits(shared, alone)
    shared.online = False
    logits, index, labels = observed[rank]
    shared(logits, labels, index)
    with refused(shared, RuntimeError, "had label .*online=False"):
        shared(logits, (labels + 1) % CLASSES, index)


@each_kind
@on_every_rank
def test_an_index_of_one_row_or_none_may_have_any_stride(rank, size, kind):
    shared, alone = trained_pair(rank, size, **kind)
    logits, labels, index = draw(1, 0)
    column = index.repeat(1, 3)[:, 1]
    batch = (logits, labels, column) if rank == 0 else (logits[:0], labels[:0], column[:0])
    shared(*batch)
    alone(logits, labels, index)
    assert_same_bits(shared, alone)


@each_kind
@on_every_rank
def test_a_call_that_cannot_be_sent_is_refused_and_leaves_the_group_usable(rank, size, kind):
    shared, alone = trained_pair(rank, size, **kind)
    for patch, message in [
        (mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"), "CPU tensors"),
        (mock.patch.object(peers, "is_capturing", return_value=True), "outside a CUDA graph"),
    ]:
        with refused(shared, RuntimeError, message), patch:
            shared(*draw(4, rank))
    train(shared, alone, rank, size)
