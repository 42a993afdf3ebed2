"""The study of wrong sample numbers runs, and its runs differ only in their numbers."""

import torch

from benchmarks.misnumbering import METHODS, Digits, Score, main, table, train
from tests.manual.test_demo import write_mnist_files

PLAIN, RIGHT, _, ONCE_UNCHECKED, EVERY_EPOCH, _ = METHODS


def test_the_command_prints_a_row_for_each_method(tmp_path, capsys):
    write_mnist_files(tmp_path, 20)
    main(["--data", str(tmp_path), "--epochs", "2", "--seeds", "2"])
    rows = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[4:]]
    assert rows == [method.name for method in METHODS]


def test_runs_part_only_when_the_numbers_change():
    digits = Digits(torch.randn(50, 8), torch.randint(10, (50,)))
    right, wrong = (train(m, digits, digits, 8, 0.5, seed=0) for m in (RIGHT, ONCE_UNCHECKED))
    assert right[:4] == wrong[:4]
    assert right[4].loss != wrong[4].loss


def test_a_run_that_ends_in_the_error_is_compared_at_its_last_epoch():
    whole = [[Score(0.5, 80), Score(0.2, 90)], [Score(0.7, 82), Score(0.4, 90)]]
    lines = table({PLAIN: whole, EVERY_EPOCH: [scores[:1] for scores in whole]}, 2).splitlines()
    assert lines[2:] == [
        "| Cross-entropy | 0.600 ± 0.141 | 81.0 ± 1.4% | 0.300 ± 0.141 | 90.0 ± 0.0% |",
        "| Renumbered every epoch | 0.600 ± 0.141 | 81.0 ± 1.4% | error in epoch 2 |  |",
    ]
