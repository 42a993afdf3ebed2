// The loss's reduction over rows, in a fixed order. Floating-point atomics would have none.
#pragma once

#include "../rule.h"
#include "divisor.cuh"
#include "memory.cuh"

namespace softtarget::cuda {

// Publishes this block's sums. In the last block to do so it returns true, and replaces them with
// the sums of all spans. The pass has zeroed the counter.
SOFTTARGET_INLINE bool sum_across_spans(const Workspace& workspace, int spans, double (&sums)[2]) {
  using Group = ThreadGroup<kWarp>;
  bool is_last = false;
  if (Group::thread_rank() == 0) {
    for (int i = 0; i < 2; ++i) workspace.span_sums[2 * blockIdx.x + i] = sums[i];
    __threadfence();  // a block that sees this one counted also sees its sums
    is_last = atomicAdd(workspace.finished_spans, 1u) == spans - 1u;
    __threadfence();  // and reads them only after the count
  }
  if (!__syncthreads_or(is_last)) return false;
  sums[0] = sums[1] = 0;
  for (int span = Group::thread_rank(); span < spans; span += Group::size()) {
    // From L2, since a multiprocessor's L1 does not see what the others write.
    for (int i = 0; i < 2; ++i) sums[i] += __ldcg(&workspace.span_sums[2 * span + i]);
  }
  Group::sum(sums);
  return true;
}

// A block for each span.
__global__ void __launch_bounds__(kMaxThreads)
    reduce_rows(const Forward call, const Workspace workspace, int spans) {
  using Group = ThreadGroup<kWarp>;
  const Outputs& outputs = call.outputs;
  const bool is_mean = outputs.reduction == Reduction::kMean;
  const double assumed = assumed_divisor(call, workspace);
  const RowRange span = rows_of_span(blockIdx.x, call.batch.rows);
  double sums[2] = {};
#pragma unroll 8
  for (int row = span.begin + Group::thread_rank(); row < span.end; row += Group::size()) {
    sums[0] += workspace.losses[row];
    sums[1] += workspace.shares[row];
  }
  Group::sum(sums);
  if (spans > 1 && !sum_across_spans(workspace, spans, sums)) return;

  const double total = sums[0], divisor = is_mean ? sums[1] : 1;
  if (Group::thread_rank() == 0) {
    store_value(outputs.loss, outputs.loss_dtype, 0, static_cast<float>(total / divisor));
  }
  // The two divisors may have been summed in different orders, which the rounding hides.
  const float correction = static_cast<float>(assumed / divisor);
  if (!is_mean || correction == 1) return;
  for (int row = Group::thread_rank(); row < call.batch.rows; row += Group::size()) {
    outputs.factors[row] = weighted(outputs.factors[row], correction);
  }
}

}  // namespace softtarget::cuda
