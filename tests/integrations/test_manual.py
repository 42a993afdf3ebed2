"""What the manual says of the trainer, and the language models' examples."""

import re
import runpy
import sys

import pytest
import torch

from softtarget_ext import SoftTargetLoss
from tests.support.docs import ROOT, python_blocks, run_page
from tests.support.libraries import needs

from .tiny import (
    VOCABULARY,
    SoftTargetTrainer,
    hf,
    new_arguments,
    new_data,
    new_model,
    new_tokenizer,
)


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Runs an example on a text that counts in a circle, which any model can learn."""
    text = tmp_path / "text.txt"
    text.write_text(" ".join(f"w{2 + n % (VOCABULARY - 2)}" for n in range(1000)))

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, (text, *arguments))])
        names = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return names, capsys.readouterr().out

    return run


def test_a_classifier_with_options_with_a_teacher_and_with_a_criterion(tmp_path):
    config = hf.BertConfig(vocab_size=20, hidden_size=12, num_hidden_layers=1, num_labels=3)
    train_set = [{"input_ids": [1, token], "label": token % 3} for token in range(2, 18)]

    def new_trainer(**options):
        model = hf.BertForSequenceClassification(config)
        args = hf.TrainingArguments(str(tmp_path), num_train_epochs=4)
        return SoftTargetTrainer(model, args, train_dataset=train_set, **options)

    teaching = new_trainer(softtarget={"gamma": 0.3})
    teaching.train()
    assert (teaching.criterion.visits == 4).all()

    learning = new_trainer(softtarget={"online": False})
    learning.refresh(teaching.model)
    taught = learning.criterion.averages(range(16))
    learning.train()
    assert learning.criterion.averages(range(16)).equal(taught)

    criterion = SoftTargetLoss.selc(len(train_set), config.num_labels, burn_in=1)
    new_trainer(criterion=criterion).train()
    assert (criterion.visits == 4).all()


def test_the_readme_trainer(tmp_path):
    data = new_data()
    names = {
        "model": new_model(),
        "args": new_arguments(tmp_path),
        "train_set": data["train_dataset"],
        "collator": data["data_collator"],
    }
    python_blocks("README.md")[1].run(names)
    assert (names["trainer"].criterion.visits == 2).all()


def test_the_page_on_language_models(tmp_path):
    needs("trl")
    from datasets import Dataset
    from trl import SFTConfig

    data = new_data()
    given = {
        "model": new_model(),
        "args": new_arguments(tmp_path),
        "train_set": data["train_dataset"],
        "collator": data["data_collator"],
        "config": new_arguments(tmp_path, SFTConfig, bf16=False),
        "texts": Dataset.from_dict({"text": ["w2 w3 w4", "w5 w6"]}),
        "tokenizer": new_tokenizer(),
    }
    names = run_page("docs/language-models.md", given)
    assert (names["trainer"].criterion.visits == 2).all()
    assert names["sft"].criterion.visits.tolist() == [2] * 5


def test_fine_tuning(run_example, tmp_path):
    start, output = tmp_path / "start", tmp_path / "output"
    new_model("gpt2").save_pretrained(start)
    tokenizer = new_tokenizer()
    tokenizer.pad_token = None  # as in GPT-2
    tokenizer.save_pretrained(start)
    names, printed = run_example("finetune_gpt2.py", "--model", start, "--output", output)
    losses = [float(loss) for loss in printed.splitlines()[-1].split(":")[1].split()]
    assert len(losses) == 4
    assert losses[-1] < losses[0]
    assert (names["trainer"].criterion.visits == 4).all()
    saved = hf.AutoModelForCausalLM.from_pretrained(output)
    assert torch.equal(saved.lm_head.weight, names["trainer"].model.lm_head.weight.cpu())


def test_the_plain_loop(run_example):
    names, printed = run_example("train_language_model.py")
    losses = [float(loss) for loss in re.findall(r"held-out loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 2
    assert (names["criterion"].visits == 8).all()


def test_a_short_text_is_refused(run_example, capsys):
    with pytest.raises(SystemExit):
        run_example("train_language_model.py", "--words", 100)
    assert "need 161 words, got 100" in capsys.readouterr().err
