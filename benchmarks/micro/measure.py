"""Times a step with pytest-benchmark, and reads from the profiler what a clock cannot show."""

import contextlib
import ctypes
import itertools
import platform
import resource
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], Any]

IS_GLIBC = platform.libc_ver()[0] == "glibc"

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_MAPPED_FROM_BYTES = 2**20
_RESERVED_BUFFERS, _MOST_RESERVED_BYTES = 12, 2**31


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


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def captured(step: Call, steps: int, device: str) -> Call:
    """The replay of a CUDA graph that holds ``steps`` steps. A CPU has no graphs, and takes one."""
    if device == "cpu":
        return step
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


def pass_seconds(step: Call, device: str, steps: int = 10) -> float:
    """The mean time of a step's longest kernel, which is the one that visits the rows."""
    is_gpu = device == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as trace:
        for _ in range(steps):
            step()
        torch.get_device_module(device).synchronize()
    kernels = trace.key_averages()
    return max(kernel.device_time if is_gpu else kernel.cpu_time for kernel in kernels) / 1e6


# By default glibc's malloc sometimes keeps a large freed buffer and sometimes returns it to the
# system, depending on what ran before. The page faults of a fresh buffer can take longer than the
# loss, so what follows holds malloc in one of two states.


class _Mallinfo(ctypes.Structure):
    _fields_ = (("_", ctypes.c_int * 3), ("mapped_blocks", ctypes.c_int), ("__", ctypes.c_int * 6))


if IS_GLIBC:
    _libc = ctypes.CDLL(None)
    _libc.mallinfo.restype = _Mallinfo
    _libc.malloc.restype, _libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    _libc.free.restype, _libc.free.argtypes = None, [ctypes.c_void_p]


def keep_allocator_warm() -> None:
    """From now on every buffer comes from the heap, which never shrinks."""
    if IS_GLIBC:
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def reserve_heap(elements: int) -> None:
    """Touch room in the heap for buffers of this many floats.

    An aligned buffer often does not fit the hole that the last one left, so the heap would go on
    growing for many steps.
    """
    count = min(_RESERVED_BUFFERS, _MOST_RESERVED_BYTES // (4 * elements))
    buffers = [torch.zeros(elements) for _ in range(count)]
    buffers.clear()


@contextlib.contextmanager
def cold_allocator() -> Iterator[None]:
    """Inside, every buffer of 1 MiB or more is freshly mapped, and unmapped when it is freed."""
    _libc.mallopt(_M_MMAP_MAX, 2**16)
    _libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES)
    fillers = list(_fill_holes())
    try:
        yield
    finally:
        keep_allocator_warm()
        for block in fillers:
            _libc.free(block)


def _fill_holes() -> Iterator[int]:
    """Blocks that take up the heap's large holes, since malloc maps only what no hole fits."""
    size = 2**28
    while size >= _MAPPED_FROM_BYTES:
        mapped_before = _libc.mallinfo().mapped_blocks
        block = _libc.malloc(size)
        if block and _libc.mallinfo().mapped_blocks == mapped_before:
            yield block
        else:
            _libc.free(block)
            size //= 2
