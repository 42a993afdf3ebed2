// Reads the labels or the samples of a range of rows.
#pragma once

#include "../operands.h"
#include "thread_group.cuh"
#include "workspace.h"

namespace softtarget::cuda {

// Up to this many rows, each group of a pass scans the batch itself for its links and the mean's
// divisor. That is a few loads for each thread, in place of a launch.
constexpr int kFewRows = 256;

struct RowRange {
  int begin, end;
};

SOFTTARGET_INLINE RowRange rows_of_span(int span, int rows) {
  const int begin = span * kSpanRows;
  return {begin, rows - begin < kSpanRows ? rows : begin + kSpanRows};
}

SOFTTARGET_INLINE bool is_ignored(const Forward& call, int row) {
  return call.batch.labels && call.batch.labels[row] == call.rule.ignore_index;
}

// The group's threads take turns, and call step(row, values[row]) in ascending order. They load in
// batches, so that several loads are in flight.
template <typename Group, typename Step>
SOFTTARGET_INLINE void scan_rows(const int64_t* values, RowRange range, Step step) {
  constexpr int kInFlight = 8;
  const int count = range.end - range.begin, stride = Group::size();
#pragma unroll 1
  for (int first = Group::thread_rank(); first < count; first += kInFlight * stride) {
    int64_t loaded[kInFlight];
#pragma unroll
    for (int i = 0, at = first; i < kInFlight; ++i, at += stride) {
      loaded[i] = at < count ? values[range.begin + at] : 0;
    }
#pragma unroll
    for (int i = 0, at = first; i < kInFlight; ++i, at += stride) {
      if (at < count) step(range.begin + at, loaded[i]);
    }
  }
}

}  // namespace softtarget::cuda
