// Which kernels run, and in what shape. `launch(kernel, shape, arguments...)` starts one: on a GPU
// in api.cu, and on the CPU in the tests' emulator.
#pragma once

#include <algorithm>

#include "dense_kernel.cuh"
#include "link_kernel.cuh"
#include "scale_kernels.cuh"

namespace softtarget::cuda {

struct Shape {
  int blocks, group_size, groups_per_block;
};

inline int divide_up(int count, int size) { return (count + size - 1) / size; }

// `wanted` threads, rounded up to a multiple of `step` and held between `least` and `most`.
inline int threads_for(int wanted, int step, int least, int most) {
  return std::clamp(divide_up(wanted, step) * step, least, most);
}

// Groups that hold a row in one chunk if `most_threads` can. Their size depends on the class count
// alone, so a row's sums have the same bits in any batch.
template <typename Tiling>
Shape group_per_row(int rows, int classes, int most_threads) {
  const int wanted = divide_up(classes, Tiling::kPerThread);
  const int size = threads_for(wanted, Tiling::kLanes, Tiling::kLanes, most_threads);
  const int groups = size > kWarp ? 1 : kSharedBlock / size;
  return {divide_up(rows, groups), size, groups};
}

inline bool starts_on_pack(const void* values, DType dtype = DType::kFloat32) {
  return reinterpret_cast<uintptr_t>(values) % (kWidePack * (dtype == DType::kFloat32 ? 4 : 2)) ==
         0;
}

// Calls function(a value of the element type, a Tiling), with the first kind of row that holds
// `classes`, or else the last.
template <typename Kind, typename... Longer, typename Function>
void with_tiling(DType dtype, int classes, bool is_aligned, Function function) {
  if constexpr (sizeof...(Longer) > 0) {
    if (classes > Kind::kMostClasses)
      return with_tiling<Longer...>(dtype, classes, is_aligned, function);
  }
  const auto with_type = [&](auto tiling) {
    if (dtype == DType::kFloat32) function(float{}, tiling);
    if (dtype == DType::kBFloat16) function(__nv_bfloat16{}, tiling);
    if (dtype == DType::kFloat16) function(__half{}, tiling);
  };
  if (is_aligned && classes % kWidePack == 0) return with_type(Tiling<Kind, kWidePack>{});
  with_type(Tiling<Kind, 1>{});
}

template <bool kHasOptions, typename... Kinds, typename Launch>
void launch_visits(const DenseForward& call, const Workspace& workspace, bool is_chained,
                   const Launch& launch) {
  const Batch& batch = call.batch;
  const bool is_aligned = starts_on_pack(batch.logits, batch.dtype) &&
                          starts_on_pack(batch.probabilities) && starts_on_pack(call.rule.weight) &&
                          starts_on_pack(call.table.ema) && starts_on_pack(call.outputs.gradient);
  with_tiling<Kinds...>(batch.dtype, batch.classes, is_aligned, [&](auto type, auto tiling) {
    using L = decltype(tiling);
    const Shape shape = group_per_row<L>(batch.rows, batch.classes, L::kMaxGroupSize);
    launch(dense_rows<decltype(type), L, kHasOptions>, shape, call, constants_of(call), workspace,
           is_chained);
  });
}

template <typename Launch>
void launch_dense_pass(const DenseForward& call, const Workspace& workspace, bool is_linked,
                       const Launch& launch) {
  const Batch& batch = call.batch;
  const bool is_chained = call.rule.action != Action::kRead && batch.rows > 1;
  if (is_chained && !is_linked) {
    const int threads = threads_for(batch.rows / 4, kWarp, kTileRows, kMaxThreads);
    launch(link_rows, Shape{divide_up(batch.rows, kTileRows), threads, 1}, call, workspace);
  }
  if (batch.rows > 0 && (call.rule.weight || batch.probabilities)) {
    launch_visits<true, ShortRows, OptionRows, ChunkedRows>(call, workspace, is_chained, launch);
  } else if (batch.rows > 0) {
    launch_visits<false, ShortRows, WarpRows, BlockRows, ChunkedRows>(call, workspace, is_chained,
                                                                      launch);
  }
  if (call.outputs.loss && call.outputs.reduction != Reduction::kNone) {
    const int threads = threads_for(batch.rows / 8, kWarp, kWarp, kMaxThreads);
    launch(reduce_rows, Shape{1, threads, 1}, call, workspace);
  }
}

template <typename Launch>
void launch_backward(const Backward& call, const Launch& launch) {
  if (call.rows == 0) return;
  const bool is_aligned = starts_on_pack(call.gradient) && starts_on_pack(call.result);
  with_tiling<ShortRows, ChunkedRows>(
      call.dtype, call.classes, is_aligned, [&](auto type, auto tiling) {
        using L = decltype(tiling);
        // Small groups, because most calls find a factor of 1, and then the cost is in starting
        // threads.
        const Shape shape = group_per_row<L>(call.rows, call.classes, kSharedBlock);
        launch(scale_rows<decltype(type), L>, shape, call);
      });
}

}  // namespace softtarget::cuda
