"""``softtarget capture``: the folder, carrying on, and what it refuses."""

import gzip
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from softtarget_ext._command import main
from tests.integrations.tiny import END, VOCABULARY, hf, new_model, new_tokenizer

from .project import (
    CAPTURE,
    DISTIL,
    LINES,
    configure,
    contents,
    datasets,
    refusal,
    run,
    save_model,
    write_lines,
)

# isort: split
from softtarget_ext._command.folder import Folder

pytestmark = pytest.mark.usefixtures("project")

TEXTS = [{"text": line} for line in LINES]


def interrupt(after):
    """Run the capture until it has written so many files."""
    write, left = Folder.write, iter(range(after))

    def write_or_stop(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        write(*arguments)

    with mock.patch.object(Folder, "write", write_or_stop):
        assert main(CAPTURE) == 130


def test_the_folder_holds_the_tokens_and_the_teachers_draws(capsys):
    configure(hub_token="secret", env={"HF_TOKEN": "secret"}, softtarget={"temperature": 2})
    Path("student/model.safetensors").unlink()
    run(*CAPTURE, "--draws", "200", "--deepspeed", "unread.json", "--fsdp", "true")
    assert "Drawing from the teacher: 100%" in capsys.readouterr().err
    samples = datasets.load_dataset("draws")["train"]
    teacher = hf.AutoModelForCausalLM.from_pretrained("teacher")
    for sample, line in zip(samples, LINES, strict=True):
        assert sample["input_ids"] == [*(int(word[1:]) for word in line.split()), END]
        logits = teacher(torch.tensor([sample["input_ids"]])).logits[0, :-1, :VOCABULARY]
        drawn = torch.tensor(sample["teacher_draws"][1:])
        counts = torch.nn.functional.one_hot(drawn, VOCABULARY).sum(1)
        assert (counts - 200 * (logits / 2).softmax(1)).abs().max() < 2
    assert json.loads(Path("draws/softtarget.json").read_text())["format"] == 1
    for content in contents("draws").values():
        assert b"secret" not in content
        assert str(Path.cwd()).encode() not in content


def test_an_unfinished_folder_is_refused_and_then_carried_on(capsys):
    run(*CAPTURE, "--output", "unbroken")
    interrupt(after=2)
    with pytest.raises(FileNotFoundError):
        datasets.load_dataset("draws")
    with pytest.raises(ValueError, match="not a parquet file"):  # it finds only the manifest
        datasets.load_dataset("parquet", data_dir="draws")
    assert "draws is unfinished" in refusal(capsys, *DISTIL)

    Path("draws/.unfinished/.train-00002.parquet.partial").write_text("cut short")
    Path("teacher").rename("moved")
    run(*CAPTURE, "--teacher", "moved")
    assert "Files written now: 2" in capsys.readouterr().out
    assert contents("draws") == contents("unbroken")


def test_a_damaged_file_is_named_and_then_restored(capsys):
    run(*CAPTURE)
    whole, files = contents("draws"), sorted(Path("draws/data").iterdir())
    shutil.copy(files[0], files[3])
    assert f"{files[3]} is not the file that was captured" in refusal(capsys, *DISTIL)
    files[2].write_bytes(files[2].read_bytes()[:-20])
    assert f"{files[2]} is truncated" in refusal(capsys, *DISTIL)
    files[1].unlink()
    assert f"{files[1]} is missing" in refusal(capsys, *DISTIL)
    with pytest.raises(FileNotFoundError, match=files[1].name):
        datasets.load_dataset("draws")
    run(*CAPTURE)
    assert "Files written now: 3" in capsys.readouterr().out
    assert contents("draws") == whole


def test_a_folder_made_otherwise_is_not_added_to(capsys):
    interrupt(after=1)
    before = contents("draws")
    assert "draws=64 (now 16)" in refusal(capsys, *CAPTURE, "--draws", "16")
    assert "max_length=1024 (now 5)" in refusal(capsys, *CAPTURE, "--max_length", "5")
    Path("text.txt").write_text("\n".join([*LINES[:-1], LINES[-1].replace("w", "w1", 1)]))
    assert "with other data" in refusal(capsys, *CAPTURE)
    save_model("teacher", seed=2, vocab_size=32)
    assert "with another teacher" in refusal(capsys, *CAPTURE)
    assert contents("draws") == before


def test_the_users_files_are_left_alone(capsys):
    before = contents("teacher")
    assert "teacher holds other files" in refusal(capsys, *CAPTURE, "--output", "teacher")
    assert "text.txt is a file" in refusal(capsys, *CAPTURE, "--output", "text.txt")
    assert contents("teacher") == before
    write_lines("texts/a.jsonl", TEXTS)
    inside = "--dataset_name", "texts", "--output", "texts/draws"
    assert "must be outside texts" in refusal(capsys, *CAPTURE, *inside)


def test_two_captures_cannot_share_a_folder(capsys):
    with Folder("draws").locked():
        assert "another `softtarget capture` is writing" in refusal(capsys, *CAPTURE)


def test_a_later_format_is_refused(capsys):
    write_lines("draws/softtarget.json", [{"format": 2}])
    assert "has format 2, and this release reads 1" in refusal(capsys, *DISTIL)


def test_a_wrong_teacher_is_refused(capsys):
    file = Path("teacher/tokenizer.json")
    file.write_text(file.read_text().replace('"w5"', '"five"'))
    assert "5 is 'five' for the teacher, and 'w5' for the student" in refusal(capsys, *CAPTURE)
    save_model("teacher", name="llama-classes")
    assert "it lacks lm_head.weight" in refusal(capsys, *CAPTURE)
    new_model("gpt2").save_pretrained("bare")
    assert "bare has no tokeniser" in refusal(capsys, *CAPTURE, "--teacher", "bare")
    assert not Path("draws").exists()


def test_a_token_that_only_the_student_has_is_refused_if_the_data_has_it(capsys):
    tokenizer = new_tokenizer()
    tokenizer.add_tokens(["new"])
    save_model("student", tokenizer, vocab_size=VOCABULARY + 1)
    run(*CAPTURE, "--output", "without")
    Path("text.txt").write_text("w4 new w5")
    assert "the data has token 24 ('new')" in refusal(capsys, *CAPTURE)


def test_options_that_sft_would_refuse_are_refused_first(capsys):
    configure(softtarget={"temperature": 2})
    assert "--temperature is 3.0, but" in refusal(capsys, *CAPTURE, "--temperature", "3")
    assert "gamma" in refusal(capsys, *CAPTURE, "--softtarget", "gamma: 2")
    assert "'burn_in'" in refusal(capsys, *CAPTURE, "--softtarget", "burn_in: 2")


def test_a_stream_is_read_only_as_far_as_needed():
    write_lines("texts/1.jsonl", TEXTS * 30)
    Path("texts/2.jsonl").write_text("not JSON")
    run(*CAPTURE, "--dataset_name", "texts", "--dataset_streaming", "--max_samples", "7")
    assert len(datasets.load_dataset("draws")["train"]) == 7


def test_files_as_people_bring_them_give_the_same_folder():
    def from_windows(path, lines):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(("\r\n\r\n".join(lines) + "\r\n \r\n").encode("utf-8-sig"))
        return path

    from_windows("texts [2]/a.txt", LINES[:4])
    from_windows("texts [2]/b.txt", LINES[4:])
    shutil.copytree("texts [2]", "texts")
    datasets.Dataset.from_list(TEXTS).to_parquet("text.parquet")
    Path("text.txt.gz").write_bytes(gzip.compress(Path("text.txt").read_bytes()))
    odd = from_windows("é [1] #50% *?.v2.TXT", LINES)
    cases = [
        {"dataset_name": odd},
        {"dataset_name": odd, "dataset_streaming": True},
        {"dataset_name": "texts"},
        {"dataset_name": "texts [2]"},
        {"dataset_name": from_windows("text.jsonl", map(json.dumps, TEXTS))},
        {"dataset_name": "text.parquet"},
        {"dataset_name": "text.txt.gz"},
        {"dataset_name": None, "datasets": [{"path": "text", "data_files": [odd]}]},
    ]
    run(*CAPTURE)
    for number, settings in enumerate(cases):
        configure(**settings)
        run(*CAPTURE, "--output", f"draws{number}")
        assert contents(f"draws{number}") == contents("draws"), settings
