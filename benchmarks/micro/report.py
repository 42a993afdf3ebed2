"""Tables and a plot from saved results: python -m benchmarks.micro.report JSON FOLDER

A share of X is a time divided by that of X, so lower is faster.
"""

import functools
import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BACKENDS = ("cpu", "cuda", "triton")

CONTENDERS = {
    **{name: f"`{name}`" for name in BACKENDS},
    "plain": "Cross-entropy",
    "plain-compiled": "Cross-entropy, compiled",
    "plain-liger": "Cross-entropy, Liger",
    "plain-quack": "Cross-entropy, quack",
    "by-hand": "By hand",
    "by-hand-compiled": "By hand, compiled",
    "head-plain": "Unfused",
    "head-chunked": "`F.linear_cross_entropy`",
    "head-liger": "Liger",
    "head-quack": "quack",
    "tempered": "At temperature 2",
    "products": "Three bare products",
    "auto": "With an index",
    "tracked": "With `track`",
}

CASES = {
    "usual": "The usual call",
    "ignored": "One row in 16 ignored",
    "weighted": "Class weights",
    "scaled": "Loss divided by 4",
    "float16": "float16 with `GradScaler`",
    "tracked": "Index from `track`",
}

# contender: colour, and name in the legend
LINES = {
    "cpu": ("tab:blue", "SoftTargetLoss"),
    "cuda": ("tab:blue", "SoftTargetLoss, cuda"),
    "triton": ("tab:cyan", "SoftTargetLoss, triton"),
    "by-hand": ("tab:red", "SoftTarget by hand"),
    "by-hand-compiled": ("tab:orange", "SoftTarget by hand, compiled"),
    "plain-compiled": ("tab:gray", CONTENDERS["plain-compiled"]),
    "plain-liger": ("tab:olive", CONTENDERS["plain-liger"]),
    "plain-quack": ("tab:green", CONTENDERS["plain-quack"]),
}

# The batches at which a GPU has targets, all in bfloat16.
SAMPLED_TARGETS = ["8192x32768", "8192x50257", "4096x128256"]
HEAD_TARGETS = ["8192x4096x128256", "8192x768x50257"]
EAGER_TARGET = "256x1000"

MISSING = "–"
# A fault takes a few microseconds, so fewer than this cost at most a few percent of the time.
MANY_FAULTS_A_SECOND = 5000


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


def write_report(path: Path, folder: Path) -> str:
    """Whatever the file lacks is left out, so part of a run gives part of the report."""
    saved = json.loads(path.read_text())
    setup, rows = saved["setup"], Results(saved["results"])
    results = rows.having("seconds")
    parts = [", ".join(f"{key}: {value}" for key, value in setup.items())]
    parts += [_not_timed(rows.having("not_timed")), *_sections(results)]
    if setup.get("allocator") == "warm":
        parts.append(_warmth(results))
    text = "\n\n".join(part for part in parts if part) + "\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{path.stem}.md").write_text(text, encoding="utf-8")
    if (eager := results.where(benchmark="eager")).rows:
        _plot(eager, setup).savefig(folder / f"{path.stem}.png", dpi=110)
    return text


def _sections(results: Results) -> list[str]:
    of = defaultdict(lambda: Results([]), results.each("benchmark"))
    bandwidth = of["copy"].median("bytes") / of["copy"].median()
    copy = f"A plain copy moves {bandwidth / 1e9:,.0f} GB/s, reads and writes together."
    return [
        copy if of["copy"].rows else "",
        _targets(results.where(device="cuda"), bandwidth),
        _shares(of["eager"], "A dense table"),
        _margins(of["eager"], "A dense table", bandwidth),
        _memory(of["eager"]),
        _replay(of["replay"], bandwidth),
        _training(of["training_step"], "The loss's time in a training step", "loss_seconds"),
        _training(of["training_step"], "A whole training step's time", "seconds"),
        _shares(of["segmentation"], "Segmentation"),
        _margins(of["segmentation"], "Segmentation", bandwidth),
        _dear_cases(of["dear_case"]),
        _allocator(of["allocator"]),
        _shares(of["sampled"], "A sampled table"),
        _margins(of["sampled"], "A sampled table", bandwidth),
        _memory(of["sampled"]),
        _passes(of["sampled"], bandwidth),
        _shares(of["scaled"], "A sampled table with the loss divided by 4"),
        _linear(of["linear"]),
        _distillation(of["distillation"]),
        _totals(of["totals"]),
        _first_call(of["first_call"]),
        _label_check(of["label_check"]),
        _growth(of["growth"], "A dense table's growth from 10000x1000 float32"),
        _growth(of["sampled_growth"], "A sampled table's growth from 1000x10000 float32"),
    ]


