"""refresh() observes every sample once, in evaluation mode, and leaves the model as it was."""

import inspect
import itertools
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    StackDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from softtarget_ext import IndexedDataset
from tests.support.filing import (
    CLASSES,
    DATASET,
    LABELS,
    LOGITS,
    SAMPLES,
    assert_filed,
    make_criterion,
    make_loader,
)

INDEXED = IndexedDataset(DATASET)
DICTS = IndexedDataset(StackDataset(x=LOGITS, y=LABELS))
# The identity in evaluation mode only, so the table shows which mode was used.
MODEL = nn.Dropout(0.9)


class Adapter(nn.Identity):
    """Merges its weights for evaluation, as low-rank adapters do."""

    is_merged = False

    def train(self, mode=True):
        self.is_merged = not mode
        return super().train(mode)


class OwnLoader(DataLoader):
    pass


def collate_reversed(items):
    return default_collate(items[::-1])


@pytest.fixture
def criterion():
    return make_criterion()


@pytest.mark.parametrize(
    "loader",
    [
        make_loader(INDEXED),
        make_loader(INDEXED, batch_size=None),
        make_loader(INDEXED, collate_fn=collate_reversed),
        make_loader(Subset(INDEXED, range(SAMPLES)[::-1])),
        make_loader(IndexedDataset(LOGITS)),
        make_loader(TensorDataset(LOGITS, LABELS, torch.arange(SAMPLES))),
        make_loader(DICTS),
        list(make_loader(DICTS)),
    ],
    ids=["tuples", "rows", "collated", "split", "bare", "own index", "dicts", "list of dicts"],
)
def test_an_indexed_loader_is_observed(criterion, loader):
    criterion.refresh(MODEL, loader)
    assert_filed(criterion, 1)


@pytest.mark.parametrize("dataset", [DATASET, LOGITS, StackDataset(x=LOGITS, index=LABELS)])
def test_a_tracked_loader_is_observed(criterion, dataset):
    criterion.refresh(MODEL, criterion.track(make_loader(dataset)))
    assert_filed(criterion, 1)


@pytest.mark.parametrize(
    "loader",
    [
        make_loader(),
        make_loader(LOGITS),
        make_loader(TensorDataset(LOGITS, LABELS, LABELS)),
        make_loader(TensorDataset(LOGITS, LOGITS.bfloat16())),
        make_loader(DICTS.dataset),
        make_loader(INDEXED, collate_fn=lambda items: default_collate(items)[:2]),
        make_loader(ConcatDataset([IndexedDataset(Subset(DATASET, range(5)))] * 2)),
        list(make_loader()),
    ],
    ids=[
        "pairs",
        "bare",
        "triples",
        "bfloat16",
        "dicts",
        "index dropped",
        "joined after wrapping",
        "list",
    ],
)
def test_nothing_else_is_taken_for_the_index(criterion, loader):
    with pytest.raises(ValueError, match=r"sample numbers.*track.*IndexedDataset.*observe"):
        criterion.refresh(MODEL, loader)
    assert_filed(criterion, 0)


def test_a_tracked_loader_of_other_samples_is_refused(criterion):
    criterion.refresh(MODEL, criterion.track(make_loader()))
    with pytest.raises(ValueError, match="3 samples are not the 10"):
        criterion.refresh(MODEL, criterion.track(make_loader(Subset(DATASET, [7, 8, 9]))))
    assert_filed(criterion, 1)


def test_forward_gets_the_batch_as_the_loop_would_and_no_graph_is_built(criterion):
    def forward(model, batch):
        assert not torch.is_grad_enabled()
        _, logits, *index = batch
        has_index.append(bool(index))
        return model(logits)

    has_index = []
    swapped = TensorDataset(LABELS, LOGITS)
    for loader in (criterion.track(make_loader(swapped)), make_loader(IndexedDataset(swapped))):
        criterion.refresh(MODEL, loader, forward=forward)
    assert has_index == [False] * 3 + [True] * 3
    assert_filed(criterion, 2)


def test_wrong_arguments_are_named(criterion):
    with pytest.raises(TypeError, match=r"logits, got tuple: pass forward="):
        criterion.refresh(nn.GRU(CLASSES, CLASSES), make_loader(INDEXED))
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got DataLoader"):
        criterion.refresh(make_loader(INDEXED), MODEL)
    assert_filed(criterion, 0)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("is_tracked", [True, False])
def test_refresh_between_drawing_a_batch_and_training_on_it(criterion, options, is_tracked):
    loader = make_loader(DATASET if is_tracked else INDEXED, **options)
    if is_tracked:
        loader = criterion.track(loader)
    for batch in loader:
        criterion.refresh(MODEL, loader)
        criterion(*batch)
    assert_filed(criterion, 3 + 1)


def test_refresh_leaves_a_subclasses_persistent_workers_to_the_loop(criterion):
    loader = OwnLoader(INDEXED, batch_size=4, num_workers=1, persistent_workers=True)
    for batch in loader:
        criterion.refresh(MODEL, loader)
        criterion(*batch)
    assert_filed(criterion, 3 + 1)


@pytest.mark.parametrize("fails", [False, True])
def test_each_submodule_gets_its_own_mode_back(criterion, fails):
    def forward(model, batch):
        assert not any(module.training for module in model.modules())
        if fails:
            raise KeyboardInterrupt
        return model[:2](batch[0])

    adapter, frozen = Adapter(), nn.BatchNorm1d(CLASSES)
    model = nn.Sequential(adapter, frozen, criterion, nn.Sequential(frozen).eval())
    model[3].training = True
    modes = [module.training for module in model.modules()]
    try:
        criterion.refresh(model, make_loader(INDEXED), forward=forward)
    except KeyboardInterrupt:
        assert fails
    assert [module.training for module in model.modules()] == modes
    assert not adapter.is_merged
    assert frozen.num_batches_tracked == 0
    assert torch.is_grad_enabled()
    assert criterion.visits.sum() == (0 if fails else SAMPLES)


def is_interrupted(run, at_call):
    """Runs with an interrupt at the start of a Python function, where a signal's would come."""
    calls = itertools.count()

    def interrupt(frame, event, _):
        # A generator that is being closed would swallow it.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "call" and not is_generator and next(calls) == at_call:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_the_modes_come_back_wherever_an_interrupt_lands(criterion):
    model = nn.Sequential(Adapter(), nn.Dropout().eval(), nn.Dropout())
    for at_call in itertools.count():
        with torch.enable_grad():
            was_cut = is_interrupted(lambda: criterion.refresh(model, []), at_call)
            assert torch.is_grad_enabled()
        assert [module.training for module in model.modules()] == [True, True, False, True]
        assert not model[0].is_merged
        if not was_cut:
            break
    assert at_call > 2 * len(model)  # more than the calls of train()


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_whole_batch_goes_to_the_models_device(criterion, device):
    def forward(model, batch):
        seen.append((batch["x"][0].device.type, batch["x"][1]["y"].device.type, batch["name"][0]))
        return model(batch["x"][0])

    seen = []
    items = [{"x": (logits, {"y": label}), "name": "digit"} for logits, label in DATASET]
    identity = nn.PReLU(init=1.0, device=device)
    criterion.refresh(identity, make_loader(IndexedDataset(items)), forward=forward)
    assert seen == [(device, device, "digit")] * 3
    assert_filed(criterion, int(device != "meta"))
