"""Saves tiny criteria by every route, with the release that is on the path, and what they hold.

    cd tests/released && PYTHONPATH=CHECKOUT python save_fixtures.py FOLDER [TABLE ...]

The folder is named for the release's commit, or for the format that it adds.
It imports nothing from this checkout's tests, so that it runs with any release.
Use the oldest torch allowed, which cannot read the distributed checkpoints of later ones.
"""

import inspect
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from softtarget_ext import SoftTargetLoss

SAMPLES, CLASSES = 7, 3  # two ranks hold blocks of 4 and 3
LABELS = torch.tensor([0, 1, 2, 2, 1, 0, 1])
CLASS_WEIGHTS = [1.0, 2.0, 0.5]
OPTIONS = {
    "beta": 0.6,
    "gamma": 0.25,
    "burn_in": 1,
    "update_every": 3,
    "ignore_index": -1,
    "reduction": "none",
    "label_smoothing": 0.125,
    "init": "label",
    "lagged": True,
    "backend": "torch",
}
TABLES = {"dense": {}, "sampled": {"draws": 4}, "sharded": {"draws": 4, "shard": True}}
# Sample 3 ends in burn-in, and sample 6 is never visited.
EPOCHS = [[0, 1, 2, 3, 4, 5], [0, 1, 2, 4, 5], [0, 2, 4, 5], [0, 4], [4]]


def new_criterion(table, build=SoftTargetLoss, **changes):
    weight = torch.tensor(CLASS_WEIGHTS)
    return build(SAMPLES, CLASSES, weight=weight, **OPTIONS | TABLES[table] | changes)


def new_model(criterion):
    return nn.ModuleDict({"head": nn.Linear(2, CLASSES), "criterion": criterion})


def pretrained_class():
    from transformers import PretrainedConfig, PreTrainedModel

    class Config(PretrainedConfig):
        model_type = "holds_a_criterion"

    class Model(PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.head = nn.Linear(2, CLASSES)
            self.criterion = new_criterion(config.table)
            self.post_init()

    return Model


def logits_at(epoch):
    return ((torch.arange(SAMPLES * CLASSES) * (epoch + 2) % 11) / 4).view(SAMPLES, CLASSES)


def own_part(samples, criterion):
    """This rank's rows of a batch."""
    if not (dist.is_initialized() and criterion.sync):
        return torch.tensor(samples)
    group = criterion.process_group
    return torch.tensor(samples).tensor_split(dist.get_world_size(group))[dist.get_rank(group)]


def trained(criterion):
    for epoch, samples in enumerate(EPOCHS):
        index = own_part(samples, criterion)
        criterion(logits_at(epoch)[index], LABELS[index], index)
    return criterion


def further_losses(criterion):
    """This rank's rows of three more epochs, in which every average is updated."""
    index = own_part(range(SAMPLES), criterion)
    return torch.stack(
        [criterion(logits_at(epoch)[index], LABELS[index], index) for epoch in (5, 6, 7)]
    )


def tables():
    has_draws = "draws" in inspect.signature(SoftTargetLoss).parameters
    return sys.argv[2:] or (list(TABLES) if has_draws else ["dense"])


def describe(criterion):
    def table():
        names = ("ema", "drawn", "visits", "_labels")
        state = criterion.state_dict() | {"visits": criterion.visits}
        return {name: state[name].tolist() for name in names if name in state}

    return {"saved": table(), "losses": further_losses(criterion).tolist(), "after": table()}


def save_inside_a_tracked_loop(path):
    criterion = new_criterion("dense")
    for epoch, samples in enumerate(EPOCHS):
        data = TensorDataset(logits_at(epoch), LABELS)
        for logits, labels in criterion.track(DataLoader(data, batch_sampler=[samples])):
            criterion(logits, labels)
            torch.save(criterion, path)


def save_without_zip(folder):
    """torch's old file format fills the tensors only after the criterion has been unpickled."""
    criterion = trained(new_criterion("dense"))
    source = Path(inspect.getsourcefile(SoftTargetLoss)).name
    # That format also stores the path of the class's source, which differs from machine to machine.
    with mock.patch(
        "torch.serialization.get_source_lines_and_file",
        return_value=(*inspect.getsourcelines(SoftTargetLoss), source),
    ):
        torch.save(
            criterion, folder / "unzipped_criterion.pt", _use_new_zipfile_serialization=False
        )


def save_alone(folder):
    from safetensors.torch import save_model

    adaptive = trained(new_criterion("dense", SoftTargetLoss.self_adaptive, sync=False))
    torch.save(adaptive, folder / "self_adaptive_criterion.pt")
    expected = {"self_adaptive": describe(adaptive)}
    save_inside_a_tracked_loop(folder / "tracked_criterion.pt")
    save_without_zip(folder)
    for table in tables()[:2]:
        criterion = trained(new_criterion(table))
        criterion.note = "kept"
        torch.save(criterion, folder / f"{table}_criterion.pt")
        torch.save(new_model(criterion), folder / f"{table}_model.pt")
        save_model(new_model(criterion), folder / f"{table}_model.safetensors")
        model_class = pretrained_class()
        model = model_class(model_class.config_class(table=table))
        trained(model.criterion)
        model.save_pretrained(folder / f"{table}_pretrained")
        expected[table] = describe(criterion)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items())
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def save_on_rank(rank, folder, store):
    import torch.distributed.checkpoint as dcp

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store, world_size=2, rank=rank)
    group = [dist.new_group([member]) for member in range(2)][rank]
    in_subgroup = trained(new_criterion("dense", process_group=group))
    if rank == 0:
        torch.save(in_subgroup, folder / "subgroup_criterion.pt")
    for table in tables():
        criterion = trained(new_criterion(table))
        dcp.save({"criterion": criterion}, checkpoint_id=folder / f"{table}_distributed")
        if table == "sharded":
            torch.save(criterion, folder / f"sharded_criterion_rank_{rank}.pt")
            torch.save(criterion.state_dict(), folder / f"sharded_state_rank_{rank}.pt")
        elif rank == 0:
            torch.save(criterion.state_dict(), folder / f"{table}_state.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.manual_seed(0)
    fixtures = Path(sys.argv[1])
    fixtures.mkdir()  # a release's fixtures are never rewritten
    save_alone(fixtures)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(save_on_rank, (fixtures, Path(scratch, "store").as_uri()), 2)
