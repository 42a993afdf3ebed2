"""A job of several processes that stays up and runs one scenario after another."""

import functools
import inspect
import itertools
import multiprocessing.connection
import os
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from softtarget_ext._ranks.exchange import History
from tests.support.problem import assert_same_bits

# Only a hang reaches these.
COLLECTIVE_TIMEOUT = timedelta(seconds=240)
SCENARIO_TIMEOUT_SECONDS = 300
LOOPBACK = "lo" if os.uname().sysname == "Linux" else "lo0"


class World:
    def __init__(self, size, folders):
        self.size = size
        self._folders = folders
        self._ranks = []

    def run(self, test, fixtures, dying=()):
        """Run the scenario that ``test`` wraps on every rank, and fail if any rank does.

        The ranks in ``dying`` must die in it, and the next scenario then starts a new job.
        """
        if not self._ranks:
            self._start()
        for _, pipe in self._ranks:
            pipe.send((test, fixtures))
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._ranks)}
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), SCENARIO_TIMEOUT_SECONDS)
            if not ready:
                self._fail(f"ranks {list(waiting.values())} hang")
            rank = waiting.pop(ready[0])
            try:
                failure = ready[0].recv() or (rank in dying and "the process did not die")
            except EOFError:
                failure = rank not in dying and "the process died"
            if failure:
                self._fail(f"rank {rank} of {self.size}: {failure}")
        if dying:
            self.stop()

    def stop(self):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        self._ranks = []

    def _fail(self, message):
        self.stop()  # the other ranks may be stuck in a collective
        pytest.fail(message, pytrace=False)

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = (self._folders.mktemp("world") / "store").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, store, theirs))
            process.start()
            theirs.close()  # or the pipe would stay open when the process dies
            self._ranks.append((process, ours))


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, COLLECTIVE_TIMEOUT, size, rank)
    for number in itertools.count():
        test, fixtures = pipe.recv()
        # As in a new job, whatever criteria each rank built in earlier scenarios.
        History._serials = itertools.count(number * 10**6)
        try:
            test.__wrapped__(rank, size, **fixtures)
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


def on_every_rank(scenario):
    """Make a test of ``scenario(rank, size, **fixtures)``, which runs in the ``world`` fixture."""

    @functools.wraps(scenario)
    def test(world, **fixtures):
        world.run(test, fixtures)  # pickled by name, and unwrapped again on each rank

    rank, _, *fixtures = inspect.signature(scenario).parameters.values()
    test.__signature__ = inspect.Signature([rank.replace(name="world"), *fixtures])
    return test


def assert_same_on_all_ranks(criterion):
    criteria = [None] * dist.get_world_size()
    dist.all_gather_object(criteria, criterion)
    for other in criteria:
        assert_same_bits(criterion, other)


def launcher_environment(rank, size):
    """What torchrun tells a process. Frameworks read it, and find the job already joined."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return {"MASTER_ADDR": "127.0.0.1"} | {name: str(number) for name, number in numbers.items()}
