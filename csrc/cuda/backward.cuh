// The backward pass, which scales the saved gradient. Usually there is nothing to do.
//
// The gradient is taken as one flat array, so that accesses are wide whatever the class count. Each
// block has a contiguous part of it, and first tests the factors of all that part's rows at once.
// Where rows are padded, the packs that reach into the padding are left to scale_row_ends.
#pragma once

#include "primitives.cuh"

namespace softtarget::cuda {

constexpr int kBackwardThreads = 256;
constexpr int kMaxBackwardBlocks = 1024;
constexpr int kBackwardTile = 4096;        // a part is a multiple of this many elements
constexpr int kMaxBackwardPart = 1 << 30;  // so that positions in a part fit in 32 bits

// The length of that array, which ends with the last row's last class.
__host__ __device__ inline int64_t extent_of(const Backward& call) {
  return int64_t{call.rows - 1} * call.row_stride + call.classes;
}

struct RowScaling {
  float factor;
  bool is_needed;
};

SOFTTARGET_INLINE RowScaling scaling_of(const Backward& call, int row) {
  const float scale = call.scale[row], mass = (call.scale + call.rows)[row];
  const int at = call.upstream_is_per_row ? row : 0;
  const float factor = weighted(scale, load_value(call.upstream, call.upstream_dtype, at));
  // The pass has zeroed an ignored row. A row of confidence 0 also has no scale, but has a mass.
  const bool is_zeroed = scale == 0 && mass == 0;
  return {factor, call.result != call.gradient || (factor != 1 && !is_zeroed)};
}

// Where a pack starts, and the factor there.
struct PackStart {
  int row, column;
  float factor;
};

// The pack may run on into later rows.
template <typename T, int kWidth>
SOFTTARGET_INLINE Pack<T, kWidth> scale_pack(const Backward& call,
                                             const Pack<GradientOf<T>, kWidth>& pack,
                                             PackStart at) {
  float values[kWidth];
  if (at.column + kWidth <= call.classes) {
    for (int i = 0; i < kWidth; ++i) values[i] = at.factor * static_cast<float>(pack.values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kWidth; ++i, ++at.column) {
      if (i > 0 && at.column == call.classes)
        at = {at.row + 1, 0, scaling_of(call, at.row + 1).factor};
      values[i] = at.factor * static_cast<float>(pack.values[i]);
    }
  }
  return round_to_pack<T>(values);
}

// Scales `count` elements, a multiple of kWidth, from element `begin` on.
template <typename T, int kWidth>
SOFTTARGET_INLINE void scale_range(const Backward& call, int64_t begin, int count) {
  constexpr int kInFlight = 4, kStride = kBackwardThreads * kWidth;
  const auto* const from = static_cast<const GradientOf<T>*>(call.gradient) + begin;
  T* const to = static_cast<T*>(call.result) + begin;
  const unsigned row_stride = call.row_stride, classes = call.classes;
  const int first_row = begin / row_stride;
  const unsigned first_column = begin - int64_t{first_row} * row_stride;
#pragma unroll 1
  for (int first = threadIdx.x * kWidth; first < count; first += kInFlight * kStride) {
    PackStart starts[kInFlight];
    bool is_written[kInFlight];
#pragma unroll
    for (int i = 0, at = first; i < kInFlight; ++i, at += kStride) {
      const unsigned position = first_column + (at < count ? at : first);  // loads need no branch
      const int row = first_row + position / row_stride, column = position % row_stride;
      const RowScaling scaling = scaling_of(call, row);
      starts[i] = {row, column, scaling.factor};
      const bool leaves_row = position % row_stride + kWidth > classes;
      is_written[i] = at < count && (leaves_row ? row_stride == classes : scaling.is_needed);
    }
    // All loads come first: `to` may alias `from`, so the compiler cannot reorder them itself.
    Pack<GradientOf<T>, kWidth> packs[kInFlight] = {};
#pragma unroll
    for (int i = 0, at = first; i < kInFlight; ++i, at += kStride) {
      if (is_written[i]) packs[i] = load_pack<kWidth>(from + at);
    }
#pragma unroll
    for (int i = 0, at = first; i < kInFlight; ++i, at += kStride) {
      if (is_written[i]) store_pack(to + at, scale_pack<T>(call, packs[i], starts[i]));
    }
  }
}

// Scales the classes of a padded row that fill no pack. By a whole warp.
template <typename T, int kWidth>
SOFTTARGET_INLINE void scale_row_ends(const Backward& call, int row) {
  const RowScaling scaling = scaling_of(call, row);
  if (!scaling.is_needed) return;
  const int64_t start = int64_t{row} * call.row_stride;
  const auto* const from = static_cast<const GradientOf<T>*>(call.gradient) + start;
  T* const to = static_cast<T*>(call.result) + start;
  peel<kWidth>(from, call.classes).template for_each_scalar<Warp>([&](int at) {
    to[at] = scaling.factor * static_cast<float>(from[at]);
  });
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kBackwardThreads, 3) scale_rows(const Backward call, int part) {
  const int64_t begin = int64_t{blockIdx.x} * part;
  const int64_t remaining = extent_of(call) - begin;
  const int count = remaining < part ? remaining : part;
  const int first_row = begin / call.row_stride, last_row = (begin + count - 1) / call.row_stride;
  bool has_work = false;
  for (int row = first_row + threadIdx.x; row <= last_row; row += kBackwardThreads) {
    has_work |= scaling_of(call, row).is_needed;
  }
  if (!__syncthreads_or(has_work)) return;

  const int tail = count % kWidth;  // only the last part has one
  scale_range<T, kWidth>(call, begin, count - tail);
  if (call.row_stride > call.classes) {
#pragma unroll 1
    for (int row = first_row + threadIdx.x / kWarp; row <= last_row;
         row += kBackwardThreads / kWarp) {
      // A row may lie in several parts, and its ends belong to the one in which it starts.
      if (int64_t{row} * call.row_stride >= begin) scale_row_ends<T, kWidth>(call, row);
    }
  } else if (tail > 0) {
    scale_range<T, 1>(call, begin + count - tail, tail);
  }
}

}  // namespace softtarget::cuda
