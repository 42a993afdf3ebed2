"""Each stack's example runs and learns, and a killed run resumes exactly."""

import os
import re
import runpy
import signal
import subprocess
import sys

import pytest
import torch

from tests.support.docs import ROOT
from tests.support.libraries import needs
from tests.support.world import LOOPBACK, SCENARIO_TIMEOUT_SECONDS

EXAMPLES = ROOT / "examples"
EPOCHS = 6

KILL_AT_STEP = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook

_, last_step, *sys.argv = sys.argv
steps = itertools.count(1)
def stop(*_):
    if next(steps) == int(last_step):
        os.kill(os.getpid(), signal.SIGKILL)
register_optimizer_step_pre_hook(stop)
runpy.run_path(sys.argv[0])
"""


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Runs an example in this process, which has paid for the imports already."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def run_python(*arguments):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, EXAMPLES))),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=SCENARIO_TIMEOUT_SECONDS,
    )


def torchrun(ranks, script, *arguments):
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    job = run_python("-m", "torch.distributed.run", *options, script, *arguments)
    assert job.returncode == 0, job.stderr
    return job.stdout


def assert_learned(output, visits=EPOCHS):
    ((fewest, most, agreement),) = re.findall(r"(\d+) to (\d+) visits a sample; (\d+)%", output)
    assert int(fewest) == int(most) == visits
    assert int(agreement) > 90


def test_compiled(run_here):
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_learned(run_here("train_compiled.py"))


def test_mixed_precision(run_here):
    assert_learned(run_here("train_mixed_precision.py"))


@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_framework(run_here, tmp_path, library):
    needs(library)
    assert_learned(run_here(f"train_{library}.py", tmp_path))


@pytest.mark.sweep
def test_ddp():
    assert_learned(torchrun(2, EXAMPLES / "train_ddp.py"))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["fsdp", "sharded"])
def test_resuming_at_another_world_size(tmp_path, name):
    script, folder = EXAMPLES / f"train_{name}.py", tmp_path / "checkpoint"
    assert_learned(torchrun(2, script, folder))
    assert_learned(torchrun(1, script, folder), visits=2 * EPOCHS)


def test_a_killed_run_resumes_to_the_same_bits(run_here, tmp_path):
    whole, interrupted = tmp_path / "whole.pt", tmp_path / "interrupted.pt"
    assert_learned(run_here("train_resumable.py", whole))

    # An epoch is 7 steps, and the averages start in the third.
    killed = run_python("-c", KILL_AT_STEP, 31, EXAMPLES / "train_resumable.py", interrupted)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert torch.load(interrupted)["epochs_done"] == 4
    run_here("train_resumable.py", interrupted)

    for part in ("criterion", "model"):
        actual, expected = torch.load(interrupted)[part], torch.load(whole)[part]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
