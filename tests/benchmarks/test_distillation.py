"""The benchmark of distillation runs, on a tiny model, and its contenders do the same work."""

import json
import mmap

import pytest
import torch

from tests.integrations.tiny import draw_tokens, new_model, new_tokenizer, offline
from tests.support.libraries import needs

needs("trl")

from benchmarks import distillation  # noqa: E402

SIZES = "--sequences 4 --length 16 --turns 2 --reading-tokens 2048 --memory-tokens 256"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the figures of all the parts that have been saved."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    new_model("gpt2").save_pretrained("model")
    new_tokenizer().save_pretrained("model")
    (tmp_path / "text").write_text(" ".join(f"w{n}" for n in draw_tokens(lengths=[64])[0]))

    def run(parts):
        with offline():
            line = f"text --teacher model --student model --results out {SIZES} --parts {parts}"
            distillation.main(line.split())
        saved = json.loads((tmp_path / "out").read_text())
        return {name: part["figures"] for name, part in saved.items()}

    return run


def test_parts_run_alone_and_add_to_the_results(run, capsys):
    assert list(run("disk")) == ["disk"]
    saved, printed = run("step capture reading"), capsys.readouterr().out
    turns = {name: [len(each) for each in figures.values()] for name, figures in saved.items()}
    assert turns == {"disk": [1] * 3, "capture": [1] * 2, "reading": [2] * 4, "step": [2] * 4}
    assert all(f"| {name} |" in printed for figures in saved.values() for name in figures)
    assert saved["disk"]["Arrow, as by `save_to_disk`"][0] > 4 * distillation.DRAWS


def test_memory_is_measured_at_two_sizes(run, monkeypatch):
    sizes = []

    def in_this_process(job, folders):
        peaks = [job(folder) for folder in folders]
        sizes.append([len(distillation.datasets.load_from_disk(f / "draws")) for f in folders])
        return peaks

    monkeypatch.setattr(distillation, "in_new_processes", in_this_process)
    assert list(run("memory")["memory"]) == ["Capture", "Training"]
    assert sizes == [[2, 20]] * 2


def test_the_contenders_compute_the_losses_that_they_stand_for():
    student, teacher, tokens = new_model("gpt2"), new_model("gpt2", seed=1), torch.arange(2, 14)
    batch = {"input_ids": tokens.view(2, 6), "labels": tokens.view(2, 6)}
    outputs, live = student(**batch), object.__new__(distillation.LiveTeacherTrainer)
    live.teacher = teacher
    chunked = distillation.ChunkedLabelsTrainer.compute_loss(None, student, dict(batch))
    torch.testing.assert_close(chunked, outputs.loss)
    own, target = (each.logits[:, :-1].flatten(0, 1) for each in (outputs, teacher(**batch)))
    soft = torch.nn.functional.cross_entropy(own, target.softmax(1))
    torch.testing.assert_close(live.compute_loss(student, dict(batch)), (outputs.loss + soft) / 2)


def test_a_ratio_is_taken_turn_by_turn():
    lines = distillation.times_table({"Ours": [1, 4, 9], "Theirs": [2, 1, 9]}).splitlines()
    assert lines[2:] == ["| Ours | 4.000 |  |", "| Theirs | 2.000 | 1.00× (0.50 to 4.00) |"]


def test_own_memory_counts_allocations_and_not_mapped_files(tmp_path):
    def now():
        with distillation.own_memory() as samples:
            pass
        return samples[0]

    size = 2**26
    with (tmp_path / "file").open("w+b") as file:
        file.truncate(size)
        before = now()
        with mmap.mmap(file.fileno(), size) as mapped:
            assert not any(mapped[:: mmap.PAGESIZE])
            assert now() - before < 16
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as allocated:
        allocated[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
        assert now() - before > 48
