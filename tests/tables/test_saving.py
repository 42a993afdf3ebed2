"""Saving, loading and copying a criterion."""

import copy
import io
import operator
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

from softtarget_ext import SoftTargetLoss, SoftTargetWarning
from tests.support.batches import CLASSES, class_weights, loss_and_gradient, random_rows
from tests.support.tables import (
    assert_identical,
    assert_same_table,
    each_table,
    fill_table,
    filled_criterion,
    table_unchanged,
)


def through_torch_save(saved, weights_only=True):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def parent_of(criterion):
    return nn.ModuleDict({"head": nn.Linear(2, CLASSES), "criterion": criterion})


def assert_same_future(criterion, other):
    for _ in range(3):
        rows = random_rows(torch.randperm(6))
        assert_identical(loss_and_gradient(criterion, *rows), loss_and_gradient(other, *rows))
    assert_same_table(criterion, other)


@each_table
@pytest.mark.parametrize("assign", [False, True], ids=["copy", "assign"])
@pytest.mark.parametrize("store", [through_torch_save, through_safetensors])
def test_a_resumed_run_is_bit_identical(store, assign, draws):
    original = filled_criterion(weight=class_weights(), draws=draws)
    resumed = SoftTargetLoss(6, CLASSES, draws=draws, weight=torch.ones(CLASSES))
    parent_of(resumed).load_state_dict(store(parent_of(original).state_dict()), assign=assign)
    assert_same_future(resumed, original)


@each_table
def test_every_key_names_a_tensor_attribute(draws):
    parent = parent_of(filled_criterion(draws=draws, weight=class_weights()))
    state = parent.state_dict()
    attributes = {key: operator.attrgetter(key)(parent) for key in state}
    assert_identical(attributes, state | {"criterion.visits": state["criterion.visits"].int()})


def test_format_version_one_stays_readable():
    state = {
        "ema": torch.tensor([[0.25, 0.75], [0, 0]]),
        "visits": torch.tensor([4, 1], dtype=torch.int32),
        "_format_version": torch.tensor(1),
        "_burn_in": torch.tensor(3),
    }
    criterion = SoftTargetLoss(2, 2, burn_in=3)
    criterion.load_state_dict(state)
    changed = {"visits": state["visits"].long(), "_format_version": torch.tensor(3)}
    assert_identical(dict(criterion.state_dict()), state | changed)


def test_a_dense_state_holds_the_tables_own_words():
    criterion = SoftTargetLoss(3, CLASSES)
    words = criterion.state_dict()["visits"]
    criterion(torch.zeros(2, CLASSES), torch.tensor([0, 9]), [0, 2])
    assert words.tolist() == [1 * 2**32 + 1, 0, 10 * 2**32 + 1]
    criterion.visits[2] = 7
    assert words[2] == 10 * 2**32 + 7
    assert_identical(criterion.visits, torch.tensor([1, 0, 7], dtype=torch.int32))


@each_table
def test_assigned_visits_keep_the_labels_unless_their_number_changes(draws):
    criterion = SoftTargetLoss(2, CLASSES, draws=draws)
    criterion(torch.zeros(2, CLASSES), torch.tensor([0, 1]), [0, 1])
    before = criterion.visits
    criterion.visits = before + 1
    assert before.tolist() == [1, 1]
    with pytest.warns(SoftTargetWarning, match="sample 1 had label 1"):
        criterion(torch.zeros(2, CLASSES), torch.tensor([0, 0]), [0, 1])
    assert criterion.visits.tolist() == [3, 1]
    with table_unchanged(criterion), pytest.raises(TypeError, match=r"must be torch\.int32"):
        criterion.visits = criterion.visits.long()

    name = "ema" if draws is None else "drawn"
    setattr(criterion, name, getattr(criterion, name)[:1].clone())
    criterion.visits = criterion.visits[:1]
    criterion(torch.zeros(CLASSES), torch.tensor(5), 0)
    assert criterion.visits.tolist() == [4]


