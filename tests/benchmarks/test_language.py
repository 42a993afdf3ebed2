"""The language-model studies, on a tiny random model and made-up text."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from tests.integrations.tiny import (  # which skips, where Transformers is absent
    SoftTargetTrainer,
    draw_tokens,
    hf,
    new_arguments,
    new_model,
    new_tokenizer,
)
from tests.support.docs import ROOT
from tests.support.libraries import needs

needs("peft")

from benchmarks.language import distillation, finetuning, search, text  # noqa: E402
from benchmarks.language.__main__ import STUDIES, main  # noqa: E402

FOLDER = ROOT / "benchmarks/language"
TUNED = finetuning.Setting(0.01, epochs=3, dropout=0.0, draws=None)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("language")
    new_model("gpt2", n_layer=2).save_pretrained(root / "gpt2")
    new_tokenizer().save_pretrained(root / "gpt2")
    valid, test, other = (
        " ".join(f"w{n}" for n in tokens) for tokens in draw_tokens(lengths=[800, 300, 70])
    )
    files = {"wikitext-2/valid.txt": valid, "wikitext-2/test.txt": test}
    for name, content in (files | {"banking77/test.csv": f"text\n{other}"}).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(content)
    return root


@pytest.fixture(autouse=True)
def tiny_sizes(monkeypatch):
    monkeypatch.setitem(finetuning.SEQUENCES, "train", finetuning.BATCH_SIZE)
    monkeypatch.setattr(distillation, "WIDTH", 8)
    monkeypatch.setattr("benchmarks.language.__main__._TIMED_STEPS", 2)


@pytest.fixture
def tuning(root):
    return finetuning.Task(root, root / "gpt2")


@pytest.mark.parametrize(
    "changes", [{}, {"gamma": 0.5}, {"label_smoothing": 0.1}, {"weight_decay": 3.0}]
)
def test_fine_tuning_ends_where_the_trainer_does_on_the_whole_model(
    changes, tuning, root, tmp_path
):
    setting, corpus = replace(TUNED, **changes), text.Corpus(root, root / "gpt2")
    inputs = corpus.sample("train", finetuning.BATCH_SIZE).inputs.tolist()
    train = [tokens for tokens in corpus.sequences["train"] if tokens[:-1].tolist() in inputs]
    model = hf.GPT2LMHeadModel.from_pretrained(root / "gpt2").requires_grad_(False)
    for module in (model.transformer.h[-1], model.transformer.ln_f):
        module.requires_grad_()
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "max_grad_norm": 1}
    SoftTargetTrainer(
        model,
        new_arguments(tmp_path, num_train_epochs=3, weight_decay=setting.weight_decay, **options),
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in train],
        softtarget={"gamma": setting.gamma, "label_smoothing": setting.label_smoothing},
    ).train()
    tokens = corpus.sequences["validation"]
    expected = model.eval()(tokens, labels=tokens).loss.item()
    assert tuning.run(setting)["validation_loss"][-1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_interpolation_ends_at_the_base_and_leaves_the_run_as_it_was(lora_rank, tuning):
    def losses(**changes):
        return tuning.run(replace(TUNED, lora_rank=lora_rank, **changes))["validation_loss"]

    trained, base = losses(), losses(epochs=0)
    assert losses(interpolation=1.0) == pytest.approx(3 * base)
    # An epoch of one step has four equal checkpoints.
    assert losses(averaged=4) == pytest.approx(trained)
    assert losses(averaged=8)[1] != pytest.approx(trained[1])
    assert losses() == trained


def test_a_batchs_places_find_its_targets(root, monkeypatch):
    monkeypatch.setattr(text, "CLASSES", 10)
    train = text.Corpus(root, root / "gpt2").sample("train", 7)
    assert 0 < len(train.targets) < train.labels.numel()
    batches = list(train.shuffled(3, torch.Generator().manual_seed(0)))
    assert all(torch.equal(train.targets[places], batch.targets) for batch, places in batches)
    every_place = torch.cat([places for _, places in batches])
    assert sorted(every_place.tolist()) == list(range(len(train.targets)))


def test_wikitext_becomes_prose():
    raw = ' = Title = \n \n A " well @-@ fed " <unk> cat ( 1 @.@ 5 kg ) , Bo \'s . \n Yes .'
    assert text.as_prose(raw) == '\nA "well-fed" cat (1.5 kg), Bo\'s.\nYes.'


@pytest.mark.parametrize("has_rest", [False, True])
def test_the_top_classes_loss_is_a_cross_entropy(has_rest):
    student, teacher = torch.randn(2, 5, 9).softmax(2)
    values, classes = teacher.topk(3)
    if has_rest:
        p, q = (torch.cat([x, 1 - x.sum(1, True)], 1) for x in (values, student.gather(1, classes)))
    else:
        p, q = torch.zeros(5, 9).scatter(1, classes, values / values.sum(1, True)), student
    actual = distillation.top_loss(student.log(), classes, values, has_rest)
    torch.testing.assert_close(actual, F.cross_entropy(q.log(), p, reduction="none"))


def test_many_draws_teach_as_the_teacher_does(root, tmp_path):
    task = distillation.Task(root, root / "gpt2", tmp_path / "teacher.pt")
    live, drawn, alone = (
        task.run(distillation.Setting(target, 0.02, 1.0, draws=draws, tested=True))["test"]
        for target, draws in (("teacher", 0), ("draws", 256), ("labels", 0))
    )
    gaps = [abs(figures["divergence"] - live["divergence"]) for figures in (drawn, alone)]
    assert gaps[0] < 0.1 * gaps[1]


@dataclass(frozen=True)
class Point:
    x: int = 0
    y: int = 0
    seed: int = 0
    tested: bool = False

    dataset = "points"


@pytest.mark.parametrize(
    ("least", "chosen", "tried", "open_sides"),
    [((0, 0), (0, 0), 5, ""), ((1, 0), (1, 0), 5, ""), ((20, 0), (7, 0), search.BUDGET, "x, y")],
)
def test_the_search_brackets_its_choice_or_says_so(least, chosen, tried, open_sides, tmp_path):
    def run(point):
        assert (point.seed, point.tested) == (0, False)
        return {"validation_loss": [99, abs(point.x - least[0]) + abs(point.y - least[1])]}

    grids = dict.fromkeys("xy", range(-30, 30))
    choice = search.search(search.Runs(tmp_path, Point, run), Point(), grids)
    assert choice.setting == Point(*chosen)
    assert (len(choice.losses), choice.open_sides()) == (tried, open_sides)
    assert search.search(search.Runs(tmp_path, Point, None), Point(), grids) == choice


@pytest.mark.sweep
@pytest.mark.parametrize("study", STUDIES)
def test_a_study_runs_and_then_reports_without_its_data(study, root, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(search, "BUDGET", 2)
    monkeypatch.setattr(search, "SEEDS", range(2))
    options = [study, "--results", str(tmp_path), "--plots", str(tmp_path)]
    main([*options, "--data", str(root), "--model", str(root / "gpt2")])
    progress, heading, tables = capsys.readouterr().out.partition("## ")
    assert progress
    assert (tmp_path / f"{study}.png").exists()
    main([*options, "--data", str(tmp_path / "absent")])
    assert capsys.readouterr().out == heading + tables


@pytest.mark.parametrize("study", STUDIES)
def test_the_readme_has_the_tables_of_the_committed_runs(study, tmp_path, capsys):
    absent = str(tmp_path / "absent")
    main([study, "--results", str(FOLDER / "results"), "--plots", str(tmp_path), "--model", absent])
    _, *tables = capsys.readouterr().out.strip().split("\n\n")
    page = (FOLDER / "README.md").read_text(encoding="utf-8")
    assert tables
    assert [table for table in tables if table not in page] == []
