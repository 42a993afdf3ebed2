// How a thread group of the sampled pass divides its dynamic shared memory.
#pragma once

#include <algorithm>

#include "../rule.h"
#include "memory.cuh"
#include "shared_memory.cuh"
#include "tiling.cuh"

namespace softtarget::cuda {

// What the second sweep needs from the first. Held in registers, it would spill while drawing.
struct RowState {
  Visit visit;
  RowResult result;
  float scale;  // of the gradient
};

template <typename T>
struct SharedArrays {
  RowState* state;
  int32_t* classes;      // [draws + 1]: the old draws, and then the label
  float* stored;         // [draws + 1]: see SparseClasses
  float* logits;         // [draws + 1]: of those classes
  int32_t* sorted;       // [draws]: the old draws in ascending order
  float* thread_masses;  // [group size]: of the dense segment; see sampled_draws.cuh
  T* window;             // see SampledRow
};

struct SharedLayout {
  // A row is loaded in windows of up to `window` classes. The last stays in shared memory for the
  // second sweep, so the short one is the first. All but the last are whole chunks, so results do
  // not depend on the window's size, which differs between devices.
  int first_window, window;
  int window_offset, group_bytes;

  // `budget` is the most bytes that the group may have.
  template <typename T>
  static SharedLayout plan(int classes, int draws, int group_size, int chunk_size, int budget) {
    const int offset =
        round_up(sizeof(RowState) + 4 * (3 * (draws + 1) + draws + group_size), kMaxPackBytes);
    const int capacity = std::min(budget - offset - kMaxPackBytes, kMaxWindowBytes) / sizeof(T);
    const int window = classes <= capacity ? classes : capacity / chunk_size * chunk_size;
    const int before_last = round_up(classes - window, chunk_size) % window;
    const int window_bytes = round_up(window * sizeof(T), kMaxPackBytes) + kMaxPackBytes;
    return {before_last > 0 ? before_last : window, window, offset, offset + window_bytes};
  }

  // This group's arrays.
  template <typename T>
  SOFTTARGET_INLINE SharedArrays<T> arrays(int draws) const {
    char* const bytes = dynamic_shared_memory() + threadIdx.y * group_bytes;
    SharedArrays<T> arrays;
    arrays.state = reinterpret_cast<RowState*>(bytes);
    arrays.classes = reinterpret_cast<int32_t*>(arrays.state + 1);
    arrays.stored = reinterpret_cast<float*>(arrays.classes + draws + 1);
    arrays.logits = arrays.stored + draws + 1;
    arrays.sorted = reinterpret_cast<int32_t*>(arrays.logits + draws + 1);
    arrays.thread_masses = reinterpret_cast<float*>(arrays.sorted + draws);
    arrays.window = reinterpret_cast<T*>(bytes + window_offset);
    return arrays;
  }
};

}  // namespace softtarget::cuda
