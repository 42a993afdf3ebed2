"""What needs a process of its own: a kill, several ranks, and the libraries' first import."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.integrations.tiny import launched
from tests.support.docs import ROOT
from tests.support.world import LOOPBACK, on_every_rank

from .project import CAPTURE, DISTIL, configure, contents, enter, run, weights

pytestmark = [pytest.mark.sweep, pytest.mark.usefixtures("project")]

# Dies with its second file written but not yet renamed. It lets no connection be made.
KILLED = """
import os, signal, sys

def watch(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        os._exit(3)
    if event == "os.rename" and str(arguments[1]).endswith("train-00001.parquet"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
from softtarget_ext._command import main
main()
"""


def python(*arguments, **environment):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    ours |= {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK} | environment
    return subprocess.run([sys.executable, *arguments], env=ours, timeout=600).returncode


def two_ranks(*arguments):
    launcher = shlex.split(
        "-m torch.distributed.run --nproc_per_node 2 --local_addr 127.0.0.1 "
        "--rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0 -m softtarget_ext"
    )
    assert python(*launcher, *arguments, HF_HUB_OFFLINE="1") == 0


def test_a_killed_capture_carries_on_with_two_ranks():
    mixture = {"dataset_name": None, "datasets": [{"path": "text.txt"}], "test_split_size": 2}
    configure(**mixture, eval_strategy="epoch", env={"HF_HOME": str(Path("home").absolute())})
    assert python("-c", KILLED, *CAPTURE) == -signal.SIGKILL
    assert Path("home/datasets").is_dir()
    assert [file.name for file in Path("draws").rglob("*.parquet")] == ["train-00000.parquet"]
    two_ranks(*CAPTURE)
    run(*CAPTURE, "--output", "unbroken")
    assert contents("draws") == contents("unbroken")


@pytest.fixture
def trained_alone(project):
    configure(max_steps=2)
    run(*CAPTURE, "--max_samples", "8")
    run(*DISTIL, "--output_dir", "alone")


@pytest.mark.parametrize("world", [2], indirect=True)
@pytest.mark.usefixtures("trained_alone")
@on_every_rank
def test_two_ranks_train_as_one(rank, size, tmp_path):
    with launched(rank, size), pytest.MonkeyPatch.context() as monkeypatch:
        enter(tmp_path, monkeypatch)
        monkeypatch.setattr("torch.distributed.destroy_process_group", lambda *_: None)
        run(*DISTIL, "--per_device_train_batch_size", "2")
        torch.testing.assert_close(weights("trained"), weights("alone"))
