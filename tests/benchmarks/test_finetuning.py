"""The classifier's fine-tuning studies, on a tiny random model and made-up text."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.integrations.tiny import (  # which skips, where Transformers is absent
    draw_tokens,
    hf,
    new_model,
    new_tokenizer,
)
from tests.support.docs import ROOT

# isort: split
from benchmarks import results
from benchmarks.finetuning import report, studies, tasks, training
from benchmarks.finetuning.__main__ import main
from benchmarks.finetuning.studies import STUDIES, Setting

QUESTIONS = Setting("banking77", samples=40, epochs=3, batch_size=16, learning_rate=0.01)
COMMITTED = ROOT / "benchmarks/finetuning/results"


def sentences(seed, lengths):
    return [" ".join(f"w{n}" for n in tokens) for tokens in draw_tokens(seed, lengths=lengths)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The data set and the model. A question's class is its first word."""
    root = tmp_path_factory.mktemp("finetuning")
    new_model("bert-classes", num_hidden_layers=3).save_pretrained(root / "bert")
    new_tokenizer().save_pretrained(root / "bert")
    (root / "banking77").mkdir()
    for seed, (split, count) in enumerate((("train", 810), ("test", 60))):
        texts = sentences(seed, [2 + n % 5 for n in range(count)])
        rows = ["text,category", *(f"{text},{text.split()[0]}" for text in texts)]
        (root / "banking77" / f"{split}.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def question_task(root):
    return tasks.Banking77(root, root / "bert")


@pytest.mark.parametrize("changes", [{}, {"gamma": 0.5, "draws": 4}])
def test_bfloat16_changes_a_run_only_by_rounding(changes, question_task):
    setting = replace(QUESTIONS, dropout=0.0, **changes)
    rounded, exact = (
        training.run(question_task, setting, bfloat16=bfloat16)["last"]["test"]["loss"]
        for bfloat16 in (True, False)
    )
    assert 0 < abs(rounded - exact) < 0.01


def test_the_classifiers_top_gives_berts_first_position(question_task, root):
    texts = [question["text"] for question in tasks.read_questions(root, "test")]
    inputs = new_tokenizer()(texts, padding=True, return_tensors="pt")
    expected = hf.BertModel.from_pretrained(root / "bert")(**inputs).last_hidden_state[:, 0]
    actual = question_task.top().eval()(question_task.splits(QUESTIONS)["test"])
    torch.testing.assert_close(actual, expected)


def test_only_training_labels_are_flipped(question_task):
    clean, noisy = (question_task.splits(replace(QUESTIONS, flipped=share)) for share in (0, 0.2))
    flips = {name: (clean[name].labels != noisy[name].labels).sum() for name in clean}
    assert flips == {"train": 8, "validation": 0, "test": 0}


@pytest.mark.parametrize("sharpness", [0.3, 1, 4])
def test_the_fitted_temperature_has_the_least_loss(sharpness):
    logits = 2 * torch.randn(500, 7)
    labels = logits.softmax(1).multinomial(1)[:, 0]
    predictions = training.Predictions((sharpness * logits).split(64), labels.split(64))
    temperature = training.fit_temperature(predictions)
    least = min(F.cross_entropy(scale * logits, labels) for scale in torch.linspace(0.5, 2, 301))
    scaled_loss = training.score(predictions, temperature)["scaled_loss"]
    assert scaled_loss == pytest.approx(least.item(), abs=1e-4)


def test_the_best_figures_are_those_of_the_epoch_with_the_least_validation_loss(question_task):
    class ScoredOnValidation:
        top = question_task.top

        def splits(self, setting):
            splits = question_task.splits(setting)
            return {**splits, "test": splits["validation"]}

    setting = replace(QUESTIONS, flipped=1.0, epochs=8)
    result = training.run(ScoredOnValidation(), setting)
    losses = result["validation_loss"]
    assert result["best"]["test"]["loss"] == min(losses) < losses[-1]
    assert result["last"]["test"]["loss"] == losses[-1]
    assert "best" not in training.run(ScoredOnValidation(), setting, loss_to_beat=min(losses))


@pytest.mark.parametrize(("best", "tried"), [(1, [1, 2, 0.5]), (0.25, [1, 2, 0.5, 0.25, 0.125])])
def test_the_search_brackets_the_best_rate_and_then_repeats_it(best, tried):
    start = replace(QUESTIONS, learning_rate=1)
    study = studies.Study({"Method": start}, {"Variant": replace(start, draws=4)}, "Method")
    saved = {}
    while setting := studies.next_run([study], saved):
        saved[setting] = {"validation_loss": [9, abs(math.log(setting.learning_rate / best))]}
    runs = [(setting.learning_rate, setting.seed, setting.draws) for setting in saved]
    repeats = [(best, seed, draws) for seed in range(3) for draws in (None, 4)]
    assert runs == [(rate, 0, None) for rate in tried] + repeats[1:]


def test_the_commands_train_resume_and_report(root, tmp_path, monkeypatch, capsys):
    start = replace(QUESTIONS, epochs=2, gamma=0.5)
    variants = {"Sampled": replace(start, draws=4)}
    study = studies.Study({"Dense": start}, variants, "Dense")
    monkeypatch.setitem(STUDIES, "tiny", study)
    options = ["--data", str(root), "--model", str(root / "bert"), "--results", str(tmp_path)]
    main(["tiny", *options])
    assert len(capsys.readouterr().out.splitlines()) == len(results.read(tmp_path, Setting)) >= 8
    main(["tiny", *options])
    assert not capsys.readouterr().out
    report.main(["--results", str(tmp_path)])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| Sampled")]
    assert len(rows) == 2
    assert rows[1].endswith("| 1 kB | 3 |")  # 24 bytes for each of 40 rows


def test_the_report_refuses_an_empty_folder(tmp_path, capsys):
    with pytest.raises(SystemExit):
        report.main(["--results", str(tmp_path)])
    assert "holds no runs" in capsys.readouterr().err


@pytest.mark.parametrize("name", STUDIES)
def test_the_readme_has_the_tables_of_the_committed_results(name):
    page = (COMMITTED.parent / "README.md").read_text(encoding="utf-8")
    made = report.tables(STUDIES[name], results.read(COMMITTED, Setting))
    assert made["best"] in page
    assert made["last"] in page
