"""The made-up problem that the ``train_*.py`` examples share, so that none needs a download."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from softtarget_ext import SoftTargetLoss

SAMPLES, FEATURES, CLASSES, EPOCHS = 200, 16, 4, 6


def make_dataset() -> TensorDataset:
    """A cloud of points around one axis for each class."""
    labels = torch.arange(SAMPLES) % CLASSES
    noise = torch.randn(SAMPLES, FEATURES, generator=torch.Generator().manual_seed(0))
    return TensorDataset(4 * torch.eye(FEATURES)[labels] + noise, labels)


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))


def join_job() -> torch.device:
    """Join the job that torchrun started, on GPUs if there is one for each process."""
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def leave_job() -> None:
    """End the process. In an orderly shutdown, Python may abort one of gloo's threads.

    Those outlive ``destroy_process_group``, and take the GIL to free the last collective's tensors.
    """
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)


def report(criterion: SoftTargetLoss) -> None:
    fewest, most = criterion.visits.aminmax()
    agreement = (criterion.ema.argmax(1).cpu() == make_dataset().tensors[1]).float().mean()
    print(f"{fewest} to {most} visits a sample; {agreement:.0%} of averages peak at the label")
