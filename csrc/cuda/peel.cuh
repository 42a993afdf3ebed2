// Splits a range at any alignment into a scalar head, aligned packs and a scalar tail.
#pragma once

#include <cstdint>

#include "../inline.h"

namespace softtarget::cuda {

// How many elements `values` lies past the start of a pack.
template <int kWidth, typename T>
SOFTTARGET_INLINE int misalignment(const T* values) {
  return reinterpret_cast<uintptr_t>(values) / sizeof(T) % kWidth;
}

// The range is [0, end). The group's threads take turns, and call step(an element's index).
struct PeeledRange {
  int packs_begin, packs_end, end;

  template <typename Group, typename Step>
  SOFTTARGET_INLINE void for_each_scalar(Step step) const {
    const int packed = packs_end - packs_begin;
#pragma unroll 1
    for (int at = Group::thread_rank(); at < end - packed; at += Group::size()) {
      step(at < packs_begin ? at : at + packed);
    }
  }

  template <typename Group, int kWidth, typename Step>
  SOFTTARGET_INLINE void for_each_pack(Step step) const {
    const int stride = Group::size() * kWidth;
#pragma unroll 1
    for (int at = packs_begin + Group::thread_rank() * kWidth; at < packs_end; at += stride)
      step(at);
  }
};

template <int kWidth, typename T>
SOFTTARGET_INLINE PeeledRange peel(const T* values, int count) {
  const int head = (kWidth - misalignment<kWidth>(values)) % kWidth;
  if (count <= head) return {count, count, count};
  return {head, count - (count - head) % kWidth, count};
}

}  // namespace softtarget::cuda