def _warmth(results: Results) -> str:
    warm = [row for row in results.rows if row.get("state") != "cold"]
    faulted = sum(row["page_faults"] / row["seconds"] > MANY_FAULTS_A_SECOND for row in warm)
    return (
        f"With the allocator warm, {faulted} of {len(warm)} timings had more than "
        f"{MANY_FAULTS_A_SECOND:,} page faults a second."
    )


def _not_timed(results: Results) -> str:
    lines = [
        [f"`{name}`", ", ".join(group.values("benchmark")), group.rows[0]["not_timed"]]
        for name in results.values("contender")
        for _, group in results.where(contender=name).each("not_timed")
    ]
    return _table("Not timed", ["Contender", "In", "Why"], lines)


def _targets(results: Results, bandwidth: float) -> str:
    """Every target has its line, measured or not, once the run has reached the first of them."""
    sampled, head = (results.where(benchmark=name) for name in ("sampled", "linear"))
    if not (sampled.rows or head.rows):
        return ""

    def line(target: str, ratio: Callable[[str], float], bound: float, is_least: bool) -> list[str]:
        cells = [target, f"at {'least' if is_least else 'most'} {bound:.2f}"]
        for value in map(ratio, ("cuda", "triton")):
            verdict = "met" if (value >= bound if is_least else value <= bound) else "MISSED"
            cells.append("not measured" if math.isnan(value) else f"{value:.2f}, {verdict}")
        return cells

    lines = []
    for shape in SAMPLED_TARGETS:
        group = sampled.where(shape=shape, dtype="bfloat16")
        of_copy = functools.partial(_pass_share_of_copy, group, bandwidth)
        of_liger = functools.partial(group.share, of="plain-liger")
        lines.append(line(f"Sampled pass at {shape}, of copy bandwidth", of_copy, 0.8, True))
        lines.append(line(f"Sampled step at {shape}, share of Liger's", of_liger, 1, False))
    for shape in HEAD_TARGETS:
        of_products = functools.partial(head.where(shape=shape).share, of="products")
        lines.append(line(f"Fused head at {shape}, share of its products", of_products, 1.1, False))
    eager = results.where(benchmark="eager", shape=EAGER_TARGET, dtype="bfloat16")
    title = f"Eager step at {EAGER_TARGET}, share of cross-entropy"
    lines.append(line(title, eager.share, 1.15, False))
    return _table(
        "The targets on an H100 or H200", ["Target", "Bound", "`cuda`", "`triton`"], lines
    )


def _pass_share_of_copy(results: Results, bandwidth: float, backend: str) -> float:
    timed = results.where(contender=backend).having("pass_seconds")
    return (
        _moved_bytes(timed) / timed.median("pass_seconds") / bandwidth if timed.rows else math.nan
    )


def _shares(results: Results, title: str) -> str:
    others = [name for name in results.values("contender") if name != "plain"]
    lines = [
        [batch, _plain_time(group), *(_number(group.share(name)) for name in others)]
        for batch, group in results.each("shape", "dtype")
    ]
    header = ["Batch", "Cross-entropy, µs", *(CONTENDERS[name] for name in others)]
    return _table(f"{title}, as a share of cross-entropy's time", header, lines)


def _margins(results: Results, title: str, bandwidth: float) -> str:
    """The first back end against the hand-written forms, its own float32 and a plain copy."""
    if not (backends := _backends(results)):
        return ""
    name = backends[0]
    by_hand = [other for other in results.values("contender") if other.startswith("by-hand")]
    lines = []
    for shape, both in results.each("shape"):
        float32 = both.where(contender=name, dtype="float32")
        for dtype, group in both.each("dtype"):
            ours = group.where(contender=name)
            ratios = [group.share(name, of=other) for other in by_hand]
            ratios.append(ours.over(float32) if dtype != "float32" else math.nan)
            copied = _number(_moved_bytes(group) / ours.median() / bandwidth, ".0%")
            lines.append([f"{shape} {dtype}", _micro(ours.median()), *map(_number, ratios), copied])
    header = ["Batch", "µs", *(f"Share of {CONTENDERS[other].lower()}" for other in by_hand)]
    header += ["Share of float32", "Bandwidth, of copy"]
    return _table(f"{title}: the time of {CONTENDERS[name]}", header, lines)


