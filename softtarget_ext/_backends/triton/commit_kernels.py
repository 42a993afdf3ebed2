"""Writes each sample's first update to a sampled table.

In a short batch, ``commit_rows`` finds the first rows by comparing all pairs. A long one takes two
launches, and time linear in the rows: ``claim_samples`` replaces each sample's visit count with a
claim, a negative number that encodes its first row, and ``write_claimed`` lets that row write the
sample, which removes the claim.
"""

import triton
import triton.language as tl

from .batch import NO_ROW, is_below
from .label_check import NO_LABEL, LabelCheck, report_changes
from .link_kernel import Keys, find_relatives, load_keys
from .sampled_kernel import KernelSampledTable, KernelUpdates

_CLAIM_OF_ROW_0 = tl.constexpr(-(2**31))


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
    sample = load_keys(keys, row)
    first = find_relatives(keys, row, sample, OTHERS).first
    if check.is_on != 0:
        _check_labels(updates, check, row, sample, first, first != NO_ROW, sample >= 0)
    is_first = (sample >= 0) & (first == NO_ROW)
    _write(updates, table, check, row[:, None], sample[:, None], is_first[:, None], DRAWS, BLOCK)


@triton.jit
def claim_samples(
    samples: tl.tensor,  # [rows]
    updates: KernelUpdates,
    table: KernelSampledTable,
    check: LabelCheck,
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_update = tl.load(updates.visits + row, row < num_rows, other=0) != 0
    sample = tl.load(samples + row, row < num_rows, other=0)
    previous = tl.atomic_min(table.visits + sample, row + _CLAIM_OF_ROW_0, is_update, sem="relaxed")
    if check.is_on != 0:
        # The first row to arrive is compared with the table, and any other with the row whose
        # claim it found. In any order of arrival, that connects all of a sample's labels.
        rival = previous ^ _CLAIM_OF_ROW_0
        has_rival = is_update & is_below(rival, num_rows)
        _check_labels(updates, check, row, sample, rival, has_rival, is_update)


@triton.jit
def write_claimed(
    samples: tl.tensor,  # [rows]
    updates: KernelUpdates,
    table: KernelSampledTable,
    check: LabelCheck,
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
    DRAWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Running it again changes nothing."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    visits = tl.load(updates.visits + row, row < num_rows, other=0)
    sample = tl.load(samples + row, row < num_rows, other=0)
    # Another row sees either this claim or the new count, and neither is a claim of its own.
    holds_claim = tl.load(table.visits + sample, visits != 0, other=0) == row + _CLAIM_OF_ROW_0
    _write(updates, table, check, row, sample, holds_claim, DRAWS, BLOCK)


@triton.jit
def _check_labels(
    updates: KernelUpdates,
    check: LabelCheck,
    row: tl.tensor,
    sample: tl.tensor,
    rival: tl.tensor,
    has_rival: tl.tensor,
    is_update: tl.tensor,
) -> None:
    """Compare each row's label with its rival's, or with the table's if that has none."""
    before = tl.load(updates.labels + rival, has_rival, other=NO_LABEL)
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
    drawn = tl.load(updates.drawn + row.to(tl.int64) * DRAWS + draw, mask)
    tl.store(table.drawn + sample * DRAWS + draw, drawn, mask)
    tl.debug_barrier()  # every thread has read the sample's claim and label
    tl.store(table.visits + sample, visits, is_first)
    if check.is_on != 0:
        label = tl.load(updates.labels + row, is_first, other=NO_LABEL)
        tl.store(check.labels + sample, label, label != NO_LABEL)
