// Links each row to the next row of its sample (see links.h). Ignored rows link to nothing, or a
// batch full of padding would be one long serial chain.
//
// A block puts the samples of its own rows in a hash set in shared memory, then looks up the rest
// of its span there. That needs no zeroed global memory. A second launch joins the chains of
// several spans through a hash table. Integer atomics give the same links in any order.
#pragma once

#include "../links.h"
#include "row_scan.cuh"

namespace softtarget::cuda {

constexpr int kLinkBlockRows = 256;
static_assert(kSpanRows % kLinkBlockRows == 0);

class SampleSet {
 public:
  static constexpr int kBits = 11, kSlots = 1 << kBits;  // sparse, so that a miss is one probe
  static constexpr int kAbsent = -1;

  SOFTTARGET_INLINE void clear(int slot) { keys_[slot] = kEmpty; }

  // The sample's slot. `was_present` is set if another row has it too.
  SOFTTARGET_INLINE int insert(int64_t sample, bool& was_present) {
    const unsigned long long key = sample;
    for (int slot = hash_sample(sample, kBits);; slot = (slot + 1) % kSlots) {
      const unsigned long long held = atomicCAS(&keys_[slot], kEmpty, key);
      was_present = held == key;
      if (held == kEmpty || was_present) return slot;
    }
  }

  SOFTTARGET_INLINE int find(int64_t sample) const {
    for (int slot = hash_sample(sample, kBits);; slot = (slot + 1) % kSlots) {
      if (keys_[slot] == kEmpty) return kAbsent;
      if (keys_[slot] == static_cast<unsigned long long>(sample)) return slot;
    }
  }