def _memory(results: Results) -> str:
    if not (shapes := results.having("peak_bytes").values("shape")):
        return ""
    largest = results.where(shape=shapes[-1])
    dtypes = largest.values("dtype")
    lines = [
        [CONTENDERS[name]]
        + [_number(group.where(dtype=dtype).median("peak_bytes") / 1e6, ",.0f") for dtype in dtypes]
        for name, group in largest.each("contender")
    ]
    header = ["Loss", *(f"{dtype}, MB" for dtype in dtypes)]
    return _table(f"Peak memory of one step at {shapes[-1]}", header, lines)


def _replay(results: Results, bandwidth: float) -> str:
    backends = _backends(results)
    lines = []
    for batch, group in results.each("shape", "dtype"):
        times = [group.where(contender=name).median() for name in ("plain", *backends)]
        passes = [group.where(contender=name).median("pass_seconds") for name in backends]
        lines.append(
            [
                batch,
                *(_micro(seconds / group.median("steps")) for seconds in times),
                *(_number(group.share(name)) for name in backends),
                _number(group.share("triton", of="cuda")),
                *(_number(_moved_bytes(group) / seconds / bandwidth, ".0%") for seconds in passes),
            ]
        )
    header = ["Batch", *(f"{CONTENDERS[name]}, µs" for name in ("plain", *backends))]
    header += [f"{CONTENDERS[name]}, share of cross-entropy" for name in backends]
    header += ["`triton`, share of `cuda`", *(f"{CONTENDERS[n]} pass, of copy" for n in backends)]
    return _table("One step under CUDA-graph replay, and the fused pass's bandwidth", header, lines)


def _training(results: Results, title: str, key: str) -> str:
    results = results.having(key)
    others = [name for name in results.values("contender") if name != "plain"]
    lines = [
        [model, _plain_time(group, key), *(_number(group.share(name, key=key)) for name in others)]
        for model, group in results.each("model_name")
    ]
    header = ["Model", "Cross-entropy, µs", *(CONTENDERS[name] for name in others)]
    return _table(f"{title}, as a share of that with cross-entropy", header, lines)


def _dear_cases(results: Results) -> str:
    batches = results.each("table", "shape")
    tables = []
    for name in _backends(results):
        lines = [
            [CASES[case], *(_number(group.where(case=case).share(name)) for _, group in batches)]
            for case in results.values("case")
        ]
        title = f"{CONTENDERS[name]} as a share of cross-entropy's time in the same case"
        tables.append(_table(title, ["Case", *(batch.capitalize() for batch, _ in batches)], lines))
    return "\n\n".join(tables)


def _allocator(results: Results) -> str:
    lines = [
        [batch.capitalize(), state, _plain_time(group), _number(group.share("cpu"))]
        + [_faults(group.where(contender=name)) for name in ("plain", "cpu")]
        for batch, both in results.each("table", "shape")
        for state, group in both.each("state")
    ]
    header = ["Batch", "Allocator", "Cross-entropy, µs", "`cpu`, share of it"]
    header += ["Cross-entropy, page faults", "`cpu`, page faults"]
    return _table("One step in float32 with reused and with freshly mapped buffers", header, lines)


def _passes(sampled: Results, bandwidth: float) -> str:
    lines = [
        [f"{batch} {name}", _number(_pass_share_of_copy(group, bandwidth, name), ".0%")]
        for batch, group in sampled.having("pass_seconds").each("shape", "dtype")
        for name in _backends(group)
    ]
    return _table("The sampled pass's bandwidth", ["Batch and back end", "Of copy"], lines)


def _linear(results: Results) -> str:
    lines = [
        [
            shape,
            CONTENDERS[name],
            _number(each.median() * 1e3, ",.1f"),
            _number(group.share(name, of="head-plain")),
            _number(group.share(name, of="products")),
            _number((each.median("peak_bytes") - each.median("weight_bytes")) / 1e6, ",.0f"),
        ]
        for shape, group in results.each("shape")
        for name, each in group.each("contender")
    ]
    header = ["Rows x hidden x classes", "Head", "ms", "Share of unfused"]
    header += ["Share of bare products", "Peak MB"]
    return _table("The fused head, with peak memory beyond the weight's gradient", header, lines)


def _distillation(results: Results) -> str:
    ours = [name for name in results.values("contender") if name not in ("plain", "kl-div")]
    bases = {"plain": "cross-entropy", "kl-div": "`F.kl_div`"}
    lines = [
        [batch, _plain_time(group)]
        + [_number(group.share(name, of=base)) for name in ours for base in bases]
        for batch, group in results.each("shape", "dtype")
    ]
    header = ["Batch", "Cross-entropy, µs"]
    header += [f"{CONTENDERS[name]}, share of {base}" for name in ours for base in bases.values()]
    return _table("`DistillationLoss` with 64 draws", header, lines)


