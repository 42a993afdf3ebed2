"""Steps on a criterion that the ranks share, beside the one process that it must equal."""

import contextlib
import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.problem import assert_same_bits, draw, new_criterion, table_of
from tests.support.tables import DRAWS, assert_identical

KINDS = {"dense": {}, "sampled": {"draws": DRAWS}, "sharded": {"draws": DRAWS, "shard": True}}
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def kinds(*names):
    """Parametrises ``kind``, the constructor's arguments for each named kind of table."""
    return pytest.mark.parametrize("kind", [KINDS[name] for name in names], ids=names)


each_kind = kinds(*KINDS)
with_draws = kinds(*list(KINDS)[1:])


def at_sizes(*sizes):
    """All but the first size are left to the sweep."""
    sizes = [sizes[0], *(pytest.param(size, marks=pytest.mark.sweep) for size in sizes[1:])]
    return pytest.mark.parametrize("world", sizes, indirect=True, ids="{}-ranks".format)


def pair(**options):
    """A criterion shared by the ranks, and the one process that it must equal."""
    return new_criterion(**options), new_criterion(**{**options, "sync": False, "shard": False})


def joined(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def loss_and_gradient(criterion, logits, target, index, **keywords):
    logits = logits.clone().requires_grad_()
    loss = criterion(logits, target, index, **keywords)
    return loss, *torch.autograd.grad(loss.sum(), logits)


def step(shared, alone, batches, rank, run=loss_and_gradient):
    """One step on both, in which this rank's loss and gradient are those of its own rows."""
    if alone.draws is None:
        expected = [run(alone, *batch) for batch in batches][rank]
    else:  # every row reads the table as it was before the call
        expected = run(copy.deepcopy(alone), *batches[rank])
        run(alone, *joined(batches))
    assert_identical(run(shared, *batches[rank]), expected)


def train(shared, alone, rank, size, steps=4):
    for number in range(steps):
        step(shared, alone, [draw(9, 10 * number + r) for r in range(size)], rank)
    assert_same_bits(shared, alone)


def trained_pair(rank, size, **options):
    shared, alone = pair(**options)
    train(shared, alone, rank, size)
    return shared, alone


@contextlib.contextmanager
def refused(criterion, error, message):
    """The block raises, and writes nothing."""
    before = table_of(criterion)
    with pytest.raises(error, match=message):
        yield
    assert_identical(table_of(criterion), before)


class Traffic(TorchDispatchMode):
    """Lists each collective with the bytes that this rank puts in."""

    def __init__(self):
        super().__init__()
        self.collectives = []
        self.waits = []  # the operators that would wait for a GPU

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.collectives.append((func.__name__, getattr(args[1], "nbytes", None)))
        is_masked = func is torch.ops.aten.index.Tensor and args[1][0].dtype is torch.bool
        if is_masked or (func is not torch.ops.aten.index.Tensor and _WAITING & set(func.tags)):
            self.waits.append(func)
        return func(*args, **(kwargs or {}))
