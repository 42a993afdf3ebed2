"""The paper's experiments, on data sets of a few images."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.image import imread
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import nn

from benchmarks import results
from benchmarks.paper import report, training
from benchmarks.paper.__main__ import main
from benchmarks.paper.experiments import EXPERIMENTS, Setting
from benchmarks.paper.models import build_model
from benchmarks.paper.training import Data, Execution, Run, Split, auroc, measure
from examples import suspect_labels
from tests.manual.test_demo import write_mnist_files
from tests.support.docs import ROOT

CPU = torch.device("cpu")
TINY = Setting(depth=1, width=32, epochs=6, batch_size=20)


def stripes(count):
    """Noisy images in which a bright row gives the class away."""
    labels = torch.arange(count) % 10
    images = torch.randint(30, (count, 28, 28, 1), dtype=torch.uint8)
    images[torch.arange(count), 2 * labels] = 255
    return Split(images, labels)


def write_image_folders(root, size):
    for split in ("train", "test"):
        for label in range(10):
            (root / split / str(label)).mkdir(parents=True)
            image = Image.fromarray(np.full((size, size, 3), 20 * label, np.uint8))
            image.save(root / split / str(label) / "only.png")


def train(*settings, device=CPU):
    train_split = Split(*(column.to(device) for column in stripes(120)))
    dataset = Data(train_split, train_split.select(slice(50)))
    runs = [Run(setting, dataset, Execution(device)) for setting in settings]
    steps = list(training.interleave([run.steps() for run in runs], device))
    assert len(steps) == sum(map(len, runs))
    return runs


@pytest.mark.parametrize(
    ("setting", "image", "weights"),
    [
        (Setting(), (1, 28, 28), 784 * 256 + 2 * 256**2 + 2560),
        (Setting(depth=7), (1, 28, 28), 784 * 256 + 6 * 256**2 + 2560),
        (
            Setting("cifar10"),
            (3, 32, 32),
            9 * (3 * 64 + 64 * 64 + 64 * 128 + 128 * 128 + 128 * 256) + 4 * 256**2 + 2560,
        ),
        (
            Setting("svhn", width=64),
            (3, 32, 32),
            49 * 3 * 64
            + (64 + 32 + 32) * 16 + 3 * (9 * 16 + 32) * 16 + 64 * 32
            + (32 + 64 + 64) * 32 + 3 * (9 * 32 + 64) * 32 + 32 * 64
            + 640,
        ),
    ],
)  # fmt: skip
@pytest.mark.parametrize("batch_norm", [False, True])
def test_models_have_the_papers_layers(setting, image, weights, batch_norm):
    model = build_model(replace(setting, batch_norm=batch_norm))
    logits = model(torch.rand(2, *image))
    assert logits.shape == (2, 10)
    assert sum(p.numel() for p in model.parameters() if p.dim() > 1) == weights
    has_norm = any(isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d) for m in model.modules())
    assert has_norm == batch_norm
    logits.sum().backward()
    assert all(p.grad is not None for p in model.parameters())


def test_the_cifar_network_pools_a_6_by_6_map():
    assert build_model(Setting("cifar10"))[:-5](torch.rand(1, 3, 32, 32)).shape == (1, 256, 6, 6)


def test_the_perceptrons_dropout_drops_its_share_in_training_only():
    dropout, ones = build_model(Setting(dropout=0.2))[2], torch.ones(100_000)
    assert dropout(ones).unique().tolist() == [0, 1.25]
    assert dropout(ones).mean() == pytest.approx(1, abs=0.01)
    assert torch.equal(dropout.eval()(ones), ones)


def test_metrics():
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [1.0, 0.0]])
    loss = -np.log([0.9, 0.1, 0.7, 1]).mean()
    calibration_error = (abs(1.8 - 1) + abs(0.7 - 1) + 0) / 4
    figures = measure(probabilities.log(), torch.tensor([0, 1, 1, 0]))
    assert figures.tolist() == pytest.approx([loss, 0.75, calibration_error])


def test_auroc_with_ties_is_scikit_learns():
    scores, is_wrong = torch.randint(5, (200,)).float(), torch.rand(200) < 0.3
    assert auroc(scores, is_wrong) == pytest.approx(roc_auc_score(is_wrong, -scores))


def test_the_mean_of_a_class_without_rows_is_zero():
    rows = torch.tensor([[1.0, 0.0], [0.2, 0.8], [0.0, 1.0]])
    means = training.mean_by_class(rows, torch.tensor([2, 0, 2]))
    torch.testing.assert_close(means, torch.tensor([[0.2, 0.8], [0, 0], [0.5, 0.5], *[[0, 0]] * 7]))


def test_flipping_changes_exactly_its_share():
    labels = torch.zeros(1000, dtype=torch.int64)
    flipped = training.flip_labels(labels, 0.4, torch.Generator().manual_seed(0))
    assert (flipped != labels).sum() == 400
    assert flipped.unique().tolist() == list(range(10))


@pytest.mark.parametrize(("name", "size", "channels"), [("mnist", 28, 1), ("cifar10", 32, 3)])
def test_image_folders_keep_each_image_with_its_label(name, size, channels, tmp_path):
    write_image_folders(tmp_path, size)
    for images, labels in training.load_data(name, tmp_path, CPU):
        assert training.to_inputs(images).shape == (10, channels, size, size)
        torch.testing.assert_close(training.to_inputs(images).mean((1, 2, 3)), 20 * labels / 255)


@pytest.mark.parametrize("method", ["single-pass", "algorithm-1", "selc", "self-adaptive"])
def test_a_method_is_plain_training_until_burn_in_ends_and_then_learns_otherwise(method):
    plain, soft = (run.result()["test"] for run in train(TINY, replace(TINY, method=method)))
    assert soft["loss"][:2] == pytest.approx(plain["loss"][:2], rel=1e-4)
    assert plain["loss"][-1] * 1.001 < soft["loss"][-1] < soft["loss"][2]


def test_algorithm_1_averages_the_predictions_after_epochs_2_and_4():
    setting = replace(TINY, method="algorithm-1")
    early, middle, full = train(*(replace(setting, epochs=epochs) for epochs in (2, 4, 6)))
    first, second = (run._predict(run._train).softmax(1) for run in (early, middle))
    torch.testing.assert_close(full.criterion.ema, 0.7 * first + 0.3 * second)


def test_ps_kd_ends_at_its_final_gamma():
    (run,) = train(replace(TINY, method="ps-kd"))
    assert run.criterion.gamma == pytest.approx(0.8)


@pytest.mark.parametrize(
    "control",
    [{"loss_scale": 0.5}, {"label_smoothing": 0.1}, {"weight_decay": 0.1}, {"epsilon": 1e-10}],
)
@pytest.mark.parametrize("method", ["plain", "single-pass"])
def test_a_control_slows_the_fit(control, method):
    setting = replace(TINY, method=method)
    free, held = (run.result()["test"] for run in train(setting, replace(setting, **control)))
    assert held["loss"][-1] > free["loss"][-1]


def test_a_run_ends_with_the_first_epoch_that_reaches_its_goal():
    data = Data(stripes(120), stripes(50))

    def accuracies(goal):
        run = Run(replace(TINY, goal=goal), data, Execution(CPU))
        list(run.steps())
        return run.result()["test"]["accuracy"]

    whole = accuracies(None)
    assert max(whole[:2]) < whole[2]
    assert accuracies(whole[2]) == whole[:3]


def test_the_report_names_two_classes_that_look_the_same():
    images, labels = stripes(120)
    images[labels == 9] = images[labels == 4]
    setting = replace(TINY, method="single-pass", epsilon=1e-4, burn_in=4)
    run = Run(setting, Data(Split(images, labels), Split(images, labels)), Execution(CPU))
    list(run.steps())
    (table,) = report.tables("plateau", {"Merged": {**run.result(), "device": "CPU"}})
    assert "| Merged | No | 90.00% | 4–9 0.50 | 4–9 0." in table


def test_validation_images_are_not_trained_on():
    (run,) = train(replace(TINY, method="single-pass", held_out=1 / 6))
    assert run.criterion.visits.tolist() == [TINY.epochs] * 100
    validation = run._scored["validation"]
    assert torch.cdist(*(s.images.flatten(1).float() for s in (validation, run._train))).min() > 50
    loss = F.cross_entropy(run._predict(validation), validation.labels)
    assert run.result()["validation"]["loss"][-1] == pytest.approx(loss.item())


def test_the_table_finds_flipped_labels():
    (run,) = train(replace(TINY, method="single-pass", flipped=0.2, epochs=20))
    assert run.result()["auroc"] > 0.9


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(ValueError, match="a batch of 128 exceeds the 120 training images"):
        train(Setting())


def test_a_graphed_step_takes_each_batch_once(monkeypatch):
    class Graph:  # as CUDA's: a capture runs nothing, and a replay reads the captured tensor
        is_capturing = False

        @contextlib.contextmanager
        def capture(self, stream):
            self.is_capturing = True
            yield
            self.is_capturing = False

        def replay(self):
            taken.append(self.index.item())

    def step(index):
        graph.index = index
        if not graph.is_capturing:
            graph.replay()

    graph, taken, batches = Graph(), [], torch.arange(8)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", Graph.capture)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    graphed = training.GraphedStep(step)
    for index in batches:
        graphed(index)
    assert taken == batches.tolist() == list(range(8))


@pytest.mark.gpu
def test_graphs_on_several_streams_train_as_eager_steps_do(monkeypatch):
    settings = [replace(TINY, method=m) for m in ("plain", "single-pass", "algorithm-1", "ps-kd")]
    losses = []
    for wrapper in (training.GraphedStep, lambda step: step):
        monkeypatch.setattr(training, "GraphedStep", wrapper)
        torch.manual_seed(0)
        runs = train(*settings, device=torch.device("cuda"))
        losses.append(torch.tensor([run.result()["test"]["loss"] for run in runs]))
    torch.testing.assert_close(*losses)


def test_the_command_saves_each_run_and_resumes(tmp_path, capsys):
    write_mnist_files(tmp_path, 40)
    options = ["--data", str(tmp_path), "--results", str(tmp_path / "new"), "--device", "cpu"]
    options += ["--max-epochs", "1", "--batch-size", "20", "--together", "4"]
    main(["controls", *options])
    main(["controls", "table1-3x256", *options])
    assert "4 of 11 runs to do" in capsys.readouterr().out
    wanted = [*EXPERIMENTS["controls"].values(), *EXPERIMENTS["table1-3x256"].values()]
    saved = results.read(tmp_path / "new", Setting)
    assert saved.keys() == {replace(setting, epochs=1, batch_size=20) for setting in wanted}
    assert all(len(result["test"]["loss"]) == 1 for result in saved.values())


@pytest.mark.parametrize(
    "experiment", [pytest.param("table3", marks=pytest.mark.sweep), "colabels"]
)
def test_colour_images_go_from_a_folder_to_a_report(experiment, tmp_path):
    write_image_folders(tmp_path, 32)
    options = ["--max-epochs", "3", "--batch-size", "10", "--device", "cpu", "--algorithm-1"]
    main([experiment, "--data", str(tmp_path), "--results", str(tmp_path), *options])
    saved = results.read(tmp_path, Setting)
    assert {setting.method for setting in saved} == {"plain", "algorithm-1"}
    report.main(["--results", str(tmp_path), "--out", str(tmp_path), "--algorithm-1"])
    soft = next(result for setting, result in saved.items() if setting.method != "plain")
    assert f"| {min(soft['test']['loss']):.3f} |" in (tmp_path / "tables.md").read_text()


def test_the_report_takes_the_longest_run_and_gives_it_one_name():
    early = EXPERIMENTS["colabels"]["Early stop"]
    saved = {replace(early, epochs=3): "cut", early: "whole"}
    assert report.runs_by_experiment(saved) == {"colabels": {"Early stop": "whole"}}
    saved[replace(early, epochs=40)] = "long"
    assert report.runs_by_experiment(saved)["colabels"]["Over-fitted"] == "long"


def test_early_stopping_follows_the_validation_loss_and_not_the_test_loss():
    test = {"loss": [0.1, 0.3, 0.5], "accuracy": [0.9, 0.8, 0.7], "calibration_error": [0, 0.2, 0]}
    run = {"test": test, "validation": {**test, "loss": [0.4, 0.2, 0.3]}, "device": "CPU"}
    _, stopped = report.tables("validated", {"Plain": run})
    assert stopped.endswith("| Plain | 2 | 0.300 | 80.00% | 0.200 | 3 | CPU |")


def test_the_readme_has_the_tables_of_the_committed_results():
    page = (ROOT / "benchmarks/paper/README.md").read_text(encoding="utf-8")
    experiments = report.runs_by_experiment(
        results.read(ROOT / "benchmarks/paper/results", Setting)
    )
    assert experiments
    for name, runs in experiments.items():
        for table in report.tables(name, runs):
            assert table in page


@pytest.mark.parametrize("arguments", [["table9"], ["table2", "--max-epochs", "0"], []])
def test_the_command_refuses_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert "error:" in capsys.readouterr().err


def test_the_example_shows_a_mislabelled_digit_first(tmp_path, capsys, monkeypatch):
    images, labels = stripes(600)
    labels[123] = 7
    mnist = SimpleNamespace(data=images[..., 0], targets=labels)
    monkeypatch.setattr(suspect_labels, "MNIST", lambda root, download: mnist)
    suspect_labels.main(["--plot", str(tmp_path / "new" / "digits.png")])
    assert "disputes 1 labels.\nMost suspect: samples [123, " in capsys.readouterr().out
    assert imread(tmp_path / "new" / "digits.png").std() > 0
