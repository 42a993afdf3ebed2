"""Writes each sample's first update to a sampled table, in time linear in the rows.

``claim_samples`` replaces each sample's visit count with a claim, a negative number that encodes
its first row. ``write_updates`` lets that row write the sample, which removes the claim.
"""

import triton
import triton.language as tl

from .batch import is_below
from .label_check import NO_LABEL, LabelCheck, report_changes
from .sampled_kernel import KernelSampledTable, KernelUpdates

_CLAIM_OF_ROW_0 = tl.constexpr(-(2**31))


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
        before = tl.load(
            updates.labels + rival, is_update & is_below(rival, num_rows), other=NO_LABEL
        )
        stored = tl.load(check.labels + sample, is_update, other=NO_LABEL)
        label = tl.load(updates.labels + row, is_update, other=NO_LABEL)
        report_changes(
            check, sample, tl.where(before != NO_LABEL, before, stored), label, is_update
        )


@triton.jit
def write_updates(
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

    draw = tl.arange(0, BLOCK)[None, :]
    mask = holds_claim & (draw < DRAWS)
    drawn = tl.load(updates.drawn + row.to(tl.int64) * DRAWS + draw, mask)
    tl.store(table.drawn + sample * DRAWS + draw, drawn, mask)
    if check.is_on != 0:
        label = tl.load(updates.labels + row, holds_claim, other=NO_LABEL)
        tl.store(check.labels + sample, label, label != NO_LABEL)
    tl.debug_barrier()  # every thread has read the claim
    tl.store(table.visits + sample, visits, holds_claim)
