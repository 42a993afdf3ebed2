"""Links the rows of each sample in a long batch, as ``link_kernel.py`` does in a short one.

``link_runs`` links the rows that are close together, which leaves each sample in one or more runs.
The first row of each run goes into a hash table, where ``join_runs`` finds the runs before and
after it. The order of a bucket's chain varies from call to call, but a minimum over it does not.

Each end of a run walks its bucket's whole chain. That is a step for each run of its sample, and so
no more steps than the pass takes one after another for that sample's rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .batch import NO_ROW
from .divisor import Count, count_in_first_program
from .link_kernel import Keys, load_keys

_GOLDEN_RATIO = tl.constexpr(0x9E3779B97F4A7C15)  # of 2**64, for Fibonacci hashing


class Runs(NamedTuple):
    """A hash table with chaining."""

    bits: tl.tensor  # of a bucket's number
    # [2**bits + rows]: the head of each bucket, NO_ROW at first; then each row's next in its chain.
    entries: tl.tensor


@triton.jit
def link_runs(
    keys: Keys,
    links: tl.tensor,  # [2, rows]: an earlier row, the next row
    runs: Runs,
    ROWS: tl.constexpr,
    REACH: tl.constexpr,  # the longest step within a run
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    key = load_keys(keys, row)
    earlier = tl.full((ROWS,), NO_ROW, tl.int32)
    following = earlier
    for step in range(REACH):
        distance = REACH - step  # the nearest row comes last
        before, after = row - distance, row + distance
        earlier = tl.where((key >= 0) & (load_keys(keys, before) == key), before, earlier)
        following = tl.where((key >= 0) & (load_keys(keys, after) == key), after, following)
    tl.store(links + row, earlier, row < keys.num_rows)
    tl.store(links + keys.num_rows + row, following, row < keys.num_rows)
    starts_run = (key >= 0) & (earlier == NO_ROW)
    head = tl.atomic_xchg(_bucket(runs, key), row, starts_run, sem="relaxed")
    tl.store(_chain(runs, row), head, starts_run)


@triton.jit
def join_runs(keys: Keys, links: tl.tensor, runs: Runs, count: Count, ROWS: tl.constexpr) -> None:
    """Fill in the links at the ends of each run. A row touches no other row's links."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    key = load_keys(keys, row)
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
