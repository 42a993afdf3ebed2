"""A tracked loader files each row under its own sample, or refuses before it files any."""

import contextlib
import copy
import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    DataLoader,
    DistributedSampler,
    StackDataset,
    Subset,
    TensorDataset,
    get_worker_info,
)

from softtarget_ext import IndexedDataset
from tests.support.filing import (
    DATASET,
    LABELS,
    LOGITS,
    SAMPLES,
    assert_filed,
    make_criterion,
    make_loader,
)

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument is set as true")


@pytest.fixture
def criterion():
    return make_criterion()


@pytest.fixture
def loader(criterion):
    return criterion.track(make_loader())


@pytest.fixture
def rank_0_of_2():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


def train(criterion, batches):
    for logits, labels in batches:
        criterion(logits, labels)


def refused(error_type, cause):
    return pytest.raises(error_type, match=f"(?s)(?=.*{cause})(?=.*IndexedDataset)")


def read_ahead(batches):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))


class Offset(list):
    offset = 0

    def __getitem__(self, key):
        return super().__getitem__(key) + self.offset


class OwnOrder(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def set_offset(worker):
    get_worker_info().dataset.offset += 100


@pytest.mark.parametrize(
    ("options", "visits"),
    [
        ({"batch_size": 4, "shuffle": True}, 1),
        ({"batch_size": 4, "shuffle": True, "pin_memory": True}, 1),
        ({"batch_size": 4, "drop_last": True}, [1] * 8 + [0] * 2),
        ({"batch_size": 4, "sampler": [3, 3, -1, 0, 3]}, [1, 0, 0, 3, 0, 0, 0, 0, 0, 1]),
        ({"batch_sampler": [[9], torch.tensor([1, 0])]}, [1, 1, 0, 0, 0, 0, 0, 0, 0, 1]),
        ({"batch_size": None, "shuffle": True}, 1),
        ({"batch_size": None, "sampler": BatchSampler(range(SAMPLES), 4, False)}, 1),
        ({"shuffle": True, "num_workers": 2, "in_order": False}, 1),
        ({"batch_size": 4, "num_workers": 1, "multiprocessing_context": "spawn"}, 1),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_rows_are_filed_under_their_samples(criterion, options, visits):
    train(criterion, criterion.track(DataLoader(DATASET, **options)))
    assert_filed(criterion, visits)


@pytest.mark.gpu
def test_pinned_batches_train_on_a_gpu(criterion):
    for logits, labels in criterion.track(make_loader(pin_memory=True)):
        assert logits.is_pinned()
        criterion(logits.cuda(non_blocking=True), labels.cuda(non_blocking=True))
    assert_filed(criterion, 1)


@pytest.mark.parametrize(
    "dataset",
    [DATASET, Subset(DATASET, [4, 2, 8]), StackDataset(x=LOGITS, index=LABELS), LOGITS],
    ids=["tuples", "fetched in batches", "dicts with their own index", "bare"],
)
@pytest.mark.parametrize("has_generator", [False, True])
def test_batches_are_those_of_the_plain_loader(criterion, dataset, has_generator):
    def two_epochs(wrap):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if has_generator else None
        loader = wrap(make_loader(dataset, generator=generator))
        return [*loader, *loader, torch.rand(1)]

    criterion.eval()
    torch.testing.assert_close(two_epochs(criterion.track), two_epochs(lambda plain: plain))


def test_it_is_a_loader_with_the_same_options(criterion):
    plain = make_loader(drop_last=True, num_workers=2, prefetch_factor=5)
    loader = criterion.track(plain)
    assert isinstance(loader, DataLoader)
    assert loader.dataset is plain.dataset
    assert loader.sampler is plain.sampler
    assert (len(loader), loader.batch_size, loader.prefetch_factor) == (2, 4, 5)
    loader.num_workers = 0
    assert len(iter(loader)) == 2
    assert plain.num_workers == 2


def test_tracking_again_hands_the_loader_to_the_new_criterion(criterion, loader):
    second = make_criterion()
    train(second, second.track(second.track(loader)))
    assert_filed(second, 1)
    assert_filed(criterion, 0)


def test_two_criteria_track_one_loader(criterion, loader):
    second = make_criterion()
    for logits, labels in second.track(loader):
        criterion(logits, labels)
        second(logits, labels)
        with refused(RuntimeError, "already recorded"):
            criterion(logits, labels)
    assert_filed(criterion, 1)
    assert_filed(second, 1)


def test_two_criteria_may_take_turns_and_be_copied(criterion, loader):
    second = make_criterion()
    first, second, both = pickle.loads(pickle.dumps((criterion, second, second.track(loader))))
    for batch, current in zip(both, itertools.cycle([first, second])):
        current(*batch)
    assert (first.visits.sum(), second.visits.sum()) == (6, 4)
    assert_filed(first, 1 - second.visits)


def test_tracking_again_does_not_keep_an_earlier_criterion_alive(criterion):
    earlier = make_criterion()
    loader, reference = criterion.track(earlier.track(make_loader())), weakref.ref(earlier)
    train(earlier, loader)
    del earlier
    assert reference() is None
    train(criterion, loader)
    assert_filed(criterion, 1)


def test_a_reindexed_table_takes_the_new_data_set(criterion, loader):
    train(criterion, loader)
    kept = [9, 2, 4]
    criterion.reindex(kept)
    with refused(ValueError, "10 samples, but num_samples=3"):
        iter(loader)
    train(criterion, criterion.track(make_loader(Subset(DATASET, kept))))
    assert criterion.visits.tolist() == [2] * 3
    torch.testing.assert_close(criterion.ema, LOGITS[kept].softmax(1))


def test_worker_init_fn_reaches_the_data_set(criterion):
    plain = DataLoader(Offset([1, 2]), 2, num_workers=1, worker_init_fn=set_offset)
    assert next(iter(criterion.track(plain))).tolist() == [101, 102]


def test_persistent_workers_last_across_epochs_and_a_break(criterion):
    plain = make_loader(shuffle=False, num_workers=1, persistent_workers=True)
    loader = criterion.track(plain)
    train(criterion, itertools.islice(loader, 1))
    (worker,) = loader._iterator._workers
    train(criterion, loader)
    assert loader._iterator._workers == [worker]
    assert_filed(criterion, [2] * 4 + [1] * 6)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_an_evaluation_between_steps_leaves_the_loop_whole(criterion, options):
    loader = criterion.track(make_loader(**options))
    for logits, labels in loader:
        criterion(logits, labels)
        with torch.no_grad():
            assert len(list(loader)) == 3
    assert_filed(criterion, 1)


@pytest.mark.usefixtures("rank_0_of_2")
def test_set_epoch_reaches_the_sampler():
    criterion = make_criterion(sync=False)
    loader = criterion.track(DataLoader(DATASET, 2, sampler=DistributedSampler(DATASET)))
    visits = torch.zeros(SAMPLES, dtype=torch.int32)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        train(criterion, loader)
        visits[list(loader.sampler)] += 1
    assert 1 in visits
    assert_filed(criterion, visits)


@pytest.mark.usefixtures("rank_0_of_2")
def test_a_shared_table_refuses_what_may_be_a_shard(criterion):
    half = Subset(DATASET, range(5))
    sampler = DistributedSampler(half)
    criterion.track(DataLoader(half, 2, sampler=sampler))
    criterion.track(DataLoader(half, batch_sampler=BatchSampler(sampler, 2, False)))
    make_criterion(sync=False).track(make_loader(half))
    criterion.track(make_loader())
    with refused(ValueError, "5 of num_samples=10 samples, so it may be a shard"):
        criterion.track(make_loader(half))


def test_a_job_that_starts_after_track_is_checked_too(criterion, request):
    loader = criterion.track(make_loader(Subset(DATASET, range(5))))
    request.getfixturevalue("rank_0_of_2")
    with refused(ValueError, "may be a shard"):
        iter(loader)


@pytest.mark.parametrize(
    ("plain", "error_type", "cause"),
    [
        (list(DATASET), TypeError, "plain DataLoader, got list"),
        (OwnOrder(DATASET), TypeError, "plain DataLoader, got OwnOrder"),
        (DataLoader(ChainDataset([])), TypeError, "map-style.*ChainDataset"),
        (make_loader(range(11)), ValueError, "11 samples, but num_samples=10"),
    ],
)
def test_other_loaders_are_refused(criterion, plain, error_type, cause):
    with refused(error_type, cause):
        criterion.track(plain)


@pytest.mark.parametrize("other", [Subset(DATASET, range(5, 10)), TensorDataset(*DATASET[:4])])
def test_a_second_split_is_refused_until_reset(criterion, other):
    for _ in range(2):  # the same samples in a new object, as with a change of augmentation
        train(criterion, criterion.track(make_loader(Subset(DATASET, range(5)))))
    with refused(ValueError, "not the 5 that the table holds.*reset"):
        train(criterion, criterion.track(make_loader(other)))
    assert_filed(criterion, [2] * 5 + [0] * 5)
    criterion.reset()
    train(criterion, criterion.track(make_loader(other)))
    assert criterion.visits.sum() == len(other)


@pytest.mark.parametrize(
    ("records", "visits"),
    [((True, False), 1), ((False, False, True), 1), ((False, False), 0)],
    ids=["sharpness-aware", "adversarial", "mixup"],
)
def test_passes_that_do_not_record(criterion, loader, records, visits):
    for logits, labels in loader:
        for record in records:
            criterion(logits if record else -logits, labels, record=record)
    assert_filed(criterion, visits)


def test_an_offline_criterion_reads_the_rows_of_the_batch():
    criterion = make_criterion(online=False, gamma=1.0)
    criterion.observe(LOGITS, torch.arange(SAMPLES))
    for logits, labels in criterion.track(make_loader()):
        expected = F.cross_entropy(-logits, logits.softmax(1))
        for _ in range(2):
            torch.testing.assert_close(criterion(-logits, labels), expected)
    assert_filed(criterion, 1)


def test_recording_twice_is_refused_and_the_loop_can_go_on(criterion, loader):
    for logits, labels in loader:
        criterion(logits, labels)
        with refused(RuntimeError, "already recorded.*record=False"):
            criterion(-logits, labels)
    assert_filed(criterion, 1)


def test_a_call_that_failed_can_be_tried_again(criterion, loader):
    for logits, labels in loader:
        with pytest.raises(IndexError):
            criterion(logits, labels + 100)
        with pytest.raises(ValueError, match="num_classes"):
            criterion(logits[:, :2], labels)
        criterion(logits, labels)
    assert_filed(criterion, 1)


def test_part_of_a_batch_is_refused_and_the_whole_still_counts(criterion, loader):
    for logits, labels in loader:
        with refused(ValueError, r"rows of shape \[1\]"):
            criterion(logits[-1:], labels[-1:])
        criterion(logits, labels)
    assert_filed(criterion, 1)


def test_an_explicit_index_works_in_a_tracked_loop(criterion):
    for batch in criterion.track(make_loader(IndexedDataset(DATASET))):
        criterion(*batch)
    assert_filed(criterion, 1)


def test_a_checkpointed_loss_is_told_to_stay_outside(criterion, loader):
    batches = iter(loader)
    logits, labels = next(batches)
    loss = checkpoint(criterion, logits.requires_grad_(), labels, use_reentrant=False)
    with pytest.raises(RuntimeError, match="outside activation checkpointing"):
        loss.backward()
    assert criterion.visits.sum() == 4


def test_no_batch_is_tracked_outside_a_loop(criterion, loader):
    def assert_untracked(batch):
        with refused(ValueError, "no index and no tracked batch.*criterion.track.*no_grad"):
            criterion(*batch)

    assert_untracked(DATASET[:4])
    assert_untracked(next(iter(loader)))
    for _ in loader:
        break
    assert_untracked(DATASET[:4])
    with contextlib.suppress(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt
    assert_untracked(DATASET[:4])
    finished = iter(loader)
    train(criterion, finished)
    assert_untracked(DATASET[:2])
    assert_filed(criterion, 1)


def test_a_short_last_batch_may_be_skipped(criterion):
    loader = criterion.track(make_loader(shuffle=False))
    for _ in range(2):
        train(criterion, (batch for batch in loader if len(batch[0]) == 4))
    assert_filed(criterion, [2] * 8 + [0] * 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_needs_no_training_call(criterion, loader, mode):
    with mode():
        assert len(list(loader)) == 3
    for logits, labels in loader:
        with mode():
            assert criterion(logits, labels) == F.cross_entropy(logits, labels)
    criterion.eval()
    assert len(list(loader)) == 3
    train(criterion.train(), loader)
    assert_filed(criterion, 1)


@pytest.mark.parametrize(
    "misuse",
    [
        read_ahead,
        list,
        lambda loader: itertools.islice(loader, 1, None),
        lambda loader: (first for first, _ in zip(loader, loader, strict=True)),
        lambda loader: (first for first, _ in zip(loader, itertools.chain(loader), strict=True)),
        lambda loader: read_ahead(itertools.chain(loader, loader)),
    ],
    ids=["read ahead", "listed", "skipped", "zipped", "zipped lazily", "read across epochs"],
)
@pytest.mark.parametrize("batch_size", [4, SAMPLES])
def test_drawing_past_an_unused_batch_is_refused(criterion, misuse, batch_size):
    loader = criterion.track(make_loader(batch_size=batch_size))
    with refused(RuntimeError, "last one was unused") as kept_traceback:
        train(criterion, misuse(loader))
    assert_filed(criterion, 0)
    train(criterion, loader)  # as in a notebook, which still holds the failed loop's frames
    assert_filed(criterion, 1)
    del kept_traceback


def test_reading_ahead_under_no_grad_is_refused_at_the_training_call(criterion, loader):
    batches = read_ahead(loader)
    with torch.no_grad():
        batch = next(batches)
    with refused(RuntimeError, "ran ahead"):
        criterion(*batch)
    assert_filed(criterion, 0)


def test_an_evaluation_call_does_not_hide_reading_ahead(criterion, loader):
    batches = iter(loader)
    first = next(batches)
    with torch.no_grad():
        criterion(*first)
    next(batches)
    with refused(RuntimeError, "ran ahead"):
        criterion(*first)
    assert_filed(criterion, 0)


def test_a_batch_drawn_by_another_thread_is_refused(criterion, loader):
    batches = iter(loader)
    with ThreadPoolExecutor(1) as background:
        batch = background.submit(next, batches).result()
    with refused(RuntimeError, "another thread"):
        criterion(*batch)
    assert_filed(criterion, 0)


def test_two_iterators_may_take_turns(criterion, loader):
    iterators = iter(loader), iter(loader)
    train(criterion, (next(batches) for batches in iterators * 3))
    assert_filed(criterion, 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_made_in_a_loop_is_no_part_of_it(criterion, loader, clone):
    for batch in loader:
        with refused(ValueError, "no tracked batch"):
            clone(criterion)(*batch)
        criterion(*batch)
    copied, copied_loader = clone((criterion, loader))
    train(copied, copied_loader)
    assert_filed(criterion, 1)
    assert_filed(copied, 2)


def test_a_compiled_step_tracks_and_fullgraph_names_the_fix(criterion, loader):
    def step(logits, labels):
        return criterion(logits + 1, labels) * 2

    torch.compiler.reset()
    with refused(torch._dynamo.exc.Unsupported, "To compile SoftTargetLoss whole"):
        train(torch.compile(step, backend="eager", fullgraph=True), loader)
    torch.compiler.reset()
    criterion.reset()
    compiled = torch.compile(step, backend="eager")
    loader = criterion.track(make_loader(batch_size=2))
    train(compiled, loader)
    with torch.compiler.set_stance("fail_on_recompile"):
        train(compiled, loader)
    assert_filed(criterion, 2)
