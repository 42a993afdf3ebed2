"""Finds the rows of a batch that belong to one sample, so that no two programs write that sample.

A dense pass must act as if it took the rows in order. So they are linked, and the program that has
a sample's first row follows the links through its other rows. A sampled table is written by each
sample's first update. In a short batch, one launch does either job by comparing all pairs of rows.
A long batch takes two launches, and time linear in the rows.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._operands import SampledTensors, Updates
from . import tiles
from .reduction import Count, count_in_first_program
from .rule import NO_LABEL, NO_ROW, LabelCheck, is_below, label_check, report_changes, row_offset
from .sampled import KernelSampledTable, KernelUpdates, kernel_updates
from .variant import IS_INTERPRETED, Int32, Int32s, Int64, Int64s, Variant, type_of

_GOLDEN_RATIO = tl.constexpr(0x9E3779B97F4A7C15)  # of 2**64, for Fibonacci hashing
_RESERVED_BY_ROW_0 = tl.constexpr(-(2**31))


class Keys(NamedTuple):
    """Rows whose mark is ``left_out`` belong to no sample."""

    samples: Int64s  # [rows]
    marks: tl.tensor  # [rows], or None
    left_out: Int64
    num_rows: Int32


class Links(NamedTuple):
    """Other rows of each row's sample, or NO_ROW."""

    first: tl.tensor
    following: tl.tensor


class Runs(NamedTuple):
    """A hash table with chaining, of the first row of each run of nearby rows of one sample."""

    bits: Int32  # of a bucket's number
    # [2**bits + rows]: the head of each bucket, NO_ROW at first; then each row's next in its chain.
    entries: Int32s