def _totals(results: Results) -> str:
    lines = [
        [shape, _number(group.share("totals", of="auto"), ".3f")]
        for shape, group in results.each("shape")
    ]
    header = ["Rows x hidden x classes", "Share of the time without them"]
    return _table("The fused head with `totals`", header, lines)


def _first_call(results: Results) -> str:
    lines = []
    for table, group in results.each("table"):
        named, auto = (group.where(contender=n).median("call_seconds") for n in ("cuda", "auto"))
        times = (_number(1e3 * seconds, ",.0f") for seconds in (named, auto, auto - named))
        lines.append([table.capitalize(), *times])
    header = ["Table", "`cuda`, ms", "`auto`, ms", "Added by the self-check, ms"]
    return _table("A process's first call, to which `auto` may add under a second", header, lines)


def _label_check(results: Results) -> str:
    lines = [
        [shape, _number(group.share("auto", of="unchecked"), ".3f")]
        for shape, group in results.each("shape")
    ]
    return _table("The label check", ["Batch", "Share of the time without it"], lines)


def _growth(results: Results, title: str) -> str:
    base = results.where(case="base")
    lines = [
        [case, _micro(group.median()), _number(group.over(base))]
        for case, group in results.each("case")
    ]
    return _table(title, ["Case", "µs", "Multiple of base"], lines)


def _backends(results: Results) -> list[str]:
    return [name for name in results.values("contender") if name in BACKENDS]


def _moved_bytes(results: Results) -> int:
    """Logits read, gradient written, and a dense table's row read and written."""
    row = results.rows[0]
    table = 0 if row["benchmark"] == "sampled" else 8
    logits = 8 if row["dtype"] == "float32" else 4
    return math.prod(map(int, row["shape"].split("x"))) * (table + logits)


def _plain_time(results: Results, key: str = "seconds") -> str:
    return _micro(results.where(contender="plain").median(key))


def _faults(results: Results) -> str:
    return _number(results.median("page_faults"), ",.0f")


def _micro(seconds: float) -> str:
    return _number(seconds * 1e6, ",.1f" if seconds < 1e-4 else ",.0f")


def _number(value: float, form: str = ".2f") -> str:
    return MISSING if math.isnan(value) else format(value, form)


def _table(title: str, header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Without the columns that have no figure, and empty if there are no lines."""
    columns = [
        (name, "---:" if position else "---", *cells)
        for position, (name, *cells) in enumerate(zip(header, *lines, strict=True))
        if any(cell != MISSING for cell in cells)
    ]
    rows = [f"| {' | '.join(row)} |" for row in zip(*columns, strict=True)]
    return f"{title}:\n\n" + "\n".join(rows) if rows else ""


def _plot(eager: Results, setup: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    dtypes = eager.each("dtype")
    panels = figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
    for axes, (dtype, group) in zip(panels, dtypes, strict=True):
        _draw(axes, group)
        axes.set_title(dtype if dtype == "float32" else f"{dtype}, under autocast")
    panels[0].set_ylabel("time ÷ cross-entropy's time")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    hardware = setup["processor"] if setup["device"] == "CPU" else setup["device"]
    figure.suptitle(f"Forward plus backward on {hardware} (lower is faster)")
    return figure


def _draw(axes: Axes, results: Results) -> None:
    shapes = results.each("shape")
    for name in (name for name in LINES if name in results.values("contender")):
        colour, label = LINES[name]
        shares = [group.share(name) for _, group in shapes]
        width = 3 if name in BACKENDS else 1.2
        axes.plot(shares, marker="o", markersize=2 + width, linewidth=width, c=colour, label=label)
        if name in ("cpu", "cuda"):
            for point in enumerate(shares):
                shift = 8 if point[1] >= 1 else -15  # away from cross-entropy's line
                beside = {"xytext": (0, shift), "textcoords": "offset points", "ha": "center"}
                axes.annotate(f"{point[1]:.2f}", point, color=colour, fontsize=9, **beside)
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="nn.CrossEntropyLoss")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.07, y=0.12)
    labels = [shape.replace("x", "\n× ") for shape, _ in shapes]
    axes.set_xticks(range(len(shapes)), labels, fontsize=9)
    axes.set_xlabel("batch × classes")
    axes.grid(axis="y", alpha=0.3)


if __name__ == "__main__":
    print(write_report(Path(sys.argv[1]), Path(sys.argv[2])))
