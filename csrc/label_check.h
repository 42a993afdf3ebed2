// The label check, stated once for the CPU and CUDA kernels.
#pragma once

#include "inline.h"
#include "operands.h"

namespace softtarget {

SOFTTARGET_INLINE bool is_first_change(LabelChanges& changes) {
#ifdef __CUDACC__
  return atomicAdd(reinterpret_cast<unsigned long long*>(&changes.count), 1ull) == 0;
#else
  return __atomic_fetch_add(&changes.count, 1, __ATOMIC_RELAXED) == 0;
#endif
}

// Reports a sample whose label is not the one that it had. Any number of threads may call it.
SOFTTARGET_INLINE void compare_labels(const LabelCheck& check, int64_t sample, int32_t before,
                                      int32_t after) {
  if (before == after || before == kNoLabel || !is_first_change(*check.changes)) return;
  check.changes->sample = sample;
  check.changes->before = before;
  check.changes->after = after;
}

}  // namespace softtarget
