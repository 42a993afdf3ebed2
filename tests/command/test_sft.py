"""``softtarget sft`` against ``trl sft``, on raw data and on a captured folder."""

import re
from pathlib import Path

import pytest
import torch

from softtarget_ext import DistillationLoss
from tests.integrations.tiny import VOCABULARY, hf, new_tokenizer

from .project import (
    CAPTURE,
    CHAT_TEMPLATE,
    CHATS,
    DISTIL,
    LINES,
    PAIRS,
    configure,
    datasets,
    refusal,
    run,
    save_model,
    weights,
    write_lines,
)

# isort: split
from trl.scripts import sft as trl_sft

EVALUATED = {"eval_strategy": "epoch"}
MIXTURE = {
    "dataset_name": None,
    "datasets": [
        {"path": "json", "data_files": "texts/train.jsonl", "fraction": 2},
        {"path": "json", "data_files": "texts/test.jsonl", "fraction": 1},
    ],
    "test_split_size": 0.3,
}
CASES = {
    "chats": {"dataset_name": "chats", "assistant_only_loss": True, "packing": True} | EVALUATED,
    "mixture": MIXTURE | EVALUATED | {"max_length": 6, "eval_packing": True},
    "completions": {"dataset_name": "pairs", "max_length": 8} | EVALUATED,
    "padding-free": {"dataset_name": "pairs", "max_length": None, "padding_free": True},
}
MORE_CASES = {
    "whole-pairs": {"dataset_name": "pairs", "completion_only_loss": False},
    "wrapped": {"packing": True, "packing_strategy": "wrapped", "shuffle_dataset": True},
    "split": {"packing": True, "packing_strategy": "bfd_split", "max_length": 5},
    "unpacked-evaluation": {"packing": True, "eval_packing": False} | EVALUATED,
    "other-splits": {"dataset_train_split": "test", "dataset_test_split": "train"} | EVALUATED,
    "stream": {"dataset_streaming": True, "max_steps": 3, "packing": True} | EVALUATED,
    "lora": {"use_peft": True, "lora_r": 2, "lora_dropout": 0.0, "lora_target_modules": ["q_proj"]},
    "template-file": {"dataset_name": "chats", "chat_template_path": "other.jinja"},
    "cloned-template": {"dataset_name": "chats", "chat_template_path": "teacher"},
    "eos": {"eos_token": "<pad>"},
}


@pytest.fixture(autouse=True)
def folders(project):
    texts = [{"text": line} for line in LINES]
    for name, samples in {"texts": texts, "pairs": PAIRS, "chats": CHATS}.items():
        write_lines(f"{name}/train.jsonl", samples[:8])
        write_lines(f"{name}/test.jsonl", samples[8:])
    Path("other.jinja").write_text(CHAT_TEMPLATE.replace("w2", "w2 w2"))


def run_trl():
    flags = ["--config", "run.yaml", "--output_dir", "stock"]
    arguments = trl_sft.make_parser().parse_args_and_config(flags)
    hf.set_seed(arguments[1].seed)  # TRL holds out a mixture's samples with no seed
    trl_sft.main(*arguments)


def evaluation_losses(capsys):
    return [float(loss) for loss in re.findall(r"'eval_loss': '?([\d.]+)", capsys.readouterr().out)]


@pytest.mark.parametrize(
    "settings",
    [pytest.param(case, id=name) for name, case in CASES.items()]
    + [pytest.param(case, id=name, marks=pytest.mark.sweep) for name, case in MORE_CASES.items()],
)
def test_a_folder_with_gamma_0_trains_as_trl_does_on_its_source(capsys, settings):
    configure(**{"dataset_name": "texts", "max_length": 16} | settings)
    run_trl()
    expected = evaluation_losses(capsys)
    assert bool(expected) == ("eval_strategy" in settings)
    run(*CAPTURE)
    assert list(datasets.load_dataset("draws")) == ["train", "test"][: 1 + bool(expected)]
    run(*DISTIL, "--softtarget", "{gamma: 0}")
    torch.testing.assert_close(weights("trained"), weights("stock"))
    assert evaluation_losses(capsys) == pytest.approx(expected, rel=1e-3)  # as printed
    for file in Path("stock").glob("generation_config.json"):
        assert Path("trained", file.name).read_text() == file.read_text()


