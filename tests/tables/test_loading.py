"""A state that no run could have written is refused whole, and a dense one loads by drawing."""

import math
import pickle

import pytest
import torch
from torch import nn

from softtarget_ext import SoftTargetLoss, SoftTargetWarning
from softtarget_ext._tables import saved_state
from tests.support.batches import CLASSES, class_weights, random_rows
from tests.support.tables import (
    DRAWS,
    assert_identical,
    assert_same_table,
    each_table,
    filled_criterion,
    table_unchanged,
)

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(saved_state, "CHUNK_ELEMENTS", 2 * CLASSES)


def state_of(**options):
    return filled_criterion(weight=class_weights(), **options).state_dict()


def assert_refused(state, message, draws=None, **keywords):
    criterion = filled_criterion(weight=torch.ones(CLASSES), draws=draws)
    with table_unchanged(criterion), pytest.raises(RuntimeError, match=message):
        criterion.load_state_dict(state, **keywords)
    assert (criterion.weight == 1).all()


@pytest.mark.parametrize(
    ("saved_draws", "draws", "key", "value"),
    [
        *(
            (None, draws, "ema", value)
            for value in (math.nan, math.inf, -0.25)
            for draws in (None, DRAWS)
        ),
        *((draws, draws, "visits", -1) for draws in (None, DRAWS)),
        (DRAWS, DRAWS, "drawn", CLASSES),
        (DRAWS, DRAWS, "drawn", -1),
        (DRAWS, DRAWS, "_labels", CLASSES),
        (DRAWS, DRAWS, "_labels", -2),
    ],
)
def test_an_impossible_value_is_refused_with_its_row(saved_draws, draws, key, value):
    state = state_of(draws=saved_draws)
    state[key].view(6, -1)[5, -1] = value
    assert_refused(state, f"row 5 of {key} holds {value}", draws)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("ema", lambda t: t.to(torch.int8), "ema must hold floating-point"),
        ("ema", lambda t: t.double() * 1e300, "row 3 of ema"),  # infinite as float32
        ("visits", lambda t: t.float() / 0, "row 0 of visits holds nan"),
        ("visits", lambda t: t / 2, "row 1 of visits holds 0.5"),
        ("visits", lambda t: t + (CLASSES + 1 << 32), "row 0 of visits .* a label below 10"),
        ("visits", lambda t: t - 2**32, "row 0 of visits"),
        ("visits", lambda t: t + 2**31, "row 0 of visits"),
        ("visits", lambda t: (t + 2**32).float(), "row 0 of visits"),  # the counts are rounded away
        ("visits", lambda t: t.bool(), "visits must hold integers"),
        ("visits", lambda t: t.to("meta"), "visits is on the meta device"),
        ("_burn_in", lambda t: t.expand(2), "_burn_in must hold one finite number"),
        ("weight", lambda t: t / 0, "weight must be finite"),
        ("weight", lambda t: t[:7], r"weight must have shape \[10\]"),
    ],
)
def test_a_converted_tensor_is_refused(key, change, message):
    state = state_of()
    assert_refused(state | {key: change(state[key])}, message)


@each_table
@pytest.mark.parametrize("assign", [False, True])
def test_a_strict_load_with_the_wrong_keys_writes_nothing(draws, assign):
    state = state_of(draws=draws)
    assert_refused(state | {"momentum": torch.zeros(1)}, "Unexpected key", draws, assign=assign)
    del state["weight"]
    assert_refused(state, "Missing key", draws, assign=assign)
    criterion = SoftTargetLoss(6, CLASSES, draws=draws, weight=torch.ones(CLASSES))
    assert criterion.load_state_dict(state, strict=False).missing_keys == ["weight"]
    assert_identical(criterion.visits, state["visits"].int())


def test_a_checkpoint_cast_as_a_whole_still_loads():
    state = {key: value.half() for key, value in state_of().items()}
    criterion = SoftTargetLoss(6, CLASSES, weight=torch.ones(CLASSES))
    criterion.load_state_dict(state)
    assert criterion.visits.tolist() == list(range(6))
    drawn = state_of(draws=DRAWS)
    assert_refused(drawn | {"drawn": drawn["drawn"].half()}, "drawn must hold integers", DRAWS)


@pytest.mark.parametrize("value", [0, 1e30])
def test_format_1_loads_with_any_average_that_unnormalised_targets_could_start(value):
    state = filled_criterion().state_dict() | {"_format_version": torch.tensor(1)}
    state["ema"][4] = value
    criterion = SoftTargetLoss(6, CLASSES, init="label")
    criterion.load_state_dict(state)
    assert_identical(criterion.ema, state["ema"])


