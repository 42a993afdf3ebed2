"""A table that a write left half done refuses every use and save, until it is loaded or reset."""

import copy
import itertools
import math
import pickle
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from softtarget_ext import SoftTargetLoss
from softtarget_ext.diagnostics import colabel_covariance, find_label_issues
from tests.support.batches import CLASSES, random_rows
from tests.support.tables import (
    assert_identical,
    assert_same_table,
    each_table,
    filled_criterion,
    table_bits,
    table_unchanged,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
UNUSABLE = "cannot be used or saved"


def is_interrupted(write, criterion, at_line):
    """Raise ``KeyboardInterrupt`` at that line of those which the table runs, if it gets there."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("softtarget_ext._tables.tables"):
            return None
        if event == "line" and next(lines) == at_line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        # Restores the mode, should the interrupt come as a block is about to do so.
        with torch.inference_mode(False):
            write(criterion)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def half_reindexed(criterion):
    for line in itertools.count():
        assert is_interrupted(lambda each: each.reindex([5, 4, 3, 2, 1, 0]), criterion, line)
        try:
            criterion.state_dict()
        except RuntimeError:
            return criterion


def parent_of(criterion):
    return nn.ModuleDict({"criterion": criterion})


def assert_unusable(criterion):
    with pytest.raises(RuntimeError, match=UNUSABLE):
        criterion(*random_rows([4]))


@each_table
@pytest.mark.parametrize("name", ["reindex", "resize", "load", "reset"])
def test_an_interrupt_at_any_line_leaves_a_whole_table_or_an_unusable_one(name, draws):
    other = filled_criterion(draws=draws)
    other.reindex([3, 4, 5, 0, 1, 2])
    state = other.state_dict()
    write = {
        "reindex": lambda criterion: criterion.reindex([5, 4, 3, 2, 1, -1]),
        "resize": lambda criterion: criterion.reindex([5, 4, 3]),
        "load": lambda criterion: criterion.load_state_dict(state),
        "reset": SoftTargetLoss.reset,
    }[name]
    before = filled_criterion(draws=draws)
    after = copy.deepcopy(before)
    write(after)
    outcomes = set()
    for line in itertools.count():
        criterion = copy.deepcopy(before)
        if not is_interrupted(write, criterion, line):
            break
        try:
            criterion.state_dict()
        except RuntimeError:
            assert_unusable(criterion)
            criterion.reset()
            outcomes.add("unusable")
        else:
            assert table_bits(criterion).tolist() in [
                table_bits(c).tolist() for c in (before, after)
            ]
            outcomes.add("whole")
        assert len(criterion.visits) == criterion.num_samples
    assert outcomes == ({"whole"} if name == "resize" else {"whole", "unusable"})


@each_table
def test_every_use_and_every_save_raises(draws, tmp_path):
    criterion, rows = half_reindexed(filled_criterion(draws=draws)), random_rows([4])
    hidden, weight = torch.randn(1, 3), torch.randn(CLASSES, 3)
    model = parent_of(criterion)
    for use in (
        lambda: criterion(*rows),
        lambda: criterion(*rows, record=False),
        lambda: copy.copy(criterion)(*rows),
        lambda: criterion.linear(hidden, weight, rows.target, [4]),
        lambda: criterion.observe(rows[0], [4]),
        lambda: criterion.averages([4]),
        lambda: criterion.targets(rows.target, [4]),
        lambda: criterion.reindex(range(6)),
        lambda: find_label_issues(criterion, range(6)),
        lambda: colabel_covariance(criterion),
        model.state_dict,
        lambda: pickle.dumps(model),
        lambda: copy.deepcopy(model),
        lambda: safetensors.torch.save_model(model, tmp_path / "model"),
        lambda: torch.save(get_model_state_dict(model), tmp_path / "state"),
        lambda: dcp.save({"model": model}, checkpoint_id=tmp_path / "module"),
        lambda: dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path / "sync"),
        lambda: dcp.async_save(get_model_state_dict(model), checkpoint_id=tmp_path / "a").result(),
    ):
        with (
            table_unchanged(criterion),
            pytest.raises((RuntimeError, dcp.CheckpointException), match=r"reindex\(\) did not"),
        ):
            use()
    assert criterion.eval()(*rows).isfinite()  # plain cross-entropy needs no table


def test_a_compiled_call_raises_too():
    criterion, rows = filled_criterion(), random_rows([4])
    compiled = torch.compile(criterion, fullgraph=True, backend="eager")
    compiled(*rows)
    with pytest.raises(RuntimeError, match=UNUSABLE):
        half_reindexed(criterion), compiled(*rows)
    criterion.reset()
    compiled(*rows)
    assert criterion.visits.tolist() == [0, 0, 0, 0, 1, 0]


def through_state_dict(source, model, folder):
    model.load_state_dict(source.state_dict())


def through_safetensors(source, model, folder):
    safetensors.torch.save_model(source, folder / "model")
    safetensors.torch.load_model(model, folder / "model")


def through_distributed_checkpoint(source, model, folder):
    dcp.save({"model": source}, checkpoint_id=folder)
    dcp.load({"model": model}, checkpoint_id=folder)


def through_get_model_state_dict(source, model, folder):
    dcp.save(source.state_dict(), checkpoint_id=folder)
    state = get_model_state_dict(model)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(model, state)


def through_reset_and_in_place(source, model, folder):
    dcp.save(source.state_dict(), checkpoint_id=folder)
    model.criterion.reset()
    dcp.load(model.state_dict(), checkpoint_id=folder)


def key_by_key(source, model, folder):
    for key, tensor in source.criterion.state_dict().items():
        setattr(model.criterion, key, nn.Parameter(tensor, requires_grad=False))


@each_table
@pytest.mark.parametrize(
    "load",
    [
        through_state_dict,
        through_safetensors,
        through_distributed_checkpoint,
        through_get_model_state_dict,
        through_reset_and_in_place,
        key_by_key,
    ],
)
def test_a_good_load_by_any_route_mends_it(load, draws, tmp_path):
    source, criterion = filled_criterion(draws=draws), half_reindexed(filled_criterion(draws=draws))
    load(parent_of(source), parent_of(criterion), tmp_path)
    rows = random_rows([4])
    assert_identical(criterion(*rows), source(*rows))
    assert_same_table(copy.deepcopy(criterion), source)


def test_a_refused_load_or_a_view_of_the_table_itself_does_not_mend_it():
    criterion = filled_criterion()
    view = criterion.state_dict()
    half_reindexed(criterion)
    with pytest.raises(RuntimeError, match="the state is a view of this table"):
        criterion.load_state_dict(view)
    with pytest.raises(RuntimeError, match="saved with burn_in=0"):
        criterion.load_state_dict(filled_criterion(burn_in=0).state_dict())
    assert_unusable(criterion)


@each_table
@pytest.mark.parametrize("route", ["module", "state"])
def test_a_distributed_checkpoint_that_is_refused(route, draws, tmp_path):
    criterion, good = filled_criterion(draws=draws), filled_criterion(draws=draws)
    dcp.save({"criterion": filled_criterion(draws=draws, burn_in=0)}, checkpoint_id=tmp_path / "a")
    dcp.save({"criterion": good}, checkpoint_id=tmp_path / "b")
    state = criterion if route == "module" else criterion.state_dict()

    def load(name):
        dcp.load({"criterion": state}, checkpoint_id=tmp_path / name)
        if route == "state":
            criterion.load_state_dict(state)

    with pytest.raises(RuntimeError, match="saved with burn_in=0"):
        load("a")
    assert_unusable(criterion)
    load("b")
    assert_same_table(copy.deepcopy(criterion), good)


@each_table
def test_a_distributed_checkpoint_that_fails_half_way(draws, tmp_path):
    dcp.save({"criterion": filled_criterion(draws=draws)}, checkpoint_id=tmp_path)
    (file,) = tmp_path.glob("*.distcp")
    file.write_bytes(file.read_bytes()[:-100])
    criterion = SoftTargetLoss(6, CLASSES, draws=draws)
    with pytest.raises(dcp.CheckpointException):
        dcp.load({"criterion": criterion}, checkpoint_id=tmp_path)
    assert criterion.visits.any()
    assert_unusable(criterion)


def test_a_distributed_checkpoint_that_fails_before_it_writes_does_no_harm(tmp_path):
    dcp.save({"criterion": SoftTargetLoss(7, CLASSES)}, checkpoint_id=tmp_path / "longer")
    criterion = filled_criterion()
    for name in ("longer", "absent"):
        with table_unchanged(criterion), pytest.raises(dcp.CheckpointException):
            dcp.load({"criterion": criterion}, checkpoint_id=tmp_path / name)
    assert criterion(*random_rows([4])).isfinite()


@pytest.mark.parametrize("visits", [None, math.nan], ids=["lacking", "refused"])
def test_a_load_key_by_key_that_stops_half_way(visits):
    criterion = filled_criterion()
    with table_unchanged(criterion):
        criterion.ema = nn.Parameter(filled_criterion().ema)
        if visits is not None:
            with pytest.raises(RuntimeError, match="row 0 of visits holds nan"):
                criterion.visits = nn.Parameter(torch.full((6,), visits))
    assert_unusable(criterion)
