// Links each row to the previous and next row of its sample (see links.h).
//
// A block puts the samples of its own rows in a hash set in shared memory, then looks up every
// other row's sample there. That needs no zeroed global memory, and integer atomics are
// deterministic.
#pragma once

#include "../links.h"
#include "api.h"
#include "thread_group.cuh"

namespace softtarget::cuda {

constexpr int kLinkBlockRows = 256;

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

// Ignored rows link to nothing, or a batch full of padding would be one long serial chain.
SOFTTARGET_INLINE bool is_ignored(const Forward& call, int row) {
  return call.batch.labels && call.batch.labels[row] == call.rule.ignore_index;
}

// Blocks have at least kLinkBlockRows threads.
__global__ void __launch_bounds__(kMaxThreads, 1)
    link_rows(const Forward call, const Workspace workspace) {
  __shared__ SampleSet own_samples;
  __shared__ int last_before[SampleSet::kSlots], first_after[SampleSet::kSlots];
  __shared__ int slot_of[kLinkBlockRows];
  const int rows = call.batch.rows, threads = blockDim.x, thread = threadIdx.x;
  const int begin = blockIdx.x * kLinkBlockRows, row = begin + thread;
  const bool has_row = thread < kLinkBlockRows && row < rows;

  // Loaded first, so that clearing the set hides the latency. dense_rows asserts on negatives.
  const int64_t sample = has_row ? call.batch.samples[row] : -1;
  const bool is_linkable = has_row && !is_ignored(call, row) && sample >= 0;
  for (int slot = thread; slot < SampleSet::kSlots; slot += threads) {
    own_samples.clear(slot);
    last_before[slot] = kNoRow;
    first_after[slot] = rows;
  }
  __syncthreads();

  bool is_repeat = false;
  const int slot = is_linkable ? own_samples.insert(sample, is_repeat) : SampleSet::kAbsent;
  if (thread < kLinkBlockRows) slot_of[thread] = slot;
  const bool block_has_repeats = __syncthreads_or(is_repeat);

  constexpr int kInFlight = 8;
  for (int first = thread; first < rows; first += kInFlight * threads) {
    int64_t others[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int other = first + i * threads;
      const bool is_outside = other < begin || (other >= begin + kLinkBlockRows && other < rows);
      others[i] = is_outside ? call.batch.samples[other] : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int other = first + i * threads;
      const int found = others[i] < 0 ? SampleSet::kAbsent : own_samples.find(others[i]);
      if (found == SampleSet::kAbsent || is_ignored(call, other)) continue;
      if (other < begin) {
        atomicMax(&last_before[found], other);
      } else {
        atomicMin(&first_after[found], other);
      }
    }
  }
  __syncthreads();

  if (!has_row) return;
  int previous = is_linkable ? last_before[slot] : kNoRow;
  int next = is_linkable ? first_after[slot] : rows;
  if (is_linkable && block_has_repeats) {
    for (int other = 0; other < kLinkBlockRows; ++other) {
      if (slot_of[other] != slot) continue;
      if (other < thread) previous = begin + other;
      if (other > thread && begin + other < next) next = begin + other;
    }
  }
  workspace.previous[row] = previous;
  workspace.next[row] = next < rows ? next : kNoRow;
}

}  // namespace softtarget::cuda
