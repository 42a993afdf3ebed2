"""Tables and a plot from saved results: python -m benchmarks.micro.report JSON FOLDER"""

import json
import math
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

LABELS = {
    "cpu": "`cpu`",
    "cuda": "`cuda`",
    "triton": "`triton`",
    "plain": "Cross-entropy",
    "plain-compiled": "Cross-entropy, compiled",
    "plain-liger": "Cross-entropy, Liger",
    "by-hand": "By hand",
    "by-hand-compiled": "By hand, compiled",
    "head-plain": "Unfused",
    "head-chunked": "`F.linear_cross_entropy`",
    "head-liger": "Liger",
}


class Results:
    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows

    def where(self, **values: Any) -> "Results":
        return Results([row for row in self.rows if values.items() <= row.items()])

    def each(self, *keys: str) -> list[tuple[Any, "Results"]]:
        """The groups that share their values of ``keys``, in the order in which they ran."""
        groups: dict[Any, list[dict[str, Any]]] = {}
        for row in self.rows:
            groups.setdefault(" ".join(row[key] for key in keys), []).append(row)
        return [(name, Results(rows)) for name, rows in groups.items()]

    def median(self, key: str = "seconds") -> float:
        """NaN where a benchmark failed or was left out, so that the rest is still reported."""
        return statistics.median([row[key] for row in self.rows if key in row] or [math.nan])

    def ratio(self, contender: str, to: str) -> float:
        """The median over turns of one contender's time against another's in the same turn."""
        base = {row["turn"]: row["seconds"] for row in self.where(contender=to).rows}
        rows = [row for row in self.where(contender=contender).rows if row["turn"] in base]
        return statistics.median([row["seconds"] / base[row["turn"]] for row in rows] or [math.nan])

    def moved_bytes(self) -> int:
        """Logits read, gradient written, and a dense table's row read and written."""
        rows, classes = map(int, self.rows[0]["shape"].split("x"))
        table = 0 if self.rows[0]["benchmark"] == "sampled" else 8
        return rows * classes * (table + (8 if self.rows[0]["dtype"] == "float32" else 4))


def write_report(path: Path, folder: Path) -> str:
    saved = json.loads(path.read_text())
    results = Results(saved["results"])
    parts = [", ".join(f"{key}: {value}" for key, value in saved["setup"].items())]
    bandwidth = math.nan
    for copy in results.where(benchmark="copy").rows:
        bandwidth = copy["bytes"] / copy["seconds"]
        parts.append(f"A plain copy moves {bandwidth / 1e9:,.0f} GB/s, reads and writes together.")
    if (eager := results.where(benchmark="eager")).rows:
        parts += [_times(eager, bandwidth), _memory(eager)]
        _plot(eager, saved["setup"]).savefig(folder / f"{path.stem}.png", dpi=110)
    if (replay := results.where(benchmark="replay")).rows:
        parts.append(_replay(replay, bandwidth))
    if (growth := results.where(benchmark="growth")).rows:
        parts.append(_growth(growth, "Growth from 10000x1000 float32"))
    if (training := results.where(benchmark="training_step")).rows:
        parts.append(_training(training))
    if (checks := results.where(benchmark="label_check")).rows:
        lines = [
            [shape, f"{each.ratio('auto', to='unchecked'):.3f}"]
            for shape, each in checks.each("shape")
        ]
        parts.append(_table("Time with the label check against without", ["Batch", "Ratio"], lines))
    if (sampled := results.where(benchmark="sampled")).rows:
        parts += ["With 16 draws.", _times(sampled, bandwidth), _memory(sampled)]
        if any("pass_seconds" in row for row in sampled.rows):
            parts.append(_passes(sampled, bandwidth))
    if (growth := results.where(benchmark="sampled_growth")).rows:
        parts.append(_growth(growth, "Growth from 1000x10000 float32 with 16 draws"))
    if (linear := results.where(benchmark="linear")).rows:
        parts.append(_linear(linear))
    text = "\n\n".join(parts) + "\n"
    (folder / f"{path.stem}.md").write_text(text)
    return text


def _times(eager: Results, bandwidth: float) -> str:
    ours, *others = (name for name, _ in eager.each("contender"))
    lines = []
    for case, group in eager.each("shape", "dtype"):
        seconds = group.where(contender=ours).median()
        speed = group.moved_bytes() / seconds
        ratios = [f"{group.ratio(name, to=ours):.2f}" for name in others]
        lines.append(
            [case, _micro(seconds), *ratios, f"{speed / 1e9:,.0f} ({speed / bandwidth:.0%})"]
        )
    header = ["Batch", f"{LABELS[ours]}, µs", *(LABELS[name] for name in others), "GB/s (of copy)"]
    return _table(
        f"Time of forward plus backward, as a multiple of {LABELS[ours]}'s", header, lines
    )


