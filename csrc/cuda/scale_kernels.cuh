// The loss's reduction over rows, and the backward pass, which scales the saved gradient.
#pragma once

#include "../rule.h"
#include "api.h"
#include "memory.cuh"
#include "thread_group.cuh"
#include "tiling.cuh"

namespace softtarget::cuda {

// One block sums the rows in a fixed order. Floating-point atomics would not be deterministic.
__global__ void __launch_bounds__(kMaxThreads)
    reduce_rows(const Forward call, const Workspace workspace) {
  using Group = ThreadGroup<kWarp>;
  const Outputs& outputs = call.outputs;
  const int rows = call.batch.rows;
  double sums[2] = {};
#pragma unroll 8
  for (int row = Group::thread_rank(); row < rows; row += Group::size()) {
    sums[0] += workspace.losses[row];
    sums[1] += workspace.shares[row];
  }
  Group::sum(sums);
  const bool is_mean = outputs.reduction == Reduction::kMean;
  const double total = sums[0], divisor = is_mean ? sums[1] : 1;
  if (Group::thread_rank() == 0) {
    store_value(outputs.loss, outputs.loss_dtype, 0, static_cast<float>(total / divisor));
  }
  if (!is_mean || divisor == rows) return;
  const float correction = static_cast<float>(rows / divisor);
  for (int row = Group::thread_rank(); row < rows; row += Group::size()) {
    outputs.factors[row] = weighted(outputs.factors[row], correction);
  }
}

template <typename T, typename Tiling>
__global__ void __launch_bounds__(kSmallBlock) scale_rows(const Backward call) {
  const int row = Tiling::Group::row();
  if (row >= call.rows) return;
  const int at = call.upstream_is_per_row ? row : 0;
  const float factor =
      weighted(call.scale[row], load_value(call.upstream, call.upstream_dtype, at));
  if (call.result == call.gradient && factor == 1) return;

  constexpr int kWidth = Tiling::kWidth;
#pragma unroll 1
  for (int first = Tiling::first_class(); first < call.classes; first += Tiling::chunk_size()) {
    const int remaining = call.classes - first;
    const int64_t start = int64_t{row} * call.classes + first;
    const auto* const from = static_cast<const GradientOf<T>*>(call.gradient) + start;
    T* const to = static_cast<T*>(call.result) + start;
    // All loads come first: `to` may alias `from`, so the compiler cannot reorder them itself.
    Pack<GradientOf<T>, kWidth> packs[Tiling::kPacks] = {};
    Tiling::for_each_pack([&](int pack, int offset) {
      if (offset < remaining) packs[pack] = load_pack<kWidth>(from + offset);
    });
    Tiling::for_each_pack([&](int pack, int offset) {
      Pack<T, kWidth> scaled;
      for (int i = 0; i < kWidth; ++i) {
        scaled.values[i] = factor * static_cast<float>(packs[pack].values[i]);
      }
      if (offset < remaining) store_pack(to + offset, scaled);
    });
  }
}

}  // namespace softtarget::cuda
