// The CPU kernels' entry points, of which there is one set for each instruction set.
#pragma once

#include "../links.h"
#include "../operands.h"

namespace softtarget::cpu {

constexpr int64_t kIgnored = -1;

// One row's bookkeeping. Kernels address the table through `sample` alone, which was copied as it
// was checked, so a thread that edits the caller's index meanwhile cannot send them out of bounds.
struct RowState {
  int64_t sample = kIgnored;
  int32_t previous = kNoRow, next = kNoRow;
  float share = 0;  // of the mean's divisor
  float loss = 0;
};

// A thread's workspace: a row rounded up to whole vectors, and then a float for each of its blocks.
static inline int64_t workspace_floats(int classes) {
  return int64_t{classes} + classes / 256 + 32;
}

struct Kernel {
  // Takes the chains that start in [begin, end).
  void (*dense_rows)(const DenseForward& call, RowState* rows, int begin, int end,
                     float* workspace);
  void (*sampled_rows)(const SampledForward& call, RowState* rows, int begin, int end,
                       float* workspace);
  // Writes the loss, and corrects the scales for the mean's true divisor.
  void (*reduce_rows)(const Forward& call, const RowState* rows);
  // False where backward would multiply every row, in place, by 1.
  bool (*needs_scaling)(const Backward& call);
  void (*scale_rows)(const Backward& call, int begin, int end);
};

extern const Kernel kBaseline, kAvx2, kAvx512;

}  // namespace softtarget::cpu
