"""Selects a run's benchmarks, and saves each one's parameters and figures as soon as it ends."""

import importlib.metadata
import math
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from . import allocator
from .contenders import checked_step
from .results import ResultsFile
from .workload import workload


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu")
    parser.addoption("--turns", type=int, default=math.inf, help="the most turns to take")
    parser.addoption("--results", type=Path, help="the JSON file to write")


def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    def is_wanted(params: dict[str, Any]) -> bool:
        is_on_device = params["device"] == config.option.device
        return is_on_device and params.get("turn", 0) < config.option.turns

    items[:] = [item for item in items if is_wanted(item.callspec.params)]


def pytest_runtest_teardown(item: Any, nextitem: Any) -> None:
    if nextitem is None or _group(nextitem) != _group(item):
        checked_step.cache_clear()
        workload.cache_clear()


def _group(item: Any) -> tuple[str | None, ...]:
    """The contenders of a group take turns, so their steps stay in memory together."""
    return item.originalname, *map(item.callspec.params.get, ("table", "shape", "model_name"))


@pytest.fixture(scope="session", autouse=True)
def warm_allocator() -> None:
    allocator.keep_warm()


@pytest.fixture(scope="session")
def results_file(pytestconfig: pytest.Config) -> ResultsFile | None:
    path = pytestconfig.option.results
    return path and ResultsFile(path, _setup(pytestconfig))


@pytest.fixture(autouse=True)
def saved(request: Any, benchmark: Any, results_file: ResultsFile | None) -> Iterator[None]:
    yield
    # Faults are counted after the last round, so a timing that was cut short has none.
    if results_file and "page_faults" in benchmark.extra_info and benchmark.stats:
        name = request.node.originalname.removeprefix("bench_")
        figures = {"seconds": benchmark.stats.stats.median, **benchmark.extra_info}
        results_file.add({"benchmark": name, **request.node.callspec.params, **figures})


def _setup(config: pytest.Config) -> dict[str, Any]:
    is_gpu = config.option.device == "cuda"
    machine = config.hook.pytest_benchmark_generate_machine_info(config=config)
    setup = {
        "device": torch.cuda.get_device_name() if is_gpu else "CPU",
        "processor": machine["cpu"].get("brand_raw"),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    if is_gpu:
        return setup | {"triton": importlib.metadata.version("triton")}
    return setup | {"allocator": "warm" if allocator.IS_GLIBC else "the system's default"}