@each_table
@pytest.mark.parametrize("value", [0, 0.2, 1e30])
@pytest.mark.parametrize("version", [1, 3])
def test_an_average_that_is_no_distribution_loads_only_where_labels_start_it(value, draws, version):
    state = state_of() | {"_format_version": torch.tensor(version)}
    state["ema"][4] = value
    assert_refused(state, "row 4 of ema sums to", draws)
    filled_criterion(weight=class_weights(), draws=draws, init="label").load_state_dict(state)


def test_a_load_key_by_key_checks_the_sums_too():
    state, criterion = filled_criterion().state_dict(), filled_criterion()
    state["ema"][4] = 0
    *first, last = ((key, nn.Parameter(tensor, False)) for key, tensor in state.items())
    with table_unchanged(criterion):
        for pair in first:
            setattr(criterion, *pair)
        with pytest.raises(RuntimeError, match="row 4 of ema sums to"):
            setattr(criterion, *last)


def test_format_1_holds_no_labels():
    state = state_of() | {"_format_version": torch.tensor(1)}
    assert_refused(state | {"visits": state["visits"] + 2**32}, "row 0 of visits")


def test_a_pickle_with_an_impossible_average_opens_and_its_table_is_refused():
    criterion = filled_criterion()
    criterion.ema[4, 1] = -0.25
    model = pickle.loads(pickle.dumps(nn.ModuleDict({"loss": criterion})))
    with pytest.raises(RuntimeError, match=r"pickle is damaged: row 4 of ema holds -0\.25"):
        model.loss(*random_rows([0]))


@pytest.mark.parametrize(
    ("saved", "draws", "message"),
    [
        ({"draws": DRAWS}, None, "format version 2, which is a sampled table's"),
        ({"draws": 3}, DRAWS, f"saved with draws=3 .* has draws={DRAWS}"),
        ({"draws": DRAWS, "num_classes": 11}, DRAWS, "saved with num_classes=11"),
        ({"num_classes": 11}, DRAWS, "saved with num_classes=11"),
        ({"num_samples": 7}, DRAWS, "saved with num_samples=7"),
        ({"burn_in": 0}, DRAWS, "saved with burn_in=0"),
    ],
)
def test_a_table_of_another_kind_or_size_is_refused_by_name(saved, draws, message):
    state = SoftTargetLoss(**{"num_samples": 6, "num_classes": CLASSES} | saved).state_dict()
    assert_refused(state, message, draws, strict=False)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_dense_state_loads_into_a_sampled_table_by_drawing(device):
    dense = filled_criterion()
    dense.ema[4, :5], dense.ema[4, 5:] = 0, 0.2
    sampled = SoftTargetLoss(6, CLASSES, draws=200, device=device)
    parent = nn.ModuleDict({"loss": sampled})
    parent.load_state_dict(nn.ModuleDict({"loss": dense}).state_dict())
    assert_identical(sampled.visits, dense.visits)
    assert (sampled.averages(range(6)) - dense.ema).abs().max() < 1 / 200
    assert sampled.drawn[4].min() == 5

    again = SoftTargetLoss(6, CLASSES, draws=200)
    again.load_state_dict(dense.state_dict())
    assert_same_table(again, sampled)


def test_a_dense_average_with_no_mass_starts_again_when_drawn_from():
    dense = filled_criterion(init="label")
    dense.ema[5] = 0
    sampled = SoftTargetLoss(6, CLASSES, draws=DRAWS, init="label")
    sampled.load_state_dict(dense.state_dict())
    assert sampled.visits.tolist() == [0, 1, 2, 3, 4, 2]


@pytest.mark.parametrize(("saved_draws", "draws"), [(None, None), (None, DRAWS), (DRAWS, DRAWS)])
def test_a_sample_that_resumes_with_another_label_starts_anew(saved_draws, draws):
    criterion, rows = filled_criterion(draws=saved_draws), random_rows([4, 5])
    criterion(*rows._replace(target=torch.tensor([1, 1])))
    resumed = SoftTargetLoss(6, CLASSES, draws=draws)
    resumed.load_state_dict(criterion.state_dict())
    with pytest.warns(SoftTargetWarning, match="sample 4 had label 1 and now has label 2"):
        resumed(*rows._replace(target=torch.tensor([2, 1])))
    assert resumed.visits.tolist() == [0, 1, 2, 3, 1, 7]


@each_table
def test_a_state_with_no_labels_replaces_those_of_the_table(draws):
    state = filled_criterion().state_dict() | {"_format_version": torch.tensor(1)}
    criterion, rows = filled_criterion(draws=draws), random_rows([4])
    criterion(*rows._replace(target=torch.tensor([1])))
    criterion.load_state_dict(state | {"visits": state["visits"].int()})
    criterion(*rows._replace(target=torch.tensor([2])))
    assert criterion.visits[4] == 5
