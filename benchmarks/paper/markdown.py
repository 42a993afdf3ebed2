"""Markdown tables whose rows are groups of runs."""

from collections.abc import Iterable, Sequence
from statistics import mean, stdev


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
