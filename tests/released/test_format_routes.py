"""What each release saved, by each route, opens whole and trains on as it did in that release."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_model

from softtarget_ext import SoftTargetWarning
from tests.released.save_fixtures import (
    CLASS_WEIGHTS,
    CLASSES,
    LABELS,
    OPTIONS,
    SAMPLES,
    TABLES,
    further_losses,
    logits_at,
    new_criterion,
    new_model,
    own_part,
    pretrained_class,
)
from tests.support.libraries import needs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FIXTURES = Path(__file__).parent
RELEASES = {"c974a85": ["dense"], "36056dc": ["dense", "sampled"], "format_3": ["dense"]}
SAVED_TABLES = [(release, table) for release, tables in RELEASES.items() for table in tables]


def unpickled(release, name):
    return torch.load(FIXTURES / release / f"{name}.pt", weights_only=False)


def without_class_weights(table):
    """A criterion whose class weights are right only once they have been loaded."""
    criterion = new_criterion(table)
    criterion.weight.fill_(1)
    return criterion


def from_pickle(release, table):
    criterion = unpickled(release, f"{table}_criterion")
    assert criterion.note == "kept"  # a user's own attribute
    return criterion


def from_pickled_model(release, table):
    return unpickled(release, f"{table}_model").criterion


def from_state_dict(release, table):
    criterion = without_class_weights(table)
    criterion.load_state_dict(torch.load(FIXTURES / release / f"{table}_state.pt"))
    return criterion


def from_safetensors(release, table):
    model = new_model(without_class_weights(table))
    load_model(model, FIXTURES / release / f"{table}_model.safetensors")
    return model.criterion


def from_pretrained(release, table):
    needs("transformers")
    model = pretrained_class().from_pretrained(FIXTURES / release / f"{table}_pretrained")
    return model.train().criterion


def from_distributed_checkpoint(release, table, saved_as=None):
    criterion = without_class_weights(table)
    folder = FIXTURES / release / f"{saved_as or table}_distributed"
    dcp.load({"criterion": criterion}, checkpoint_id=folder, no_dist=not dist.is_initialized())
    return criterion


each_route = pytest.mark.parametrize(
    "load",
    [
        from_pickle,
        from_pickled_model,
        from_state_dict,
        from_safetensors,
        from_pretrained,
        from_distributed_checkpoint,
    ],
)


def assert_holds(criterion, table):
    for name in sorted(table.keys() - {"_labels"}):
        tensor = getattr(criterion, name)
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        expected = torch.tensor(table[name], dtype=torch.float32 if name == "ema" else torch.int32)
        torch.testing.assert_close(whole, expected)


def assert_whole(criterion, release, table, run=None, **changes):
    """Options, class weights and table are as saved, and three epochs go as the release's did."""
    options = {"num_samples": SAMPLES, "num_classes": CLASSES, "draws": None, "shard": False}
    options |= {"online": True, "check_labels": True, "sync": True} | OPTIONS | TABLES[table]
    assert {name: getattr(criterion, name) for name in options} == options | changes
    assert criterion.weight.tolist() == CLASS_WEIGHTS

    runs = json.loads((FIXTURES / release / "expected.json").read_text("utf-8"))
    expected = runs[run or table.replace("sharded", "sampled")]
    assert_holds(criterion, expected["saved"])
    losses = torch.tensor(expected["losses"])[:, own_part(range(SAMPLES), criterion)]
    torch.testing.assert_close(further_losses(criterion), losses)
    assert_holds(criterion, expected["after"])


def change_every_label(criterion):
    index = own_part(range(SAMPLES), criterion)
    criterion(logits_at(0)[index], (LABELS[index] + 1) % CLASSES, index)


@each_route
@pytest.mark.parametrize(("release", "table"), SAVED_TABLES)
@pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")
def test_a_saved_criterion(release, table, load):
    assert_whole(load(release, table), release, table)


@pytest.mark.parametrize("release", RELEASES)
def test_a_self_adaptive_criterion(release):
    criterion = unpickled(release, "self_adaptive_criterion")
    assert_whole(criterion, release, "dense", "self_adaptive", sync=False)


@pytest.mark.parametrize("release", RELEASES)
def test_a_criterion_that_was_saved_inside_a_tracked_loop(release):
    criterion = unpickled(release, "tracked_criterion")
    with pytest.raises(ValueError, match="no tracked batch"):
        criterion(logits_at(0)[:1], LABELS[:1])
    assert_whole(criterion, release, "dense")
    dataset = torch.utils.data.TensorDataset(logits_at(0), LABELS)
    visits = criterion.visits.clone()
    for batch in criterion.track(torch.utils.data.DataLoader(dataset, 4)):
        criterion(*batch)
    assert torch.equal(criterion.visits, visits + 1)


def test_a_sharded_checkpoint_opens_in_one_process():
    for table in ("sampled", "sharded"):
        criterion = from_distributed_checkpoint("36056dc", table, saved_as="sharded")
        assert_whole(criterion, "36056dc", table)


@pytest.mark.parametrize("release", RELEASES)
def test_a_criterion_in_torchs_old_file_format(release):
    assert_whole(unpickled(release, "unzipped_criterion"), release, "dense")


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")
def test_a_distributed_checkpoint_loads_in_place_with_no_load_state_dict(release):
    criterion = without_class_weights("dense")
    change_every_label(criterion)
    state = {"criterion": criterion.state_dict()}
    dcp.load(state, checkpoint_id=FIXTURES / release / "dense_distributed")
    assert_whole(criterion, release, "dense")


@pytest.mark.parametrize("release", RELEASES)
def test_a_dense_state_opens_in_a_sampled_table(release):
    dense, sampled = from_state_dict(release, "dense"), new_criterion("sampled", draws=256)
    sampled.load_state_dict(torch.load(FIXTURES / release / "dense_state.pt"))
    assert torch.equal(sampled.visits, dense.visits)
    assert (sampled.averages(range(SAMPLES)) - dense.ema).abs().max() < 1 / 256
    has_label = (dense.visits > 0) & (release == "format_3")
    assert sampled.state_dict()["_labels"].tolist() == LABELS.where(has_label, -1).tolist()


@each_route
@pytest.mark.parametrize(("release", "table"), [("36056dc", "sampled"), ("format_3", "dense")])
def test_a_table_still_knows_its_labels(release, table, load):
    with pytest.warns(SoftTargetWarning, match=r"sample \d had label"):
        change_every_label(load(release, table))


@pytest.mark.parametrize("name", ["dense_criterion", "unzipped_criterion"])
def test_a_dense_table_pickled_before_format_3_still_knows_its_labels(name):
    with pytest.warns(SoftTargetWarning, match=r"sample \d had label"):
        change_every_label(unpickled("36056dc", name))
