// The mean's divisor, counted from the labels before the pass. The pass divides the gradient by it,
// so that ignored rows and class weights leave backward nothing to do.
//
// Nothing depends on the count being right: reduce_rows compares it with the sum of the rows'
// shares, and puts any difference in their scales.
#pragma once

#include "../rule.h"
#include "row_scan.cuh"

namespace softtarget::cuda {

// With probability targets the divisor is the row count. Confidences come only from the pass.
__host__ __device__ inline bool counts_divisor(const Forward& call) {
  return call.outputs.reduction == Reduction::kMean && call.batch.rows > 0 && call.batch.labels &&
         !call.rule.weighs_by_confidence;
}

template <typename Group>
SOFTTARGET_INLINE double count_shares(const Forward& call, RowRange range) {
  double sum[1] = {};
  scan_rows<Group>(call.batch.labels, range, [&](int, int64_t label) {
    // The pass asserts on a label out of range.
    if (label == call.rule.ignore_index || label < 0 || label >= call.batch.classes) return;
    sum[0] += call.rule.weight ? call.rule.weight[label] : 1.0f;
  });
  Group::sum(sum);
  return sum[0];
}

// By a whole block.
SOFTTARGET_INLINE void count_span(const Forward& call, const Workspace& workspace, int span) {
  using Group = ThreadGroup<kWarp>;
  const double count = count_shares<Group>(call, rows_of_span(span, call.batch.rows));
  if (Group::thread_rank() == 0) workspace.divisors[span] = count;
}

// By a whole block. The first span's count becomes the batch's.
SOFTTARGET_INLINE void count_across_spans(const Workspace& workspace, int spans) {
  using Group = ThreadGroup<kWarp>;
  double sum[1] = {};
  for (int span = Group::thread_rank(); span < spans; span += Group::size()) {
    sum[0] += workspace.divisors[span];
  }
  Group::sum(sum);
  if (Group::thread_rank() == 0) workspace.divisors[0] = sum[0];
}

// The row count stands in for a count that is 0, not finite, or so far from 1 that its reciprocal
// could make the gradient's terms overflow or underflow.
SOFTTARGET_INLINE double usable_divisor(double count, int rows) {
  return 0x1p-40 <= count && count <= 0x1p40 ? count : rows;
}

// What the pass multiplies the gradient by. Every thread of every group that has a row calls it.
template <typename Group>
SOFTTARGET_INLINE float gradient_scale(const Forward& call, const Constants& constants,
                                       const Workspace& workspace) {
  if (!counts_divisor(call)) return constants.scale;
  const int rows = call.batch.rows;
  double count;
  if (rows <= kFewRows) {
    count = count_shares<Group>(call, {0, rows});  // the same bits in every group
    if (Group::row() == 0 && Group::thread_rank() == 0) workspace.divisors[0] = count;
  } else {
    count = workspace.divisors[0];
  }
  return 1 / static_cast<float>(usable_divisor(count, rows));
}

// What the pass of a mean has divided the gradient by.
SOFTTARGET_INLINE double assumed_divisor(const Forward& call, const Workspace& workspace) {
  const int rows = call.batch.rows;
  return counts_divisor(call) ? usable_divisor(workspace.divisors[0], rows) : rows;
}

}  // namespace softtarget::cuda
