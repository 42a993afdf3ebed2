"""Each contender's time as a share of cross-entropy's, by batch shape."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .labels import BACKENDS, CONTENDERS
from .results import Results

# contender: colour, and name in the legend
LINES = {
    "cpu": ("tab:blue", "SoftTargetLoss"),
    "cuda": ("tab:blue", "SoftTargetLoss, cuda"),
    "triton": ("tab:cyan", "SoftTargetLoss, triton"),
    "by-hand": ("tab:red", "SoftTarget by hand"),
    "by-hand-compiled": ("tab:orange", "SoftTarget by hand, compiled"),
    "plain-compiled": ("tab:gray", CONTENDERS["plain-compiled"]),
    "plain-liger": ("tab:olive", CONTENDERS["plain-liger"]),
}


def plot(eager: Results, setup: dict[str, Any]) -> Figure:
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
