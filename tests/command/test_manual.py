"""The page on distillation, and the README's commands."""

import os
import re
import shlex
from pathlib import Path

import pytest
import torch

from softtarget_ext import DistillationLoss
from tests.integrations.tiny import new_arguments, new_data, new_model, new_tokenizer
from tests.support.docs import ROOT, run_page

from .project import datasets, run, weights

pytestmark = pytest.mark.usefixtures("project")


def commands(page):
    return re.findall(r"^softtarget (.*)", (ROOT / page).read_text("utf-8"), re.MULTILINE)


def test_the_two_commands():
    assert commands("README.md") == commands("docs/distillation.md")
    page = (ROOT / "docs/distillation.md").read_text("utf-8")
    Path("run.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    Path("text.txt").rename("book.txt")
    os.renames("student", "distilbert/distilgpt2")
    os.renames("teacher", "openai-community/gpt2")
    for command in commands("docs/distillation.md"):
        run(*shlex.split(command))
    heads = (weights(folder)["lm_head.weight"] for folder in ("student", "distilbert/distilgpt2"))
    assert not torch.equal(*heads)


def test_the_python_blocks(tmp_path):
    from trl import SFTConfig

    data = new_data()
    given = {
        "teacher": new_model(seed=1),
        "train_set": datasets.Dataset.from_list(data["train_dataset"]),
        "model": new_model(),
        "args": new_arguments(tmp_path),
        "collator": data["data_collator"],
        "config": new_arguments(tmp_path, SFTConfig, bf16=False),
        "tokenizer": new_tokenizer(),
    }
    names = run_page("docs/distillation.md", given)
    for trainer, gamma in ((names["trainer"], 0.9), (names["sft"], 0.75)):
        assert isinstance(trainer.criterion, DistillationLoss)
        assert trainer.criterion.gamma == gamma
