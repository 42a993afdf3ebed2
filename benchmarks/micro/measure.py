"""Times a step with pytest-benchmark, and reads from the profiler what a clock cannot show."""

import itertools
import math
import resource
import time
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from .contenders import Step

# A benchmark's contenders take this many short turns, so that a noisy machine hits them all alike.
TURNS = 11


def time_step(benchmark: Any, step: Step, device: str, seconds: float = 0.02) -> None:
    def step_and_wait() -> None:
        step()
        torch.cuda.synchronize()

    timed = step_and_wait if device == "cuda" else step
    warm_up, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds / 2:
        timed()
        warm_up += 1
    rounds = 2 * warm_up
    faults = _page_faults()
    benchmark.pedantic(timed, rounds=rounds)
    benchmark.extra_info["page_faults"] = (_page_faults() - faults) / rounds


def time_long_step(benchmark: Any, step: Step, device: str) -> None:
    """For a step that is warm already, and on a CPU too long to repeat."""
    if device == "cuda":
        time_step(benchmark, step, device)
    else:
        benchmark.pedantic(step, rounds=1)


def captured(step: Step, steps: int) -> Step:
    """The replay of a CUDA graph that holds ``steps`` steps."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(steps):
            step()
    return graph.replay


def peak_bytes(step: Step, device: str) -> int:
    """The most memory that one step holds beyond its inputs and the table."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def fused_pass_seconds(step: Step, kernel_name: str, steps: int = 10) -> float:
    """The mean time that a step spends in the GPU kernel that visits the rows."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    passes = [kernel for kernel in profiler.key_averages() if kernel_name in kernel.key]
    return passes[0].device_time / 1e6 if passes else math.nan


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
