"""A user's folder, with a tiny student, a teacher and some data, in which the command runs."""

import contextlib
import gc
import json
import os
from pathlib import Path
from shlex import split
from unittest import mock

import yaml

from softtarget_ext._command import main
from tests.integrations.tiny import draw_tokens, new_model, new_tokenizer, offline
from tests.support.libraries import needs

needs("trl")

import datasets  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

LINES = [" ".join(f"w{token}" for token in tokens) for tokens in draw_tokens(low=4)]
PAIRS = [{"prompt": f"{line} ", "completion": LINES[n - 1]} for n, line in enumerate(LINES)]
CHATS = [
    {
        "messages": [
            {"role": "user", "content": pair["prompt"]},
            {"role": "assistant", "content": pair["completion"]},
        ]
    }
    for pair in PAIRS
]
# A turn ends in <pad>, at which the student does not yet stop.
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}w2 {{ message.content }}<pad>"
    "{% else %}w3 {% generation %}{{ message.content }}<pad>{% endgeneration %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}w3 {% endif %}"
)
SETTINGS = {
    "model_name_or_path": "student",
    "dataset_name": "text.txt",
    "output_dir": "trained",
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "optim": "sgd",  # whose step, unlike Adam's, shows the scale of the loss
    "learning_rate": 0.05,
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}
CAPTURE = split("capture --config run.yaml --teacher teacher --output draws --tokens_per_file 20")
DISTIL = split("sft --config run.yaml --dataset_name draws")


def enter(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@contextlib.contextmanager
def new_project(folder, monkeypatch):
    enter(folder, monkeypatch)
    save_model("student")
    save_model("teacher", seed=1, vocab_size=32)  # padded
    Path("text.txt").write_text("\n".join(LINES) + "\n")
    configure()
    gc.freeze()  # each train() collects garbage, which takes longer than a tiny model's run
    with offline(), mock.patch.dict(os.environ):
        yield
    gc.unfreeze()


def save_model(folder, tokenizer=None, name="llama", **options):
    tokenizer = tokenizer or new_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template or CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    new_model(name, **options).save_pretrained(folder)


def write_lines(path, samples):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(sample) + "\n" for sample in samples))


def configure(**settings):
    Path("run.yaml").write_text(yaml.safe_dump(SETTINGS | settings))


def run(*arguments):
    assert main([*arguments, "--traceback"]) == 0


def refusal(capsys, *arguments):
    """The message of a command that must fail."""
    capsys.readouterr()
    assert main(arguments) == 1
    printed = capsys.readouterr().err
    assert "Traceback" not in printed
    return printed.split(f"softtarget {arguments[0]}: error: ")[1]


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and file.suffix != ".lock")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)
