"""The torchvision and timm examples are a few lines from their plain forms, and all four learn."""

import difflib
import re
import runpy
import sys

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.support.docs import ROOT
from tests.support.libraries import needs

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")

EXAMPLES = ROOT / "examples"
each_library = pytest.mark.parametrize("library", ["torchvision", "timm"])


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(name, checkpoint="run.pt"):
        needs(name.removesuffix("_plain"))
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path / checkpoint)])
        return runpy.run_path(str(EXAMPLES / f"train_{name}.py"), run_name="__main__")

    return run


def code_lines(name):
    _, _, code = (EXAMPLES / f"train_{name}.py").read_text("utf-8").split('"""', 2)
    return [line for line in code.splitlines() if line]


def accuracy(capsys):
    return int(re.search(r"accuracy (\d+)%", capsys.readouterr().out)[1])


@each_library
def test_at_most_eight_lines_change(library):
    plain, converted = code_lines(f"{library}_plain"), code_lines(library)
    edits = difflib.SequenceMatcher(None, plain, converted, autojunk=False).get_opcodes()
    changed = sum(max(i2 - i1, j2 - j1) for tag, i1, i2, j1, j2 in edits if tag != "equal")
    assert changed <= 8
    assert not any("soft" in line.lower() for line in plain)


@each_library
def test_the_plain_form_learns(run, capsys, library):
    run(f"{library}_plain")
    assert accuracy(capsys) > 90


@each_library
def test_the_example_learns_and_records_only_unmixed_images(run, capsys, library):
    names = run(library)
    assert accuracy(capsys) > 90
    soft, labels = names["soft"], torch.tensor(names["train_set"].targets)
    assert (soft.visits == soft.burn_in + 2).all()  # the two refreshes
    assert (soft.ema.argmax(1) == labels).float().mean() > 0.9
    # Mixed labels are equal outside their two classes, and the last step's targets are not.
    assert all(len(row.unique()) == soft.num_classes for row in names["y"])


def test_an_interrupted_torchvision_run_resumes_to_the_same_bits(run, tmp_path):
    def interrupt(*_):
        if next(steps) == 21:  # in the fourth epoch, which uses the table of the third
            raise KeyboardInterrupt

    whole, steps = run("torchvision", "whole.pt"), iter(range(100))
    with register_optimizer_step_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        run("torchvision")
    assert torch.load(tmp_path / "run.pt")["epochs_done"] == 3
    resumed = run("torchvision")
    for part in ("model", "averaged", "soft"):
        actual, expected = resumed[part].state_dict(), whole[part].state_dict()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
