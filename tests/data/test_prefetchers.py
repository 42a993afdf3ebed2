"""With a lookahead, each row still reaches its own sample, or the call is refused."""

import copy
import itertools
import pickle
import queue
import threading
from collections import deque

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.support.filing import (
    CLASSES,
    LOGITS,
    SAMPLES,
    assert_filed,
    make_criterion,
    make_loader,
)


class Draining:
    """Stops drawing at the loader's end, and then empties its queue."""

    def __init__(self, loader, depth):
        self.loader, self.depth = loader, depth

    def __iter__(self):
        waiting = deque()
        for batch in self.loader:
            waiting.append(batch)
            if len(waiting) > self.depth:
                yield waiting.popleft()
        yield from waiting


class Polling(Draining):
    """Is its own iterator, and tries to draw at every step."""

    def __iter__(self):
        self.batches = iter(self.loader)
        self.waiting = deque(next(self.batches, None) for _ in range(self.depth))
        return self

    def __next__(self):
        self.waiting.append(next(self.batches, None))
        if self.waiting[0] is None:
            raise StopIteration
        return self.waiting.popleft()


class Threaded(Draining):
    def __iter__(self):
        def fill():
            for batch in itertools.chain(self.loader, [None]):
                waiting.put(batch)

        waiting = queue.Queue(self.depth - 1)  # the thread holds one more
        threading.Thread(target=fill, daemon=True).start()
        return iter(waiting.get, None)


def tracked(criterion, kind, depth, lookahead, **options):
    return criterion.track(kind(make_loader(**options), depth), lookahead=lookahead)


either_kind = pytest.mark.parametrize("kind", [Draining, Polling])


def assert_own_targets(criterion, logits, labels):
    torch.testing.assert_close(criterion.targets(labels), logits.softmax(1))


@pytest.fixture
def filled():
    criterion = make_criterion(gamma=1.0)
    criterion.observe(LOGITS, torch.arange(SAMPLES))
    return criterion


@either_kind
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("batch_size", [1, 4, SAMPLES], ids=["long", "short", "one batch"])
def test_rows_are_recorded_under_their_samples(kind, depth, batch_size):
    criterion = make_criterion()
    loader = tracked(criterion, kind, depth, depth, batch_size=batch_size)
    for _ in range(2):
        for batch in loader:
            criterion(*batch)
    criterion.refresh(nn.Identity(), loader)
    assert_filed(criterion, 3)


@either_kind
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("calls", ["t", "tt", "rt", "tr", "trt"])
def test_targets_are_those_of_the_batch(filled, kind, depth, calls):
    for batch in tracked(filled, kind, depth, depth, batch_size=2):
        for call in calls:
            filled(*batch) if call == "r" else assert_own_targets(filled, *batch)
    assert_filed(filled, 1 + ("r" in calls))


@pytest.mark.parametrize("extra_at", [0, 3])
def test_steps_may_make_different_numbers_of_calls(filled, extra_at):
    for step, batch in enumerate(tracked(filled, Draining, 2, 2, batch_size=2)):
        for _ in range(1 + (step == extra_at)):
            assert_own_targets(filled, *batch)


def test_a_lookahead_is_an_upper_bound():
    criterion = make_criterion()
    with pytest.raises(RuntimeError, match="lookahead=1, but the prefetcher is 2"):
        [criterion(*batch) for batch in tracked(criterion, Draining, 2, 1, batch_size=2)]
    assert_filed(criterion, 0)
    for batch in tracked(criterion, Draining, 1, 3, batch_size=2):
        criterion(*batch)
    assert_filed(criterion, 1)


def test_a_prefetcher_around_a_tracked_loader_is_told_what_to_write():
    criterion, advice = make_criterion(), r"write criterion\.track\(Prefetcher\(loader\), lookahead"
    with pytest.raises(ValueError, match=advice):
        criterion.track(make_loader(), lookahead=1)
    with pytest.raises(RuntimeError, match=f"(?s)last one was unused.*{advice}"):
        [criterion(*batch) for batch in Draining(criterion.track(make_loader()), 1)]
    assert_filed(criterion, 0)


def test_a_skipped_first_batch_is_refused():
    criterion = make_criterion()
    batches = itertools.islice(tracked(criterion, Draining, 1, 2), 1, None)
    with pytest.raises(RuntimeError, match="last one was unused"):
        [criterion(*batch) for batch in batches]
    assert_filed(criterion, 0)


@pytest.mark.parametrize(("lookahead", "error"), [(-1, ValueError), (1.0, TypeError)])
def test_a_lookahead_is_a_count(lookahead, error):
    with pytest.raises(error, match=f"lookahead must be.*{lookahead}"):
        tracked(make_criterion(), Draining, 1, lookahead)


def test_a_prefetcher_with_a_thread():
    criterion = make_criterion()
    for batch in tracked(criterion, Threaded, 2, 2, batch_size=1):
        criterion(*batch)
    assert_filed(criterion, 1)


