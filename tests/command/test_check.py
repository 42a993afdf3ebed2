"""``softtarget check`` reports the installation, and fails when a back end is wrong."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from softtarget_ext import __version__, available_backends
from softtarget_ext._backends import BACKENDS, native
from softtarget_ext._backends.interface import Unavailable
from softtarget_ext._backends.reference import ReferenceBackend
from softtarget_ext._command import main
from softtarget_ext._command.check import _installation


@pytest.fixture(autouse=True)
def a_small_check(monkeypatch):
    """Triton's interpreter and the larger sizes would take most of these tests' time."""
    monkeypatch.setattr("softtarget_ext._command.check.SIZES", [(10, 1)])
    with mock.patch.dict(BACKENDS):  # which, unlike monkeypatch, restores the order too
        del BACKENDS["triton"]
        yield


def test_the_command_reports_the_build_and_every_back_end():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "softtarget_ext"]
    report = subprocess.check_output(command, text=True, env=environment)
    instruction_sets = ", ".join(native.module.instruction_sets())
    for fact in (__version__, torch.__version__, native.module.compiler, instruction_sets):
        assert fact in report
    for name in available_backends("cpu"):
        assert re.search(rf"^  {name} +ok", report, re.MULTILINE)
    assert re.search(r"cuda +cannot run: .*NVIDIA GPU", report)


def test_triton_is_found_under_the_name_of_another_distribution(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert dict(_installation())["Triton"] == "not installed"
    folder = tmp_path / "other" / "triton_rocm-3.6.1.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Name: triton-rocm\nVersion: 3.6.1\n")
    (folder / "top_level.txt").write_text("triton\n")
    sys.path.append(str(folder.parent))
    assert dict(_installation())["Triton"] == "3.6.1"


@pytest.mark.gpu
def test_a_gpu_is_checked_too(capsys):
    assert main(["check"]) == 0
    assert re.search(r"Back ends on cuda:0 \(.+\)\n  cuda +ok", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        (lambda table, outputs: outputs.loss.mul_(1.001), "FAILED .*: the loss"),
        (lambda table, outputs: outputs.loss.fill_(torch.nan), "FAILED .*: the loss"),
        (lambda table, outputs: outputs.gradient[2].neg_(), "FAILED .*: the gradient"),
        (lambda table, outputs: table.ema[2].add_(0.01), "FAILED .*: the averages"),
        (lambda table, outputs: table.visits[1].add_(1), "FAILED .*: the visits"),
        (lambda table, outputs: 1 / 0, "FAILED .*: ZeroDivisionError"),
    ],
)
def test_a_wrong_back_end_fails_and_the_rest_are_still_checked(monkeypatch, capsys, spoil, verdict):
    class Spoiled(ReferenceBackend):
        def dense_pass(self, batch, table, rule, record, outputs):
            super().dense_pass(batch, table, rule, record, outputs)
            spoil(table, outputs)

    monkeypatch.setitem(BACKENDS, "cpu", Spoiled())
    assert main(["check"]) == 1
    assert re.search(f"cpu +{verdict}.*\n  torch +ok", capsys.readouterr().out)


def test_a_back_end_that_draws_wrongly_fails(monkeypatch, capsys):
    class Spoiled(ReferenceBackend):
        def commit(self, samples, updates, table):
            super().commit(samples, updates._replace(drawn=updates.drawn // 2), table)

    monkeypatch.setitem(BACKENDS, "cpu", Spoiled())
    assert main(["check"]) == 1
    assert re.search("cpu +FAILED .* draws: the averages", capsys.readouterr().out)


@pytest.mark.parametrize(("is_broken", "label"), [(False, "cannot run"), (True, "FAILED")])
def test_a_native_module_may_be_absent_but_not_broken(monkeypatch, capsys, is_broken, label):
    monkeypatch.setattr(native, "unavailable", Unavailable("the cause", is_broken))
    assert main(["check"]) == int(is_broken)
    assert re.search(f"(?s)Build +the cause.*cpu +{label}: the cause", capsys.readouterr().out)