def test_a_step_descends_the_distillation_loss():
    options = {"gamma": 0.8, "temperature": 2.0}
    configure(softtarget=options, per_device_train_batch_size=len(LINES), max_grad_norm=0)
    save_model("student", vocab_size=VOCABULARY + 16)  # wider than the teacher
    run(*CAPTURE, "--output", "draws [é]")
    run(*DISTIL, "--dataset_name", "draws [é]")

    Path("draws [é]").rename("draws")
    student, rows = hf.AutoModelForCausalLM.from_pretrained("student"), []
    for sample in datasets.load_dataset("draws")["train"]:
        tokens = torch.tensor(sample["input_ids"])
        drawn = torch.tensor(sample["teacher_draws"][1:])
        rows.append((student(tokens[None]).logits[0, :-1], tokens[1:], drawn))
    DistillationLoss(**options)(*map(torch.cat, zip(*rows, strict=True))).backward()
    torch.optim.SGD(student.parameters(), lr=0.05).step()
    torch.testing.assert_close(weights("trained"), dict(student.state_dict()))


def test_raw_data_trains_with_the_table():
    configure(dataset_name="texts", num_train_epochs=2)
    run_trl()
    run("sft", "--config=run.yaml", "--softtarget", "{gamma: 0}")
    torch.testing.assert_close(weights("trained"), weights("stock"))
    run("sft", "--config=run.yaml")
    assert not torch.allclose(*(weights(name)["lm_head.weight"] for name in ("trained", "stock")))


def test_resuming():
    configure(save_strategy="steps", save_steps=2)
    run(*CAPTURE)
    run(*DISTIL)
    Path("student/model.safetensors").write_bytes(Path("trained/model.safetensors").read_bytes())
    run(*DISTIL, "--output_dir", "resumed", "--resume_from_checkpoint", "trained/checkpoint-2")
    torch.testing.assert_close(weights("resumed"), weights("trained"), rtol=0, atol=0)


def test_a_run_that_does_not_fit_the_folder_is_refused(capsys):
    run(*CAPTURE)
    assert "max_length=1024, and this run has 4" in refusal(capsys, *DISTIL, "--max_length", "4")
    assert "no evaluation split" in refusal(capsys, *DISTIL, "--eval_strategy", "epoch")
    assert "end in '<end>'" in refusal(capsys, *DISTIL, "--eos_token", "<pad>")
    file = Path("student/tokenizer.json")
    file.write_text(file.read_text().replace('"w5"', '"five"'))
    assert "numbers the tokens otherwise" in refusal(capsys, *DISTIL)
    assert "whole and as dataset_name" in refusal(capsys, *DISTIL, "--dataset_name", "draws/data")
    configure(dataset_name=None, datasets=[{"path": "draws"}])
    assert "whole and as dataset_name" in refusal(capsys, "sft", "--config", "run.yaml")


def test_a_student_of_conversations_needs_their_template_and_stops_after_its_turn(capsys):
    configure(dataset_name="chats")
    run(*CAPTURE)
    run_trl()
    tokenizer = new_tokenizer()
    tokenizer.chat_template = Path("other.jinja").read_text()
    save_model("student", tokenizer)
    assert "another chat template" in refusal(capsys, *DISTIL)
    Path("captured.jinja").write_text(CHAT_TEMPLATE)
    run(*DISTIL, "--chat_template_path", "captured.jinja")
    ours, trls = (hf.GenerationConfig.from_pretrained(name) for name in ("trained", "stock"))
    assert ours.eos_token_id == trls.eos_token_id  # which in recent TRL has the end of a turn
