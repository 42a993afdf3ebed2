"""The saved results: a JSON file with the machine's setup, and one line for each timing."""

import json
import math
import os
import statistics
from pathlib import Path
from typing import Any

_END = b"\n]}\n"


class ResultsFile:
    """It is whole JSON after each addition, so a run that is killed keeps what it measured."""

    def __init__(self, path: Path, setup: dict[str, Any]) -> None:
        self._path, self._separator = path, "\n"
        path.write_bytes(f'{{"setup": {json.dumps(setup)}, "results": ['.encode() + _END)

    def add(self, row: dict[str, Any]) -> None:
        with self._path.open("r+b") as file:
            file.seek(-len(_END), os.SEEK_END)
            file.write((self._separator + json.dumps(row)).encode() + _END)
        self._separator = ",\n"


class Results:
    """Timings in the order in which they ran. A figure that lacks its timings is NaN."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows

    def where(self, **values: Any) -> "Results":
        return Results([row for row in self.rows if values.items() <= row.items()])

    def having(self, key: str) -> "Results":
        return Results([row for row in self.rows if key in row])

    def values(self, key: str) -> list[Any]:
        return list(dict.fromkeys(row[key] for row in self.having(key).rows))

    def each(self, *keys: str) -> list[tuple[str, "Results"]]:
        """The groups that share their values of ``keys``."""
        groups: dict[str, list[dict[str, Any]]] = {}
        for row in self.rows:
            groups.setdefault(" ".join(row[key] for key in keys), []).append(row)
        return [(name, Results(rows)) for name, rows in groups.items()]

    def median(self, key: str = "seconds") -> float:
        return statistics.median([row[key] for row in self.having(key).rows] or [math.nan])

    def over(self, base: "Results", key: str = "seconds") -> float:
        """The median over turns of these times divided by those of ``base`` in the same turn."""
        bases = {row.get("turn"): row[key] for row in base.having(key).rows}
        rows = [row for row in self.having(key).rows if row.get("turn") in bases]
        return statistics.median([row[key] / bases[row.get("turn")] for row in rows] or [math.nan])

    def share(self, contender: str, of: str = "plain", key: str = "seconds") -> float:
        return self.where(contender=contender).over(self.where(contender=of), key)

    def is_interleaved(self) -> bool:
        """Whether all of these timings took their turns together."""
        turns = [row["turn"] for row in self.rows]
        return turns == sorted(turns)
