"""The batches that a loop has drawn from a tracked loader and not yet finished with."""

import dataclasses
import threading
from collections import deque
from typing import Any

from .numbered import Samples

USE_INDEX = "wrap the data set in IndexedDataset and call criterion(input, target, index)"
TRACK_PREFETCHER = "pass the prefetcher itself to criterion.track(prefetcher, lookahead=...)"


@dataclasses.dataclass
class DrawnBatch:
    samples: Samples
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    is_seen: bool = False  # by a call of any kind, such as an evaluation
    claims: int = 0  # calls that took its sample numbers
    recorded_by: set[int] = dataclasses.field(default_factory=set)  # ids of trackers


class Window:
    """A queue of ``lookahead + 1`` batches. The loop is at the oldest, and each draw moves it on.

    All criteria that track the loader share it.
    """

    def __init__(self, dataset: Any, lookahead: int, may_be_shard: bool) -> None:
        self.dataset = dataset
        self.may_be_shard = may_be_shard
        self.lookahead = lookahead
        self.batches: deque[DrawnBatch] = deque()
        self.is_in_step = True  # no batch has been passed over without a claim
        self.is_exhausted = False
        self.claimed_by: set[int] = set()  # ids of trackers
        self._claim_counts: set[int] = set()  # of the finished batches
        self._has_advanced_by_count = False
        self._largest_batch = 0

    @property
    def current(self) -> DrawnBatch | None:
        """None while the prefetcher fills its queue, and after the last batch."""
        is_ready = len(self.batches) > (0 if self.is_exhausted else self.lookahead)
        return self.batches[0] if is_ready else None

    @property
    def is_over(self) -> bool:
        return self.is_exhausted and not self.batches

    @property
    def has_unused_full_batch(self) -> bool:
        """Whether a training loop left the epoch's last batch, though it is not a short one."""
        if not (self.is_exhausted and self.claimed_by and self.batches):
            return False
        last = self.batches[-1]
        return not last.claims and last.samples.numbers.size == self._largest_batch

    def push(self, samples: Samples) -> None:
        self._largest_batch = max(self._largest_batch, samples.numbers.size)
        if self.current is not None:
            self._advance()
        self.batches.append(DrawnBatch(samples))

    def push_end(self) -> None:
        """A draw found no batch. The loop still moves on to those that were read ahead."""
        batch = self.current
        if batch is not None and (batch.claims or not self.is_exhausted):
            self._advance()
        elif self.is_exhausted and self.claimed_by and len(self.batches) > 1:
            self.is_in_step = False
        self.is_exhausted = True

    def batch_for_call(self, tracker: int, record: bool) -> DrawnBatch:
        batch = self.current
        if batch is None:
            raise RuntimeError(
                f"track() was given lookahead={self.lookahead}, but the loader is only "
                f"{len(self.batches) - 1} batch(es) ahead of this call. Pass that as lookahead "
                f"or, if it varies, {TRACK_PREFETCHER}, or {USE_INDEX}"
            )
        if self.is_exhausted and batch.claims and self._is_next_step(batch, tracker, record):
            self._advance()
        return self.batches[0]

    def _is_next_step(self, batch: DrawnBatch, tracker: int, record: bool) -> bool:
        """A prefetcher may empty its queue without drawing, so only the calls show each step."""
        is_last = len(self.batches) == 1
        if record or (is_last and not self._has_advanced_by_count):
            return not is_last and tracker in batch.recorded_by
        if len(self._claim_counts) == 1:
            if batch.claims < max(self._claim_counts):
                return False
            if not is_last:
                self._has_advanced_by_count = True
                return True
        raise RuntimeError(
            f"with lookahead={self.lookahead}, an epoch's last batches can be told apart only if "
            f"every step makes the same number of calls: {TRACK_PREFETCHER}, or {USE_INDEX}"
        )

    def _advance(self) -> None:
        self._claim_counts.add(self.batches.popleft().claims)