def test_loading_keeps_the_tables_address_and_shares_nothing():
    source, criterion = filled_criterion(), SoftTargetLoss(6, CLASSES)
    address = criterion.ema.data_ptr()  # a CUDA graph may hold it
    criterion.load_state_dict(source.state_dict())
    assert criterion.ema.data_ptr() == address
    with table_unchanged(source):
        criterion(*random_rows([4]))


def test_loading_into_a_criterion_on_the_meta_device():
    source, criterion = filled_criterion(), SoftTargetLoss(6, CLASSES, device="meta")
    criterion.load_state_dict(source.state_dict(), assign=True)
    assert_same_future(criterion, source)


def test_a_checkpoint_cast_to_half_precision_loads_as_float32():
    state = filled_criterion().state_dict()
    state["ema"] = state["ema"].bfloat16()
    criterion = SoftTargetLoss(6, CLASSES)
    criterion.load_state_dict(state, assign=True)
    assert_identical(criterion.ema, state["ema"].float())


@pytest.mark.parametrize("strict", [True, False], ids=["strict", "lenient"])
@pytest.mark.parametrize(
    ("name", "saved", "own"), [("num_samples", 7, 6), ("num_classes", 1, 10), ("burn_in", 5, 2)]
)
def test_another_shape_or_burn_in_is_refused_by_name(name, saved, own, strict):
    state = SoftTargetLoss(**{"num_samples": 6, "num_classes": CLASSES, name: saved}).state_dict()
    criterion = filled_criterion()
    message = f"saved with {name}={saved} .* has {name}={own}"
    with table_unchanged(criterion), pytest.raises(RuntimeError, match=message):
        criterion.load_state_dict(state, strict=strict)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_format_version": torch.tensor(2)}, "format version 2"),
        ({"_format_version": torch.tensor(99)}, "format version 99.*upgrade"),
        ({"visits": None}, "no tensor for visits"),
        ({"ema": [[0.0] * CLASSES] * 6}, "no tensor for ema"),
        ({"visits": torch.zeros(1)}, r"visits \[1\]"),  # which a copy would broadcast
    ],
)
def test_a_damaged_state_is_refused_whole(change, message):
    state = SoftTargetLoss(6, CLASSES).state_dict() | change
    state = {key: value for key, value in state.items() if value is not None}
    criterion = filled_criterion()
    with table_unchanged(criterion), pytest.raises(RuntimeError, match=message):
        criterion.load_state_dict(state, strict=False)


def test_a_checkpoint_from_plain_cross_entropy_reports_the_missing_table():
    state = parent_of(nn.CrossEntropyLoss()).state_dict()
    parent = parent_of(filled_criterion())
    with pytest.raises(RuntimeError, match=r"Missing key.*criterion\.ema"):
        parent.load_state_dict(state)
    with table_unchanged(parent.criterion):
        assert "criterion.ema" in parent.load_state_dict(state, strict=False).missing_keys


def test_an_unknown_key_is_reported():
    criterion = filled_criterion()
    with pytest.raises(RuntimeError, match=r"Unexpected key.*momentum"):
        criterion.load_state_dict(criterion.state_dict() | {"momentum": torch.zeros(1)})


@each_table
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda criterion: pickle.loads(pickle.dumps(criterion)),
        lambda criterion: through_torch_save(criterion, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_duplicate_is_equal_and_independent(duplicate, draws):
    original = SoftTargetLoss.self_adaptive(
        6, CLASSES, draws=draws, burn_in=1, weight=class_weights()
    )
    fill_table(original).gamma = 0.75
    original(*random_rows([4]))
    duplicate, spare = duplicate(original), duplicate(original)
    spare.gamma = 0
    spare.reset()
    assert duplicate.gamma == 0.75
    assert_same_future(duplicate, original)
