"""The two examples of distillation, on tiny local models and texts that count in a circle."""

import re
import runpy
import sys

import pytest
import torch

from tests.support.docs import ROOT
from tests.support.libraries import needs

from .tiny import VOCABULARY, hf, new_model, new_tokenizer

needs("datasets")

SIZES = ("--length", 16, "--epochs", 2)


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Gives each held-out loss, before and after training."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    for name, step in (("up.txt", 1), ("down.txt", -1)):
        words = (f"w{2 + step * n % (VOCABULARY - 2)}" for n in range(400))
        (tmp_path / name).write_text(" ".join(words))
    tokenizer = new_tokenizer()
    tokenizer.pad_token = None  # as in GPT-2
    for seed, name in enumerate(("small", "large")):
        new_model("gpt2", seed=seed).save_pretrained(name)
        tokenizer.save_pretrained(name)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        losses = re.findall(r"held-out loss.*: (\S+) before, (\S+) after", capsys.readouterr().out)
        return [(float(before), float(after)) for before, after in losses]

    return run


@torch.no_grad()
def divergence(folder, other):
    """Of the second model's predictions from the first's, on the text that counts up."""
    tokens = 2 + (torch.arange(16) + torch.arange(0, 22, 2)[:, None]) % (VOCABULARY - 2)
    models = map(hf.AutoModelForCausalLM.from_pretrained, (folder, other))
    p, q = (model(tokens).logits.log_softmax(2) for model in models)
    return float((p.exp() * (p - q)).sum(2).mean())


def test_distilling_moves_the_student_towards_the_teacher(run_example):
    arguments = ("distil_gpt2.py", "up.txt", "--teacher", "large", "--student", "small", *SIZES)
    ((before, after),) = run_example(*arguments, "--output", "labels", "--gamma", 0)
    assert after < before
    run_example(*arguments, "--output", "distilled", "--gamma", 1)
    distilled, labels, start = (divergence("large", f) for f in ("distilled", "labels", "small"))
    assert distilled < min(labels, start)


def test_a_model_learns_and_stays_near_its_base(run_example):
    arguments = ("stay_near_base.py", "up.txt", "down.txt", "--model", "small", *SIZES)
    run_example(*arguments, "--output", "plain", "--gamma", 0)
    (before, after), _old = run_example(*arguments, "--output", "near", "--gamma", 0.9)
    assert after < before
    assert divergence("small", "near") < divergence("small", "plain")


@pytest.mark.parametrize(
    "arguments", [("distil_gpt2.py", "--student"), ("stay_near_base.py", "down.txt", "--model")]
)
def test_a_short_text_is_refused(run_example, capsys, arguments):
    with pytest.raises(SystemExit):
        run_example(arguments[0], "up.txt", *arguments[1:], "small")
    assert "need 640 tokens, got 400" in capsys.readouterr().err
