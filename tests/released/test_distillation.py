"""What distillation saves: a captured folder, a trainer's options and a pickled criterion."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.libraries import needs

FIXTURES = Path(__file__).parent / "distillation_1"


def test_a_pickled_criterion():
    criterion = torch.load(FIXTURES / "criterion.pt", weights_only=False)
    assert (criterion.gamma, criterion.temperature, criterion.reduction) == (0.75, 2, "sum")
    logits, labels, drawn = torch.randn(2, 3), torch.tensor([0, 2]), torch.tensor([[1], [0]])
    weight = torch.tensor([1.0, 2.0, 3.0])
    hard, soft = (
        torch.nn.functional.cross_entropy(z, y, weight, reduction="sum")
        for z, y in ((logits, labels), (logits / 2, drawn[:, 0]))
    )
    torch.testing.assert_close(criterion(logits, labels, drawn), 0.25 * hard + 3 * soft)


def test_a_captured_folder_and_a_checkpoint_of_a_run_on_it(tmp_path, monkeypatch):
    needs("trl")
    from tests.command.project import DISTIL, configure, new_project, run

    with new_project(tmp_path, monkeypatch):
        shutil.copytree(FIXTURES / "draws", "draws")
        configure(save_strategy="steps", save_steps=1, logging_steps=1)
        run(*DISTIL)
        shutil.copy(FIXTURES / "softtarget.json", "trained/checkpoint-1")
        run(*DISTIL, "--resume_from_checkpoint", "trained/checkpoint-1")
        last = Path("trained/checkpoint-3")
        options = json.loads((last / "softtarget.json").read_text())["distillation"]["options"]
        logs = json.loads((last / "trainer_state.json").read_text())["log_history"]
    assert options["gamma"] == pytest.approx(0.9)
    assert [entry["soft_share"] for entry in logs] == [1, 1, 1]
