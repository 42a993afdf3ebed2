"""Times a step with pytest-benchmark, and reads from the profiler what a clock cannot show."""

import itertools
import math
import resource
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from .contenders import checked_step
from .step import Step
from .workload import Workload, sizes

Call = Callable[[], Any]

# A benchmark's contenders take many short turns, so that a noisy machine hits them all alike.
TURNS = 11


def turns(device: str, shape: str) -> range:
    """Fewer where a CPU's turn is long, and on a GPU, whose whole run has five minutes."""
    if device == "cuda":
        return range(7)
    return range(5 if math.prod(sizes(shape)) > 5_000_000 else TURNS)


def time_contender(benchmark: Any, name: str, work: Workload, source: str = "memory") -> Step:
    step = checked_step(name, work, source)
    with work.autocast():
        time_calls(benchmark, step.run, work.device, before=step.draw)
    return step


def time_calls(
    benchmark: Any, call: Call, device: str, seconds: float = 0.02, before: Call = lambda: None
) -> None:
    """Warm up for half of ``seconds``, and time twice as many calls. ``before`` is not timed."""

    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize()

    timed = call_and_wait if device == "cuda" else call
    warm_up, started = 0, time.perf_counter()
    while not warm_up or time.perf_counter() - started < seconds / 2:
        before()
        timed()
        warm_up += 1
    _time_rounds(benchmark, timed, before, rounds=2 * warm_up)


def time_long_call(benchmark: Any, call: Call, device: str, before: Call = lambda: None) -> None:
    """For a call that is warm already, and on a CPU too long to repeat."""
    if device == "cuda":
        time_calls(benchmark, call, device, before=before)
    else:
        _time_rounds(benchmark, call, before, rounds=1)


def _time_rounds(benchmark: Any, call: Call, before: Call, rounds: int) -> None:
    faults = _page_faults()
    benchmark.pedantic(call, setup=before, rounds=rounds)
    benchmark.extra_info["page_faults"] = (_page_faults() - faults) / rounds


def captured(step: Call, steps: int) -> Call:
    """The replay of a CUDA graph that holds ``steps`` steps."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(steps):
            step()
    return graph.replay


def peak_bytes(step: Call, device: str) -> int:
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


def fused_pass_seconds(step: Call, kernel_name: str, steps: int = 10) -> float:
    """The mean time that a step spends in the GPU kernel that visits the rows."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    passes = [kernel for kernel in profiler.key_averages() if kernel_name in kernel.key]
    return passes[0].device_time / 1e6 if passes else math.nan


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
