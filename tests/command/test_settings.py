"""The command's flags and file, and what it says of a mistake in them."""

import os
import re
import sys
from pathlib import Path

import pytest

from softtarget_ext._command import main

from .project import CAPTURE, configure, refusal

# isort: split
from softtarget_ext._command.config import parse, read_file

pytestmark = pytest.mark.usefixtures("project")

SFT = "sft", "--config", "run.yaml"


@pytest.fixture
def without_the_extra(monkeypatch):
    for library in ("trl", "peft"):
        monkeypatch.setitem(sys.modules, library, None)


@pytest.mark.usefixtures("without_the_extra")
@pytest.mark.parametrize("command", [SFT, CAPTURE])
def test_a_missing_extra_is_one_line_and_help_needs_none(capsys, command):
    assert refusal(capsys, *command) == (
        'this needs peft, trl: run pip install ".[trl]" in a clone of the project\n'
    )
    with pytest.raises(SystemExit, match="0"):
        main([command[0], "--help"])
    assert "--config FILE" in capsys.readouterr().out


def test_check_takes_no_flag(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--config", "run.yaml"])
    assert "unrecognized arguments" in capsys.readouterr().err


def test_flags_override_the_file():
    configure(softtarget={"gamma": 0.1, "label_smoothing": "2e-1"}, max_length=9, seed=3)
    config = parse(read_file("run.yaml"), ["--max-length=7"], '{"gamma": 0.9}')
    assert (config.training.max_length, config.training.seed) == (7, 3)
    assert config.softtarget == {"gamma": 0.9, "label_smoothing": 0.2}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(encoding):
    Path("windows.yaml").write_bytes("run_name: é\r\n\r\nseed: 3\r\n".encode(encoding))
    assert read_file("windows.yaml") == {"run_name": "é", "seed": 3}


def test_the_environment_is_set(capsys):
    os.environ.pop("HF_HUB_DISABLE_TELEMETRY", None)
    configure(env={"SOFTTARGET_TEST": 1}, dataset_name=None)
    assert "must name the data" in refusal(capsys, *SFT)
    assert os.environ["SOFTTARGET_TEST"] == os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({"max_lenght": 8}, "", "unknown setting 'max_lenght': did you mean 'max_length'?"),
        ({}, "--learning_rat 1", "did you mean 'learning_rate'?"),
        ({"hub_tokn": "secret"}, "", "did you mean 'hub_token'?"),
        ({"softtarget": {"gama": 1}}, "", "option 'gama': did you mean 'gamma'?"),
        ({}, "--softtarget gamma=1", "--softtarget must be a mapping"),
        ({"datasets": [{"paht": "text.txt"}]}, "", "did you mean 'path'?"),
        ({"datasets": "text.txt"}, "", "datasets must be a list"),
        ({"num_processes": 2}, "", "torchrun"),
        ({"teacher": "teacher"}, "", "`softtarget capture --teacher`"),
        ({}, "--max_length long", "--max_length.* invalid int value: 'long'"),
        ({}, "--packing true stray", "unknown setting 'stray'"),
        ({"model_name_or_path": None}, "", "model_name_or_path must name"),
        ({"dataset_name": "data/lost.jsonl"}, "", "no file or folder data/lost.jsonl"),
        ({"dataset_name": "run.yaml"}, "", "cannot tell the format of run.yaml"),
        ({"datasets": [{"path": "text.txt"}]}, "--dataset_name drawz", "drawz is not a folder"),
        ({"dataset_text_field": "body"}, "", r"columns \['text'\], and needs 'body'"),
        ({"eval_strategy": "epoch"}, "", r"no split 'test', only \['train'\]"),
    ],
)
def test_a_mistake_is_named(capsys, settings, flags, message):
    configure(**settings)
    printed = refusal(capsys, *SFT, *flags.split())
    assert re.search(message, printed)
    assert "secret" not in printed


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.yaml", b"seed: [1\nbf16: no\n", "(?s)run.yaml is not valid YAML.*line 1"),
        ("run.yaml", b"- seed\n", "run.yaml must be a mapping"),
        ("text.txt", b"\n \n", "has no samples"),
        ("text.txt", b"", "text.txt has no samples"),
        ("text.jsonl", b"", "text.jsonl has no samples"),
        ("text.txt", b"caf\xe9\n", "text.txt.*can't decode byte 0xe9"),
        ("text.jsonl", b'{"text": "w2"}\n{"txt": "w3"}\n', "sample 2 .* has no 'text'"),
        ("text.jsonl", b'{"text": "w2"}\n{"text": "w3\n', "text.jsonl.*JSON"),
        ("text.jsonl", b'{"text": 42}\n', "must be text, but reads as 42"),
        ("text.parquet", b"PAR1 cut short", "text.parquet.*Parquet"),
    ],
)
def test_a_wrong_file_is_named(capsys, name, content, message):
    configure(dataset_name=name)
    Path(name).write_bytes(content)
    assert re.search(message, refusal(capsys, *SFT))
