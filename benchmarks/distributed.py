"""What sharing the table adds to one forward and backward pass of the loss.

torchrun --standalone --nproc-per-node 2 -m benchmarks.distributed [--device cuda]
"""

import argparse
import os
import statistics
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from softtarget_ext import SoftTargetLoss

SAMPLES = 50_000


class Case(NamedTuple):
    rows: int  # on each rank
    classes: int
    draws: int | None = None
    shard: bool = False

    @property
    def table(self) -> str:
        return "Dense" if self.draws is None else f"{self.draws} draws" + ", sharded" * self.shard


CASES = (
    Case(128, 10),
    Case(128, 100),
    Case(128, 1000),
    Case(1024, 1000),
    Case(1024, 1000, draws=16),
    Case(1024, 32_768, draws=16),
    Case(1024, 32_768, draws=16, shard=True),
)


def microseconds_per_step(criterion: SoftTargetLoss, logits: torch.Tensor, steps: int) -> float:
    indices = torch.randint(SAMPLES, (steps, len(logits)), device=logits.device)
    batches = list(zip(indices % criterion.num_classes, indices, strict=True))
    dist.barrier()
    start = time.perf_counter()
    for labels, index in batches:
        torch.autograd.grad(criterion(logits, labels, index), logits)
    torch.get_device_module(logits.device).synchronize()
    return 1e6 * (time.perf_counter() - start) / steps


def filled_criteria(case: Case, device: torch.device) -> list[SoftTargetLoss]:
    """Without and with sharing. Every visit reads and writes its sample's row."""
    alone, shared = (
        SoftTargetLoss(
            SAMPLES, case.classes, draws=case.draws, burn_in=0, update_every=1, device=device, **how
        )
        for how in ({"sync": False}, {"shard": case.shard})
    )
    alone.visits.fill_(1)
    if case.draws is None:
        alone.ema.fill_(1 / case.classes)
    else:
        same_on_all_ranks = torch.Generator(device).manual_seed(0)
        alone.drawn.random_(case.classes, generator=same_on_all_ranks)
    shared.load_state_dict(alone.state_dict())
    return [alone, shared]


def compare(case: Case, device: torch.device, rounds: int, steps: int) -> tuple[float, float]:
    """Median times without and with sharing, taken in turns so that drift hits both."""
    criteria = filled_criteria(case, device)
    logits = torch.randn(case.rows, case.classes, dtype=torch.bfloat16, device=device)
    logits.requires_grad_()
    for criterion in criteria:  # the first shared call compares the ranks' tables
        microseconds_per_step(criterion, logits, 1)
    times = [[microseconds_per_step(c, logits, steps) for c in criteria] for _ in range(rounds)]
    alone, shared = map(statistics.median, zip(*times, strict=True))
    return alone, shared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=15, help="the median is taken over these")
    parser.add_argument("--steps", type=int, default=20, help="in each round")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())

    lines = [
        f"{dist.get_world_size()} ranks over {dist.get_backend()}, bfloat16 logits, "
        f"{torch.get_num_threads()} thread(s) each, torch {torch.__version__}\n",
        "| Table | Rows a rank × classes | `sync=False`, µs | Shared, µs | Added, µs | Added |",
        "|---|---|---:|---:|---:|---:|",
    ]
    for case in CASES:
        alone, shared = compare(case, device, arguments.rounds, arguments.steps)
        lines.append(
            f"| {case.table} | {case.rows} × {case.classes} | {alone:.0f} | {shared:.0f} "
            f"| {shared - alone:.0f} | {shared / alone - 1:.0%} |"
        )
    if dist.get_rank() == 0:
        print(*lines, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