@triton.jit
def link_rows(
    keys: Keys,  # ignored rows are left out, or one program would take all the padding
    links: tl.tensor,  # [2, rows]: an earlier row, the next row
    count: Count,
    ROWS: tl.constexpr,
    OTHERS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    found = _find_links(keys, row, _load_keys(keys, row), OTHERS)
    tl.store(links + row, found.first, row < keys.num_rows)
    tl.store(links + keys.num_rows + row, found.following, row < keys.num_rows)
    count_in_first_program(count)


@triton.jit
def _find_links(keys: Keys, row: tl.tensor, key: tl.tensor, OTHERS: tl.constexpr) -> Links:
    same = tl.full((row.shape[0], OTHERS), keys.num_rows, tl.int32)
    later = same
    start = 0
    while start < keys.num_rows:  # the interpreter has no `range` with a run-time bound
        other = start + tl.arange(0, OTHERS)[None, :]
        is_same = key[:, None] == _load_keys(keys, other)
        same = tl.where(is_same, tl.minimum(other, same), same)
        later = tl.where(is_same & (other > row[:, None]), tl.minimum(other, later), later)
        start += OTHERS
    first, following = tl.min(same, 1), tl.min(later, 1)
    return Links(
        first=tl.where((key >= 0) & (first < row), first, NO_ROW),
        following=tl.where((key >= 0) & (following < keys.num_rows), following, NO_ROW),
    )


@triton.jit
def _load_keys(keys: Keys, row: tl.tensor) -> tl.tensor:
    """Each row's sample, or -1."""
    is_row = is_below(row, keys.num_rows)
    key = tl.load(keys.samples + row, is_row, other=-1)
    if keys.marks is not None:
        key = tl.where(tl.load(keys.marks + row, is_row, other=0) == keys.left_out, -1, key)
    return key


@triton.jit
def link_runs(
    keys: Keys,
    links: tl.tensor,  # [2, rows]: an earlier row, the next row
    runs: Runs,
    ROWS: tl.constexpr,
    REACH: tl.constexpr,  # the longest step within a run
) -> None:
    """Link the rows that are close together, which leaves each sample in one or more runs."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    key = _load_keys(keys, row)
    earlier = tl.full((ROWS,), NO_ROW, tl.int32)
    following = earlier
    for step in range(REACH):
        distance = REACH - step  # the nearest row comes last
        before, after = row - distance, row + distance
        earlier = tl.where((key >= 0) & (_load_keys(keys, before) == key), before, earlier)
        following = tl.where((key >= 0) & (_load_keys(keys, after) == key), after, following)
    tl.store(links + row, earlier, row < keys.num_rows)
    tl.store(links + keys.num_rows + row, following, row < keys.num_rows)
    starts_run = (key >= 0) & (earlier == NO_ROW)
    head = tl.atomic_xchg(_bucket(runs, key), row, starts_run, sem="relaxed")
    tl.store(_chain(runs, row), head, starts_run)


@triton.jit
def join_runs(keys: Keys, links: tl.tensor, runs: Runs, count: Count, ROWS: tl.constexpr) -> None:
    """Fill in the links at the ends of each run. A row touches no other row's links.

    Each end walks its bucket's whole chain, whose order varies from call to call, though a minimum
    over it does not. That is a step for each run of its sample, and so no more steps than the pass
    takes one after another for that sample's rows.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    key = _load_keys(keys, row)
    starts_run = tl.load(links + row, key >= 0, other=0) == NO_ROW
    ends_run = tl.load(links + keys.num_rows + row, key >= 0, other=0) == NO_ROW
    first = row
    following = tl.full((ROWS,), keys.num_rows, tl.int32)
    other = tl.load(_bucket(runs, key), starts_run | ends_run, other=NO_ROW)
    while tl.max(other) != NO_ROW:
        is_other = other != NO_ROW
        is_same = is_other & (tl.load(keys.samples + other, is_other) == key)
        first = tl.where(is_same, tl.minimum(other, first), first)
        following = tl.where(is_same & (other > row), tl.minimum(other, following), following)
        other = tl.load(_chain(runs, other), is_other, other=NO_ROW)
    tl.debug_barrier()  # every thread has read the links
    tl.store(links + row, first, starts_run & (first < row))
    tl.store(links + keys.num_rows + row, following, ends_run & (following < keys.num_rows))
    count_in_first_program(count)


@triton.jit
def _bucket(runs: Runs, key: tl.tensor) -> tl.tensor:
    mixed = key.to(tl.uint64) * _GOLDEN_RATIO
    return runs.entries + (mixed >> (64 - runs.bits).to(tl.uint64)).to(tl.int64)


@triton.jit
def _chain(runs: Runs, row: tl.tensor) -> tl.tensor:
    return runs.entries + (tl.cast(1, tl.int64) << runs.bits) + row


@triton.jit
def commit_rows(
    samples: tl.tensor,  # [rows]
    updates: KernelUpdates,
    table: KernelSampledTable,
    check: LabelCheck,
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
    OTHERS: tl.constexpr,
    DRAWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    keys = Keys(samples=samples, marks=updates.visits, left_out=0, num_rows=num_rows)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sample = _load_keys(keys, row)
    first = _find_links(keys, row, sample, OTHERS).first
    if check.records != 0:
        _check_labels(updates, check, row, sample, first, first != NO_ROW, sample >= 0)
    is_first = (sample >= 0) & (first == NO_ROW)
    _write(updates, table, check, row[:, None], sample[:, None], is_first[:, None], DRAWS, BLOCK)


@triton.jit
def reserve_samples(
    samples: tl.tensor,  # [rows]
    updates: KernelUpdates,
    table: KernelSampledTable,
    check: LabelCheck,
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Replace each sample's visit count with a negative number that encodes its first row."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_update = tl.load(updates.visits + row, row < num_rows, other=0) != 0
    sample = tl.load(samples + row, row < num_rows, other=0)
    previous = tl.atomic_min(
        table.visits + sample, row + _RESERVED_BY_ROW_0, is_update, sem="relaxed"
    )
    if check.records != 0:
        # The first row to arrive is compared with the table, and any other with the row whose
        # reservation it found. In any order of arpeer, that connects all of a sample's labels.
        peer = previous ^ _RESERVED_BY_ROW_0
        has_peer = is_update & is_below(peer, num_rows)
        _check_labels(updates, check, row, sample, peer, has_peer, is_update)


@triton.jit
def commit_reserved(
    samples: tl.tensor,  # [rows]
    updates: KernelUpdates,
    table: KernelSampledTable,
    check: LabelCheck,
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
    DRAWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each reserved sample, which removes the reservation. A second run changes nothing."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    visits = tl.load(updates.visits + row, row < num_rows, other=0)
    sample = tl.load(samples + row, row < num_rows, other=0)
    # Another row sees either this reservation or the new count, and neither is its own.
    is_first = tl.load(table.visits + sample, visits != 0, other=0) == row + _RESERVED_BY_ROW_0
    _write(updates, table, check, row, sample, is_first, DRAWS, BLOCK)


@triton.jit
def _check_labels(
    updates: KernelUpdates,
    check: LabelCheck,
    row: tl.tensor,
    sample: tl.tensor,
    peer: tl.tensor,
    has_peer: tl.tensor,
    is_update: tl.tensor,
) -> None:
    """Compare each label with that of a peer (another row of its sample), or else the table's."""
    before = tl.load(updates.labels + peer, has_peer, other=NO_LABEL)
    # A first row that has a label may be writing it to the table, so the others must not look.
    stored = tl.load(check.labels + sample, is_update & (before == NO_LABEL), other=NO_LABEL)
    label = tl.load(updates.labels + row, is_update, other=NO_LABEL)
    report_changes(check, sample, tl.where(before != NO_LABEL, before, stored), label, is_update)


@triton.jit
def _write(
    updates: KernelUpdates,
    table: KernelSampledTable,
    check: LabelCheck,
    row: tl.tensor,  # [rows, 1]
    sample: tl.tensor,
    is_first: tl.tensor,
    DRAWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    draw = tl.arange(0, BLOCK)[None, :]
    mask = is_first & (draw < DRAWS)
    visits = tl.load(updates.visits + row, is_first)
    drawn = tl.load(updates.drawn + row_offset(row, DRAWS) + draw, mask)
    tl.store(table.drawn + sample * DRAWS + draw, drawn, mask)
    tl.debug_barrier()  # every thread has read the sample's reservation and label
    tl.store(table.visits + sample, visits, is_first)
    if check.records != 0:
        label = tl.load(updates.labels + row, is_first, other=NO_LABEL)
        tl.store(check.labels + sample, label, label != NO_LABEL)


def link(device: int, keys: Keys, links: Tensor, count: Count) -> None:
    rows = keys.num_rows
    by_pairs, within_runs, between_runs = _link_variants(keys.marks is not None)
    if rows <= tiles.MAX_ROWS_COMPARED:
        by_pairs.launch(device, rows, keys, links, count)
        return
    bits = (2 * rows - 1).bit_length()  # two to four buckets a row
    runs = Runs(bits, links.new_full((2**bits + rows,), NO_ROW.value))
    within_runs.launch(device, rows, keys, links, runs)
    between_runs.launch(device, rows, keys, links, runs, count)


def commit(samples: Tensor, updates: Updates, table: SampledTensors) -> None:
    device, (rows, draws) = samples.get_device(), updates.drawn.shape
    arguments = (
        samples,
        kernel_updates(updates),
        KernelSampledTable(table.drawn, table.visits),
        label_check(table.labels, table.label_changes, updates.labels is not None),
        rows,
    )
    by_pairs, write = _commit_variants(draws)
    if rows <= tiles.MAX_ROWS_COMPARED:
        by_pairs.launch(device, rows, *arguments)
        return
    write.prepare(device)  # compiling or loading can fail, which must not leave reservations
    try:
        _RESERVE_VARIANT.launch(device, rows, *arguments)
        write.launch(device, rows, *arguments)
    except BaseException:  # such as KeyboardInterrupt, which must not leave reservations
        write.launch(device, rows, *arguments)
        raise


def probe(device: torch.device) -> None:
    """Raise whatever keeps Triton from compiling and launching on ``device``."""
    if not IS_INTERPRETED:
        with torch.cuda.device(device):
            target = triton.runtime.driver.active.get_current_target()
            _link_variants(True)[0].compile(target)
    elif device.type == "cuda":
        raise RuntimeError("TRITON_INTERPRET is set, so its kernels would run on the CPU")


# The interpreter's time grows with the number of programs, and hardly with their size.
_PAIRS = {"ROWS": 256 if IS_INTERPRETED else 16, "OTHERS": 512}
_COMMIT_TYPES = {
    "samples": Int64s,
    "updates": KernelUpdates,
    "table": KernelSampledTable,
    "check": LabelCheck,
    "num_rows": Int32,
}


@functools.cache
def _link_variants(has_labels: bool) -> tuple[Variant, Variant, Variant]:
    """One for a short batch, and two for a long one."""
    types = {"keys": type_of(Keys, marks=Int64s if has_labels else None), "links": Int32s}
    linked, joined = (4096, 4096) if IS_INTERPRETED else (128, 256)
    return (
        _variant(link_rows, {**types, "count": Count}, _PAIRS),
        _variant(link_runs, {**types, "runs": Runs}, {"ROWS": linked, "REACH": tiles.RUN_REACH}, 4),
        _variant(join_runs, {**types, "runs": Runs, "count": Count}, {"ROWS": joined}),
    )


@functools.cache
def _commit_variants(draws: int) -> tuple[Variant, Variant]:
    """One for a short batch, and the second of the two for a long one."""
    block = tiles.next_power_of_2(draws)
    rows = 256 if IS_INTERPRETED else 1024 // max(block, 4)
    return (
        _variant(commit_rows, _COMMIT_TYPES, {**_PAIRS, "DRAWS": draws, "BLOCK": block}),
        _variant(commit_reserved, _COMMIT_TYPES, {"ROWS": rows, "DRAWS": draws, "BLOCK": block}),
    )


def _variant(
    kernel: Any, types: dict[str, Any], constants: dict[str, int], warps: int = 8
) -> Variant:
    return Variant(kernel, types, constants, warps=warps, rows=constants["ROWS"])


_RESERVE_VARIANT = _variant(reserve_samples, _COMMIT_TYPES, {"ROWS": 256})
