// Which kernels run, and with what grid and block. `launch(kernel, shape, arguments...)` starts
// one: on a GPU in api.cu, and on the CPU in the tests' emulator.
#pragma once

#include <algorithm>

#include "dense_kernel.cuh"
#include "link_kernel.cuh"
#include "scale_kernels.cuh"

namespace softtarget::cuda {

struct LaunchShape {
  int blocks, group_size, groups_per_block;
};

inline int divide_up(int count, int size) { return (count + size - 1) / size; }

// `wanted` threads, rounded up to a multiple of `step` and clamped to [low, high].
inline int threads_for(int wanted, int step, int low, int high) {
  return std::clamp(divide_up(wanted, step) * step, low, high);
}

// One group for each row, large enough to hold it in one chunk, up to `max_threads`. The group's
// size does not depend on the row count, so a row's sums have the same bits in any batch.
template <typename Tiling>
LaunchShape group_per_row(int rows, int classes, int max_threads) {
  const int wanted = divide_up(classes, Tiling::kPerThread);
  const int size = threads_for(wanted, Tiling::kLanes, Tiling::kLanes, max_threads);
  const int groups = size > kWarp ? 1 : kSmallBlock / size;
  return {divide_up(rows, groups), size, groups};
}

inline bool is_pack_aligned(const void* values, DType dtype = DType::kFloat32) {
  return reinterpret_cast<uintptr_t>(values) % (kWidePack * (dtype == DType::kFloat32 ? 4 : 2)) ==
         0;
}

// Calls function(a value of the logits' type, a Tiling), with the first config that holds
// `classes`, or else the last.
template <typename Config, typename... Longer, typename Function>
void with_tiling(DType dtype, int classes, bool is_aligned, Function function) {
  if constexpr (sizeof...(Longer) > 0) {
    if (classes > Config::kMaxClasses)
      return with_tiling<Longer...>(dtype, classes, is_aligned, function);
  }
  const auto with_type = [&](auto tiling) {
    if (dtype == DType::kFloat32) function(float{}, tiling);
    if (dtype == DType::kBFloat16) function(__nv_bfloat16{}, tiling);
    if (dtype == DType::kFloat16) function(__half{}, tiling);
  };
  if (is_aligned && classes % kWidePack == 0) return with_type(Tiling<Config, kWidePack>{});
  with_type(Tiling<Config, 1>{});
}

template <bool kHasOptions, typename... Configs, typename Launch>
void launch_dense_rows(const DenseForward& call, const Workspace& workspace, bool is_chained,
                       const Launch& launch) {
  const Batch& batch = call.batch;
  const bool is_aligned = is_pack_aligned(batch.logits, batch.dtype) &&
                          is_pack_aligned(batch.probabilities) &&
                          is_pack_aligned(call.rule.weight) && is_pack_aligned(call.table.ema) &&
                          is_pack_aligned(call.outputs.gradient);
  with_tiling<Configs...>(batch.dtype, batch.classes, is_aligned, [&](auto type, auto tiling) {
    using Chosen = decltype(tiling);
    const LaunchShape shape =
        group_per_row<Chosen>(batch.rows, batch.classes, Chosen::kMaxGroupSize);
    launch(dense_rows<decltype(type), Chosen, kHasOptions>, shape, call, constants_of(call),
           workspace, is_chained);
  });
}

template <typename Launch>
void launch_dense_pass(const DenseForward& call, const Workspace& workspace, bool is_linked,
                       const Launch& launch) {
  const Batch& batch = call.batch;
  const bool is_chained = call.rule.action != Action::kRead && batch.rows > 1;
  if (is_chained && !is_linked) {
    const int threads = threads_for(batch.rows / 4, kWarp, kLinkBlockRows, kMaxThreads);
    launch(link_rows, LaunchShape{divide_up(batch.rows, kLinkBlockRows), threads, 1}, call,
           workspace);
  }
  if (batch.rows > 0 && (call.rule.weight || batch.probabilities)) {
    launch_dense_rows<true, ShortRows, OptionRows, ChunkedRows>(call, workspace, is_chained,
                                                                launch);
  } else if (batch.rows > 0) {
    launch_dense_rows<false, ShortRows, WarpRows, BlockRows, ChunkedRows>(call, workspace,
                                                                          is_chained, launch);
  }
  if (call.outputs.loss && call.outputs.reduction != Reduction::kNone) {
    const int threads = threads_for(batch.rows / 8, kWarp, kWarp, kMaxThreads);
    launch(reduce_rows, LaunchShape{1, threads, 1}, call, workspace);
  }
}

template <typename Launch>
void launch_backward(const Backward& call, const Launch& launch) {
  if (call.rows == 0) return;
  const bool is_aligned = is_pack_aligned(call.gradient) && is_pack_aligned(call.result);
  with_tiling<ShortRows, ChunkedRows>(
      call.dtype, call.classes, is_aligned, [&](auto type, auto tiling) {
        using Chosen = decltype(tiling);
        // Small groups: the factor is usually 1, and then starting threads is the only cost.
        const LaunchShape shape = group_per_row<Chosen>(call.rows, call.classes, kSmallBlock);
        launch(scale_rows<decltype(type), Chosen>, shape, call);
      });
}

}  // namespace softtarget::cuda
