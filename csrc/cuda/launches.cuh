// Which kernels run, and with what grid and block. `launch(kernel, shape, arguments...)` starts
// one: on a GPU in api.cu, and on the CPU in the tests' emulator. `launch.shared_budget()` is the
// device's shared_memory_budget.
#pragma once

#include <algorithm>

#include "backward.cuh"
#include "batch.cuh"
#include "dense_pass.cuh"
#include "sampled_pass.cuh"

namespace softtarget::cuda {

struct LaunchShape {
  int blocks, group_size, groups_per_block;
  int shared_bytes = 0;  // dynamic
};

// An upper bound for the kernels that also have dynamic shared memory.
constexpr int kMaxStaticSharedBytes = 2304;

// The dynamic shared memory that a block may ask for: what lets two blocks share a multiprocessor,
// but at least 48 KB, which every device allows.
inline int shared_memory_budget(int bytes_per_multiprocessor) {
  constexpr int kReservedBytes = 1024;  // by the driver, for each block
  return std::max(48 * 1024, bytes_per_multiprocessor / 2 - kMaxStaticSharedBytes - kReservedBytes);
}

// `wanted` threads, rounded up to a multiple of `step` and clamped to [low, high].
inline int threads_for(int wanted, int step, int low, int high) {
  return std::clamp(round_up(wanted, step), low, high);
}

// One group for each row, with a thread for every `per_thread` classes, up to `max_threads`. The
// group's size does not depend on the row count, so a row's sums have the same bits in any batch.
template <typename Tiling>
LaunchShape group_per_row(int rows, int classes, int max_threads = Tiling::kMaxGroupSize,
                          int per_thread = Tiling::kPerThread) {
  const int wanted = divide_up(classes, per_thread);
  const int size = threads_for(wanted, Tiling::kLanes, Tiling::kLanes, max_threads);
  const int groups = size > kWarp ? 1 : kSmallBlock / size;
  return {divide_up(rows, groups), size, groups};
}

// Calls function(a value of the type).
template <typename Function>
void with_type(DType dtype, Function function) {
  if (dtype == DType::kFloat32) function(float{});
  if (dtype == DType::kBFloat16) function(__nv_bfloat16{});
  if (dtype == DType::kFloat16) function(__half{});
}

template <typename Launch>
void launch_preparation(const Forward& call, const Workspace& workspace, bool is_chained,
                        const Launch& launch) {
  const int rows = call.batch.rows, spans = count_spans(rows);
  const bool counts = counts_divisor(call);
  if (rows <= kFewRows || !(is_chained || counts)) return;
  const int link_blocks = is_chained ? divide_up(rows, kLinkBlockRows) : 0;
  const int threads = threads_for(rows / 4, kWarp, kLinkBlockRows, kMaxThreads);
  launch(prepare_spans, LaunchShape{link_blocks + (counts ? spans : 0), threads, 1}, call,
         workspace, link_blocks);
  if (spans == 1) return;
  launch(join_spans, LaunchShape{link_blocks + (counts ? 1 : 0), kLinkBlockRows, 1}, call,
         workspace, link_blocks, spans);
}

template <typename Launch>
void launch_reduction(const Forward& call, const Workspace& workspace, const Launch& launch) {
  if (!call.outputs.loss || call.outputs.reduction == Reduction::kNone) return;
  const int rows = call.batch.rows, spans = count_spans(rows);
  const int threads = threads_for(rows / 8, kWarp, kWarp, kMaxThreads);
  launch(reduce_rows, LaunchShape{spans, threads, 1}, call, workspace, spans);
}

// With the first config that holds a row, or else the last.
template <typename T, bool kHasClassInputs, typename Config, typename... Longer, typename Launch>
void launch_dense_rows(const DenseForward& call, const Workspace& workspace, bool is_chained,
                       const Launch& launch) {
  const Batch& batch = call.batch;
  if constexpr (sizeof...(Longer) > 0) {
    if (batch.classes > Config::kMaxClasses)
      return launch_dense_rows<T, kHasClassInputs, Longer...>(call, workspace, is_chained, launch);
  }
  using Wide = Tiling<Config, kWidePack>;
  const bool is_wide = batch.classes % kWidePack == 0 && !has_offset_input(call) &&
                       is_pack_aligned(call.outputs.gradient);
  LaunchShape shape = group_per_row<Wide>(batch.rows, batch.classes);
  if constexpr (Config::kIsStaged) {
    constexpr int kWarpBytes = StagedLogits<T, Wide>::kWarpBytes;
    static_assert(Wide::kMaxBlockSize / kWarp * kWarpBytes + kMaxStaticSharedBytes <= 48 * 1024);
    shape.shared_bytes = shape.group_size * shape.groups_per_block / kWarp * kWarpBytes;
  }
  launch(is_wide ? dense_rows<T, Wide, kHasClassInputs>
                 : dense_rows<T, Tiling<Config, 1>, kHasClassInputs>,
         shape, call, constants_of(call), workspace, is_chained);
}

template <typename Launch>
void launch_dense_pass(const DenseForward& call, const Workspace& workspace, const Launch& launch) {
  const Batch& batch = call.batch;
  const bool is_chained = call.rule.action != Action::kRead && batch.rows > 1;
  launch_preparation(call, workspace, is_chained, launch);
  with_type(batch.dtype, [&](auto type) {
    using T = decltype(type);
    if (batch.rows == 0) return;
    if (call.rule.weight || batch.probabilities) {
      launch_dense_rows<T, true, ShortOptionRows, BlockOptionRows, LongOptionRows>(
          call, workspace, is_chained, launch);
    } else if constexpr (sizeof(T) == 2) {
      launch_dense_rows<T, false, ShortRows, WarpRows, StagedRows, Staged<LongRows>>(
          call, workspace, is_chained, launch);
    } else {
      launch_dense_rows<T, false, ShortRows, WarpRows, BlockRows, LongRows>(call, workspace,
                                                                            is_chained, launch);
    }
  });
  launch_reduction(call, workspace, launch);
}

template <bool kHasClassInputs, typename Config, typename Launch>
void launch_sampled_rows(const SampledForward& call, const Workspace& workspace,
                         const Launch& launch) {
  using Chosen = Tiling<Config, 1>;
  const Batch& batch = call.batch;
  with_type(batch.dtype, [&](auto type) {
    using T = decltype(type);
    LaunchShape shape = group_per_row<Chosen>(batch.rows, batch.classes, Config::kMaxGroupSize,
                                              kSampledBytesPerThread / sizeof(T));
    const auto layout = SharedLayout::plan<T>(batch.classes, call.table.draws, shape.group_size,
                                              shape.group_size * Config::kPerThread,
                                              launch.shared_budget() / shape.groups_per_block);
    shape.shared_bytes = shape.groups_per_block * layout.group_bytes;
    launch(sampled_rows<T, Chosen, kHasClassInputs>, shape, call, constants_of(call), workspace,
           layout);
  });
}

template <typename Launch>
void launch_sampled_pass(const SampledForward& call, const Workspace& workspace,
                         const Launch& launch) {
  launch_preparation(call, workspace, /*is_chained=*/false, launch);
  if (call.batch.rows > 0 && (call.rule.weight || call.batch.probabilities)) {
    launch_sampled_rows<true, SampledOptionRows>(call, workspace, launch);
  } else if (call.batch.rows > 0) {
    launch_sampled_rows<false, SampledRows>(call, workspace, launch);
  }
  launch_reduction(call, workspace, launch);
}

template <typename Launch>
void launch_commit(const Commit& call, const Launch& launch) {
  if (call.rows == 0) return;
  if (call.rows <= kFewRows) {
    const int groups = round_up(call.rows, kWarp / kOneBlockCommitLanes);
    return launch(commit_few_rows, LaunchShape{1, kOneBlockCommitLanes, groups}, call);
  }
  launch(elect_rows, LaunchShape{divide_up(call.rows, kSmallBlock), kSmallBlock, 1}, call);
  const int groups = kSmallBlock / kCommitLanes;
  launch(write_updates, LaunchShape{divide_up(call.rows, groups), kCommitLanes, groups}, call);
}

template <typename Launch>
void launch_backward(const Backward& call, const Launch& launch) {
  if (call.rows == 0) return;
  // Equal parts of whole tiles, on a bounded grid, since usually no block has work.
  const int64_t elements = extent_of(call);
  const int64_t tiles = (elements - 1) / kBackwardTile + 1;
  const int64_t tiles_per_block = (tiles - 1) / kMaxBackwardBlocks + 1;
  const int part = std::min<int64_t>(tiles_per_block * kBackwardTile, kMaxBackwardPart);
  const LaunchShape shape = {static_cast<int>((elements - 1) / part + 1), kBackwardThreads, 1};
  const bool is_aligned = is_pack_aligned(call.gradient) && is_pack_aligned(call.result);
  with_type(call.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kWidth = kGradientPack<T>;
    launch(is_aligned ? scale_rows<T, kWidth> : scale_rows<T, 1>, shape, call, part);
  });
}

}  // namespace softtarget::cuda
