"""Reading and renumbering either kind of table: ``averages``, ``targets`` and ``reindex``."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from softtarget_ext import SoftTargetLoss, SoftTargetWarning
from tests.support.batches import CLASSES, class_weights, loss_and_gradient, random_rows
from tests.support.tables import (
    DRAWS,
    assert_identical,
    each_table,
    filled_criterion,
    stored_of,
    table_bits,
    table_unchanged,
)


def test_averages_count_the_draws_and_are_zero_where_there_is_none():
    criterion = SoftTargetLoss(2, 3, draws=4, burn_in=1)
    criterion.drawn[:], criterion.visits[:] = torch.tensor([2, 0, 2, 2]), torch.tensor([2, 1])
    assert criterion.averages([0, 1]).tolist() == [[0.25, 0, 0.75], [0, 0, 0]]


@each_table
def test_averages_take_any_index_and_return_a_copy(draws):
    criterion = filled_criterion(draws=draws)
    whole = criterion.averages(range(6))
    assert draws or torch.equal(whole, criterion.ema)
    assert whole.sum(1).tolist() == pytest.approx([0, 0, 0, 1, 1, 1])
    for index in (4, [], np.array([[5, 3], [3, 0]], dtype=np.uint8), torch.tensor([5, 0, 4])[::2]):
        assert_identical(criterion.averages(index), whole[torch.as_tensor(index).long()])
    with table_unchanged(criterion):
        criterion.averages(4).zero_()
    for index in (-1, 6):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            criterion.averages([index])


def test_each_table_names_the_way_to_read_it():
    with pytest.raises(AttributeError, match=r"no ema: .*averages\(index\)"):
        _ = SoftTargetLoss(2, 3, draws=4).ema
    with pytest.raises(AttributeError, match="no drawn: build the criterion with draws"):
        _ = SoftTargetLoss(2, 3).drawn
    assert "draws=4" in repr(SoftTargetLoss(2, 3, draws=4))


@each_table
@pytest.mark.parametrize("probabilities", [False, True], ids=["labels", "soft"])
def test_targets_are_what_a_call_that_does_not_record_trains_on(draws, probabilities):
    options = {"label_smoothing": 0.2, "gamma": 0.3, "weight": class_weights(), "reduction": "none"}
    criterion = filled_criterion(draws=draws, **options)
    rows = random_rows([5, 0, 2, 3, 5], probabilities=probabilities)
    if not probabilities:
        rows.target[1], rows.index[1] = -100, -7
    with table_unchanged(criterion):
        targets = criterion.eval().targets(rows.target, rows.index)
    expected = loss_and_gradient(lambda *b: criterion.train()(*b, record=False), *rows)
    actual = loss_and_gradient(
        lambda z: F.cross_entropy(z, targets, class_weights(), reduction="none"), rows.logits
    )
    torch.testing.assert_close(actual, expected)


@each_table
def test_targets_put_the_classes_last(draws):
    criterion, (_, soft, index) = (
        filled_criterion(draws=draws),
        random_rows(range(6), probabilities=True),
    )
    labels, index = soft.argmax(1), index.view(2, 3)
    flat = criterion.targets(labels, range(6))
    assert_identical(criterion.targets(labels.view(2, 3).byte(), index), flat.view(2, 3, CLASSES))
    spatial = F.one_hot(labels, CLASSES).view(2, 3, CLASSES).transpose(1, 2).half()
    assert_identical(criterion.targets(spatial, index), flat.view(2, 3, CLASSES))


@pytest.mark.parametrize(
    ("target", "index", "error", "message"),
    [
        ([0], [0], TypeError, "target must be a tensor"),
        (torch.tensor([CLASSES]), [0], IndexError, "target 10 is out of range"),
        (torch.tensor([0]), [-1], IndexError, "index -1 is out of range"),
        (torch.tensor([0]), [0, 1], ValueError, "one entry for each row"),
        (torch.tensor([0.0]), [0], ValueError, "class labels must be integers"),
        (torch.tensor([0]), None, ValueError, "IndexedDataset"),
    ],
)
def test_targets_refuse_bad_input(target, index, error, message):
    with pytest.raises(error, match=message):
        filled_criterion().targets(target, index)


@each_table
def test_averages_and_targets_compile_whole(draws):
    criterion, (_, labels, index) = filled_criterion(draws=draws), random_rows([5, 0, 3])

    def read():
        return criterion.averages(index), criterion.targets(labels, index)

    assert_identical(torch.compile(read, fullgraph=True, backend="eager")(), read())


@each_table
@pytest.mark.parametrize(
    "rows", [[5, 4, 3, 2, 1, 0], [3, 5], [0, 1, 2, 3, 4, 5, -1, -1], [-1, 4, 4]], ids=str
)
def test_reindex_reorders_filters_grows_and_forgets(draws, rows):
    criterion = filled_criterion(draws=draws)
    address, before = stored_of(criterion).data_ptr(), table_bits(criterion)
    criterion.reindex(rows)
    assert criterion.num_samples == len(rows)
    assert_identical(table_bits(criterion), F.pad(before, (0, 0, 0, 1))[rows])
    assert (stored_of(criterion).data_ptr() == address) == (len(rows) == 6)  # for CUDA graphs
    criterion(*random_rows(range(len(rows))))
    SoftTargetLoss(len(rows), CLASSES, draws=draws).load_state_dict(criterion.state_dict())


@each_table
@pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")
def test_labels_move_with_their_samples(draws):
    criterion, logits = SoftTargetLoss(3, CLASSES, draws=draws), torch.randn(3, CLASSES)
    criterion(logits, torch.tensor([0, 1, 2]), range(3))
    criterion.reindex([2, -1, 0])
    duplicate = copy.deepcopy(criterion)
    criterion(logits, torch.tensor([2, 7, 0]), range(3))
    with pytest.warns(SoftTargetWarning, match="sample 2 had label 0"):
        duplicate(logits, torch.tensor([2, 7, 2]), range(3))


def test_a_tracked_loader_may_bring_the_new_data_set():
    criterion, rows = SoftTargetLoss(6, CLASSES, draws=DRAWS), random_rows(range(6))
    for size in (6, 4):
        criterion.reindex(range(size))
        for batch in criterion.track(DataLoader(TensorDataset(*rows.take(slice(size))[:2]), 4)):
            criterion(*batch)
    assert criterion.visits.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ([0, 6], IndexError, "below num_samples=6, or -1 .* got 6"),
        ([-2], IndexError, "got -2"),
        ([], ValueError, "one entry for each sample"),
        ([[0]], ValueError, "one entry for each sample"),
        ([True] * 6, TypeError, "rows must hold integers"),
    ],
)
def test_reindex_refuses_bad_rows(rows, error, message):
    criterion = filled_criterion()
    with table_unchanged(criterion), pytest.raises(error, match=message):
        criterion.reindex(rows)
