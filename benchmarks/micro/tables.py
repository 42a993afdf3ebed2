"""The Markdown tables. A share of X is a time divided by that of X, so lower is faster."""

import math
from collections.abc import Iterable, Sequence

from .labels import BACKENDS, CASES, CONTENDERS
from .results import Results

MISSING = "–"


def shares(results: Results, title: str) -> str:
    others = [name for name in results.values("contender") if name != "plain"]
    lines = [
        [batch, _plain_time(group), *(_number(group.share(name)) for name in others)]
        for batch, group in results.each("shape", "dtype")
    ]
    header = ["Batch", "Cross-entropy, µs", *(CONTENDERS[name] for name in others)]
    return _table(f"{title}, as a share of cross-entropy's time", header, lines)


def margins(results: Results, title: str, bandwidth: float) -> str:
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
            is_comparable = dtype != "float32" and both.is_interleaved()
            ratios = [group.share(name, of=other) for other in by_hand]
            ratios.append(ours.over(float32) if is_comparable else math.nan)
            copied = _number(_moved_bytes(group) / ours.median() / bandwidth, ".0%")
            lines.append([f"{shape} {dtype}", _micro(ours.median()), *map(_number, ratios), copied])
    header = ["Batch", "µs", *(f"Share of {CONTENDERS[other].lower()}" for other in by_hand)]
    header += ["Share of float32", "Bandwidth, of copy"]
    return _table(f"{title}: the time of {CONTENDERS[name]}", header, lines)


def memory(results: Results) -> str:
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


def replay(results: Results, bandwidth: float) -> str:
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


def training(results: Results, title: str, key: str) -> str:
    results = results.having(key)
    others = [name for name in results.values("contender") if name != "plain"]
    lines = [
        [model, _plain_time(group, key), *(_number(group.share(name, key=key)) for name in others)]
        for model, group in results.each("model_name")
    ]
    header = ["Model", "Cross-entropy, µs", *(CONTENDERS[name] for name in others)]
    return _table(f"{title}, as a share of that with cross-entropy", header, lines)


def dear_cases(results: Results) -> str:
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


def allocator(results: Results) -> str:
    lines = [
        [batch.capitalize(), state, _plain_time(group), _number(group.share("cpu"))]
        + [_faults(group.where(contender=name)) for name in ("plain", "cpu")]
        for batch, both in results.each("table", "shape")
        for state, group in both.each("state")
    ]
    header = ["Batch", "Allocator", "Cross-entropy, µs", "`cpu`, share of it"]
    header += ["Cross-entropy, page faults", "`cpu`, page faults"]
    return _table("One step in float32 with reused and with freshly mapped buffers", header, lines)


def passes(sampled: Results, bandwidth: float) -> str:
    lines = [
        [batch, _number(_moved_bytes(group) / group.median("pass_seconds") / bandwidth, ".0%")]
        for batch, group in sampled.having("pass_seconds").each("shape", "dtype", "contender")
    ]
    return _table("The sampled pass's bandwidth", ["Batch and back end", "Of copy"], lines)


def linear(results: Results) -> str:
    lines = [
        [
            shape,
            CONTENDERS[name],
            _number(each.median() * 1e3, ",.1f"),
            _number(group.share(name, of="head-plain")),
            _number((each.median("peak_bytes") - each.median("weight_bytes")) / 1e6, ",.0f"),
        ]
        for shape, group in results.each("shape")
        for name, each in group.each("contender")
    ]
    header = ["Rows x hidden x classes", "Head", "ms", "Share of unfused", "Peak MB"]
    return _table("The fused head, with peak memory beyond the weight's gradient", header, lines)


def label_check(results: Results) -> str:
    lines = [
        [shape, _number(group.share("auto", of="unchecked"), ".3f")]
        for shape, group in results.each("shape")
    ]
    return _table("The label check", ["Batch", "Share of the time without it"], lines)


def growth(results: Results, title: str) -> str:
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
