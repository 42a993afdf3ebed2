"""Tables and a plot from saved results: python -m benchmarks.micro.report JSON FOLDER"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from . import tables
from .plot import plot
from .results import Results

# A fault takes a few microseconds, so fewer than this cost at most a few percent of the time.
MANY_FAULTS_A_SECOND = 5000


def write_report(path: Path, folder: Path) -> str:
    """Whatever the file lacks is left out, so part of a run gives part of the report."""
    saved = json.loads(path.read_text())
    setup, results = saved["setup"], Results(saved["results"])
    parts = [", ".join(f"{key}: {value}" for key, value in setup.items()), *_sections(results)]
    if setup.get("allocator") == "warm":
        parts.append(_warmth(results))
    text = "\n\n".join(part for part in parts if part) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{path.stem}.md").write_text(text, encoding="utf-8")
    if (eager := results.where(benchmark="eager")).rows:
        plot(eager, setup).savefig(folder / f"{path.stem}.png", dpi=110)
    return text


def _sections(results: Results) -> list[str]:
    of = defaultdict(lambda: Results([]), results.each("benchmark"))
    bandwidth = of["copy"].median("bytes") / of["copy"].median()
    copy = f"A plain copy moves {bandwidth / 1e9:,.0f} GB/s, reads and writes together."
    return [
        copy if of["copy"].rows else "",
        tables.shares(of["eager"], "A dense table"),
        tables.margins(of["eager"], "A dense table", bandwidth),
        tables.memory(of["eager"]),
        tables.replay(of["replay"], bandwidth),
        tables.training(of["training_step"], "The loss's time in a training step", "loss_seconds"),
        tables.training(of["training_step"], "A whole training step's time", "seconds"),
        tables.shares(of["segmentation"], "Segmentation"),
        tables.margins(of["segmentation"], "Segmentation", bandwidth),
        tables.dear_cases(of["dear_case"]),
        tables.allocator(of["allocator"]),
        tables.shares(of["sampled"], "A sampled table"),
        tables.margins(of["sampled"], "A sampled table", bandwidth),
        tables.memory(of["sampled"]),
        tables.passes(of["sampled"], bandwidth),
        tables.linear(of["linear"]),
        tables.label_check(of["label_check"]),
        tables.growth(of["growth"], "A dense table's growth from 10000x1000 float32"),
        tables.growth(of["sampled_growth"], "A sampled table's growth from 1000x10000 float32"),
    ]


def _warmth(results: Results) -> str:
    warm = [row for row in results.rows if row.get("state") != "cold"]
    faulted = sum(row["page_faults"] / row["seconds"] > MANY_FAULTS_A_SECOND for row in warm)
    return (
        f"With the allocator warm, {faulted} of {len(warm)} timings had more than "
        f"{MANY_FAULTS_A_SECOND:,} page faults a second."
    )


if __name__ == "__main__":
    print(write_report(Path(sys.argv[1]), Path(sys.argv[2])))