@pytest.mark.parametrize("dropped", [0, 2, 3])
def test_a_batch_that_the_prefetcher_drops_is_refused_before_another_takes_its_numbers(dropped):
    class Dropping(Draining):
        def __iter__(self):
            return (batch for step, batch in enumerate(super().__iter__()) if step != dropped)

    criterion = make_criterion(check_labels=False)
    loader = tracked(criterion, Dropping, 1, 3, batch_size=2, shuffle=False)
    with pytest.raises(RuntimeError, match="yielded a batch before one that it drew earlier"):
        [criterion(*batch) for batch in loader]
    assert_filed(criterion, (torch.arange(SAMPLES) < 2 * dropped).int())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_dropped_batch_is_noticed_in_copies_too(device):
    class Copying(Draining):
        def __iter__(self):
            batches = (batch for step, batch in enumerate(super().__iter__()) if step != 1)
            return ([field.to(device, copy=True) for field in batch] for batch in batches)

    dataset = TensorDataset(torch.randn(80, CLASSES), torch.randint(CLASSES, (80,)))
    criterion = make_criterion(80)
    loader = tracked(criterion, Copying, 1, 3, dataset=dataset, batch_size=16, shuffle=False)
    with pytest.raises(RuntimeError, match="yielded a batch before one that it drew earlier"):
        [criterion(*batch) for batch in loader]
    assert criterion.visits.tolist() == [1] * 16 + [0] * 64


def test_a_prefetcher_may_edit_labels():
    class Relabelling(Draining):
        def __iter__(self):
            return ((logits, (labels + 1) % CLASSES) for logits, labels in super().__iter__())

    criterion = make_criterion()
    for batch in tracked(criterion, Relabelling, 3, 3, batch_size=1, shuffle=False):
        criterion(*batch)
    assert_filed(criterion, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda batches: batches[:-1], r"drew 1 batch\(es\) that it never yielded"),
        (lambda batches: batches[::-1], "yielded a batch before one that it drew earlier"),
        (lambda batches: batches * 2, "yielded a batch that it did not draw"),
    ],
    ids=["last dropped", "reversed", "repeated"],
)
def test_a_prefetcher_must_yield_each_batch_once(change, cause):
    class Changing(Draining):
        def __iter__(self):
            return iter(change(list(self.loader)))

    with pytest.raises(RuntimeError, match=cause):
        list(tracked(make_criterion().eval(), Changing, 3, 3))


def test_peeking_breaking_refreshing_and_evaluating():
    criterion = make_criterion()
    loader = tracked(criterion, Draining, 1, 1, shuffle=False)
    next(iter(loader))
    for batch in loader:
        criterion(*batch)
        break
    with pytest.raises(ValueError, match="no tracked batch"):
        criterion(*batch)
    for batch in loader:
        criterion.refresh(nn.Identity(), loader)
        criterion(*batch)
        with torch.no_grad():
            assert len(list(loader)) == 3
    assert_filed(criterion, [5] * 4 + [4] * 6)


def test_a_short_last_batch_may_be_skipped():
    criterion = make_criterion()
    loader = tracked(criterion, Draining, 1, 1, shuffle=False)
    for logits, labels in itertools.chain(loader, loader):
        if len(labels) == 4:
            criterion(logits, labels)
    assert_filed(criterion, [2] * 8 + [0] * 2)


def test_an_evaluation_loop_does_not_replace_the_last_batch():
    criterion = make_criterion()
    batches = iter(tracked(criterion, Draining, 1, 1, batch_size=5))
    criterion(*next(batches))
    last = next(batches)
    with torch.no_grad():
        list(tracked(criterion, Draining, 1, 1, shuffle=False, batch_size=5, sampler=range(5)))
    with pytest.raises(ValueError, match="no tracked batch"):
        criterion(*last)


def test_refresh_goes_through_a_prefetcher_that_changes_its_batches():
    class Negating(Draining):
        def __iter__(self):
            return ((-logits, labels) for logits, labels in super().__iter__())

    criterion = make_criterion()
    criterion.refresh(nn.Identity(), tracked(criterion, Negating, 1, 1))
    torch.testing.assert_close(criterion.ema, (-LOGITS).softmax(1))


def test_two_criteria_behind_one_prefetcher():
    first, second = make_criterion(), make_criterion()
    loader = second.track(tracked(first, Draining, 2, 2, batch_size=2), lookahead=2)
    for batch in loader:
        first(*batch)
        second(*batch)
    assert_filed(first, 1)
    assert_filed(second, 1)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_tracked_prefetcher_keeps_its_class_and_can_be_copied(clone):
    criterion, plain = make_criterion(), Draining(make_loader(), 1)
    copied, loader = clone((criterion, criterion.track(plain, lookahead=1)))
    assert isinstance(loader, Draining)
    assert (loader.depth, loader.loader.batch_size) == (1, 4)
    for batch in loader:
        copied(*batch)
    assert_filed(copied, 1)
    assert next(iter(plain))[0].shape == (4, CLASSES)
    loader.loader = make_loader()
    with pytest.raises(TypeError, match="'loader' has been replaced"):
        iter(loader)