 private:
  static constexpr unsigned long long kEmpty = ~0ull;
  unsigned long long keys_[kSlots];
};

// The pass asserts on a negative sample.
SOFTTARGET_INLINE bool is_linkable(const Forward& call, int row, int64_t sample) {
  return !is_ignored(call, row) && sample >= 0;
}

// By a block of at least kLinkBlockRows threads. It also empties its rows' part of the hash table.
SOFTTARGET_INLINE void link_in_span(const Forward& call, const Workspace& workspace) {
  constexpr int kSlots = SampleSet::kSlots;
  __shared__ SampleSet own_samples;
  __shared__ int last_before[kSlots], first_after[kSlots], last_after[kSlots];
  __shared__ int slot_of[kLinkBlockRows];
  const int rows = call.batch.rows, threads = blockDim.x, thread = threadIdx.x;
  const int begin = blockIdx.x * kLinkBlockRows;
  const bool has_row = thread < kLinkBlockRows && thread < rows - begin;
  const int row = has_row ? begin + thread : kNoRow;

  // Loaded first, so that clearing the set hides the latency.
  const int64_t sample = has_row ? call.batch.samples[row] : -1;
  const bool links = has_row && is_linkable(call, row, sample);
  for (int slot = thread; slot < kSlots; slot += threads) {
    own_samples.clear(slot);
    last_before[slot] = last_after[slot] = kNoRow;
    first_after[slot] = rows;
  }
  __syncthreads();

  bool was_present = false;
  const int slot = links ? own_samples.insert(sample, was_present) : SampleSet::kAbsent;
  if (thread < kLinkBlockRows) slot_of[thread] = slot;
  const bool block_has_repeats = __syncthreads_or(was_present);

  const RowRange span = rows_of_span(begin / kSpanRows, rows);
  scan_rows<ThreadGroup<kWarp>>(call.batch.samples, span, [&](int other, int64_t its_sample) {
    if (its_sample < 0 || (other >= begin && other - begin < kLinkBlockRows)) return;
    const int found = own_samples.find(its_sample);
    if (found == SampleSet::kAbsent || is_ignored(call, other)) return;
    if (other < begin) {
      atomicMax(&last_before[found], other);
    } else {
      atomicMin(&first_after[found], other);
      atomicMax(&last_after[found], other);
    }
  });
  __syncthreads();

  if (!has_row) return;
  bool has_earlier = links && last_before[slot] != kNoRow;
  int next = links ? first_after[slot] : rows;
  int last = links && last_after[slot] != kNoRow ? last_after[slot] : row;
  if (links && block_has_repeats) {
    for (int other = 0; other < kLinkBlockRows; ++other) {
      if (slot_of[other] != slot) continue;
      if (other < thread) has_earlier = true;
      if (other > thread && begin + other < next) next = begin + other;
      if (begin + other > last) last = begin + other;
    }
  }
  workspace.is_repeat[row] = has_earlier;
  workspace.next[row] = next < rows ? next : kNoRow;
  if (rows <= kSpanRows) return;
  workspace.last_in_span[row] = last;
  for (int i = 0; i < kSlotsPerRow; ++i) workspace.first_rows[int64_t{rows} * i + row] = kNoRow;
}

// The slot of the row's sample in the hash table, or null if the row has just taken an empty one. A
// slot holds a row, whose sample is its key. Its row may change, but never its key.
SOFTTARGET_INLINE int32_t* find_or_insert(const Batch& batch, int32_t* first_rows, int row) {
  const int64_t sample = batch.samples[row];
  const uint32_t slots = static_cast<uint32_t>(batch.rows) * kSlotsPerRow;
  uint32_t slot = uint64_t{hash_sample(sample, 32)} * slots >> 32;
  for (;; slot = slot + 1 < slots ? slot + 1 : 0) {
    const int32_t held = atomicCAS(&first_rows[slot], kNoRow, row);
    if (held == kNoRow) return nullptr;
    if (batch.samples[held] == sample) return &first_rows[slot];
  }
}

// By a thread for each row. A sample's first row in each span inserts that span's chain into the
// sample's sorted list: a link keeps the lower of two rows, and the higher moves on to the end of
// the lower's chain. Each chain is always held by one link or one thread, and links point only
// forwards, so any order of steps gives the same list. A thread takes at most a step for each span,
// and reads what others write only through atomics, so it needs no fence.
SOFTTARGET_INLINE void link_across_spans(const Forward& call, const Workspace& workspace) {
  int row = blockIdx.x * kLinkBlockRows + threadIdx.x;
  if (row >= call.batch.rows) return;
  // No other thread marks this row as a repeat before this one has inserted it.
  if (workspace.is_repeat[row] || !is_linkable(call, row, call.batch.samples[row])) return;
  int32_t* link = find_or_insert(call.batch, workspace.first_rows, row);
  while (link) {
    // As an unsigned number, kNoRow is higher than any row.
    const int held = atomicMin(reinterpret_cast<unsigned*>(link), static_cast<unsigned>(row));
    if (held == kNoRow) return;
    link = &workspace.next[workspace.last_in_span[held < row ? held : row]];
    if (held > row) row = held;
    atomicExch(&workspace.is_repeat[row], 1);
  }
}

// The links as a group of the pass reads them. A batch of few rows has none, and is scanned.

template <typename Group>
SOFTTARGET_INLINE int find_first_row(const Forward& call, int64_t sample, RowRange range) {
  int first = INT32_MAX;
  scan_rows<Group>(call.batch.samples, range, [&](int row, int64_t its_sample) {
    if (its_sample == sample && row < first && !is_ignored(call, row)) first = row;
  });
  first = Group::min(first);
  return first == INT32_MAX ? kNoRow : first;
}

template <typename Group>
SOFTTARGET_INLINE bool is_repeat(const Forward& call, const Workspace& workspace, int row,
                                 int64_t sample) {
  if (call.batch.rows > kFewRows) return workspace.is_repeat[row];
  return find_first_row<Group>(call, sample, {0, row}) != kNoRow;
}

template <typename Group>
SOFTTARGET_INLINE int next_row(const Forward& call, const Workspace& workspace, int row,
                               int64_t sample) {
  if (call.batch.rows > kFewRows) return workspace.next[row];
  return find_first_row<Group>(call, sample, {row + 1, call.batch.rows});
}

}  // namespace softtarget::cuda
