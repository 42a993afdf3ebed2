"""The demo trains on real digits, and says what happened."""

import re
import struct

import pytest
import torch
from matplotlib.image import imread

from examples import demo
from softtarget_ext import available_backends


def scores(report, name):
    loss, _, accuracy = re.search(rf"^{name} +([\d.]+) +([\d.]+) +([\d.]+)%", report, re.M).groups()
    return float(loss), float(accuracy)


def write_mnist_files(root, count):
    """Blank images in MNIST's file format, so that torchvision finds nothing to download."""
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        images = struct.pack(">4i", 2051, count, 28, 28) + bytes(count * 28 * 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, count) + bytes(count)
        )


def test_soft_targets_end_at_a_lower_test_loss(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demo.main([])
    report, progress = capsys.readouterr()
    plain_loss, plain_accuracy = scores(report, "nn.CrossEntropyLoss")
    soft_loss, soft_accuracy = scores(report, "SoftTargetLoss")
    assert soft_loss < plain_loss
    assert min(plain_accuracy, soft_accuracy) > 90
    backend = available_backends("cuda" if torch.cuda.is_available() else "cpu")[0]
    assert f"{backend!r} back end" in report
    assert "60/60" in progress
    assert imread(tmp_path / "out" / "demo.png").std() > 0


def test_the_mnist_option_and_burn_in_is_plain_training(tmp_path, capsys):
    write_mnist_files(tmp_path, 200)
    plot = tmp_path / "new" / "mnist.png"
    demo.main(["--mnist", str(tmp_path), "--epochs", "2", "--plot", str(plot)])
    report = capsys.readouterr().out
    assert "MNIST: 200 training and 200 test images" in report
    assert scores(report, "SoftTargetLoss") == scores(report, "nn.CrossEntropyLoss")
    assert plot.exists()


def test_no_epochs_is_refused(capsys):
    with pytest.raises(SystemExit):
        demo.main(["--epochs", "0"])
    assert "--epochs must be at least 1, got 0" in capsys.readouterr().err