def _memory(eager: Results) -> str:
    largest = eager.where(shape=eager.rows[-1]["shape"])
    lines = [
        [LABELS[name]]
        + [
            f"{group.median('peak_bytes') / 1e6:,.0f} MB, {group.median('page_faults'):,.0f} faults"
            for _, group in contender.each("dtype")
        ]
        for name, contender in largest.each("contender")
    ]
    title = f"Peak memory and host page faults of one step at {largest.rows[0]['shape']}"
    return _table(title, ["Loss", *(dtype for dtype, _ in largest.each("dtype"))], lines)


def _replay(replay: Results, bandwidth: float) -> str:
    names = [name for name, _ in replay.each("contender")]
    fused = [name for name in names if name != "plain"]
    lines = []
    for case, group in replay.each("shape", "dtype"):
        times = [
            _micro(group.where(contender=name).median() / group.median("steps")) for name in names
        ]
        passes = [group.where(contender=name).median("pass_seconds") for name in fused]
        shares = [f"{group.moved_bytes() / seconds / bandwidth:.0%}" for seconds in passes]
        lines.append([case, *times, *shares])
    header = ["Batch", *(f"{LABELS[name]}, µs" for name in names)]
    header += [f"{LABELS[name]} pass, of copy" for name in fused]
    return _table("One step under CUDA-graph replay, and the fused pass's bandwidth", header, lines)


def _passes(sampled: Results, bandwidth: float) -> str:
    timed = Results([row for row in sampled.rows if "pass_seconds" in row])
    lines = [
        [case, f"{group.moved_bytes() / group.median('pass_seconds') / bandwidth:.0%}"]
        for case, group in timed.each("shape", "dtype", "contender")
    ]
    return _table("The sampled pass's bandwidth", ["Batch and back end", "Of copy"], lines)


def _linear(linear: Results) -> str:
    ours = linear.rows[0]["contender"]
    lines = [
        [
            shape,
            LABELS[name],
            f"{each.median() * 1e3:,.1f}",
            f"{group.ratio(name, to=ours):.2f}",
            f"{(each.median('peak_bytes') - each.median('weight_bytes')) / 1e6:,.0f}",
        ]
        for shape, group in linear.each("shape")
        for name, each in group.each("contender")
    ]
    header = ["Rows x hidden x classes", "Head", "ms", f"Multiple of {LABELS[ours]}", "Peak MB"]
    return _table("The fused head, with peak memory beyond the weight's gradient", header, lines)


def _growth(growth: Results, title: str) -> str:
    base = growth.where(case="base").median()
    lines = [
        [case, _micro(group.median()), f"{group.median() / base:.2f}"]
        for case, group in growth.each("case")
    ]
    return _table(title, ["Case", "µs", "Multiple of base"], lines)


def _training(training: Results) -> str:
    lines = []
    for model, group in training.each("model_name"):
        plain, soft = (group.where(contender=name).median() for name in ("plain", "auto"))
        lines.append([model, _micro(plain), _micro(soft), f"{group.ratio('auto', to='plain'):.2f}"])
    header = ["Model", "Cross-entropy, µs", "SoftTarget, µs", "Ratio"]
    return _table("A whole training step, batch 128", header, lines)


def _plot(eager: Results, setup: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    dtypes = eager.each("dtype")
    panels = figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
    for axes, (dtype, group) in zip(panels, dtypes, strict=True):
        shapes = group.each("shape")
        for name, _ in group.each("contender"):
            ratios = [shape.ratio(name, to="plain") for _, shape in shapes]
            is_ours = LABELS[name].startswith("`")
            label = f"SoftTargetLoss, {name}" if is_ours else LABELS[name]
            style = {"linewidth": 3} if is_ours else {"linewidth": 1.2, "linestyle": "--"}
            axes.plot([shape for shape, _ in shapes], ratios, marker="o", label=label, **style)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.tick_params(axis="x", labelrotation=25)
        axes.set(title=dtype, xlabel="batch × classes")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("time against nn.CrossEntropyLoss")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    hardware = setup["processor"] if setup["device"] == "CPU" else setup["device"]
    figure.suptitle(f"Forward plus backward on {hardware} (lower is better)")
    return figure


def _micro(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def _table(title: str, header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return f"{title}:\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *lines])


if __name__ == "__main__":
    print(write_report(Path(sys.argv[1]), Path(sys.argv[2])))
