"""Saved training runs, and Markdown tables of them.

A folder has a JSON Lines file for each data set, with a line for each run.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from statistics import mean, stdev
from typing import Any, TypeVar

Result = dict[str, Any]
AnySetting = TypeVar("AnySetting")  # a frozen dataclass with a field ``dataset``


def read(folder: Path, kind: Callable[..., AnySetting]) -> dict[AnySetting, Result]:
    """Every run saved in ``folder``, by its setting."""
    files = sorted(folder.glob("*.jsonl"))
    results = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return {kind(**result.pop("setting")): result for result in results}


def append(folder: Path, setting: Any, result: Result) -> None:
    """Save one run, with its figures cut to four decimals."""
    rounded = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 4))
    line = json.dumps({"setting": changes(setting), **rounded}, separators=(",", ":"))
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{setting.dataset}.jsonl").open("a") as file:
        print(line, file=file)


def changes(setting: Any) -> dict[str, Any]:
    """The fields of a setting that differ from the defaults."""
    values = ((field, getattr(setting, field.name)) for field in fields(setting))
    return {field.name: value for field, value in values if value != field.default}


def table(titles: Iterable[str], rows: dict[str, Iterable[str]]) -> str:
    """``rows`` has each row's cells under its name."""
    header = ["", *titles]
    lines = [header, ["---"] * len(header), *([name, *cells] for name, cells in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(values: Sequence[float | str], style: str) -> str:
    """The mean and standard deviation of numbers, or the distinct strings."""
    if isinstance(values[0], str):
        return ", ".join(dict.fromkeys(values))
    spread = f" ± {stdev(values):{style}}" if len(values) > 1 else ""
    return f"{mean(values):{style}}{spread}"
