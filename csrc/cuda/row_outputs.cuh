// What both fused passes write for each row, for reduce_rows and for backward.
#pragma once

#include "../rule.h"
#include "memory.cuh"
#include "peel.cuh"
#include "workspace.h"

namespace softtarget::cuda {

SOFTTARGET_INLINE void report_row(const Forward& call, const Workspace& workspace, int row,
                                  float loss, float share, float scale, float mass) {
  const Outputs& outputs = call.outputs;
  if (threadIdx.x != 0 || !outputs.factors) return;
  if (outputs.reduction == Reduction::kNone) {
    store_value(outputs.loss, outputs.loss_dtype, row, loss);
  }
  if (row == 0) *workspace.finished_spans = 0;
  workspace.losses[row] = loss;
  workspace.shares[row] = share;
  outputs.factors[row] = scale;
  outputs.factors[call.batch.rows + row] = mass;
}

// Reports a row that is not ignored. `scale` is what its gradient was multiplied by, and
// `max_average` is this thread's largest average.
template <typename Group, bool kHasOptions>
SOFTTARGET_INLINE void report_visit(const Forward& call, const Workspace& workspace, int row,
                                    int label, float scale, const Visit& visit,
                                    const RowResult& result, float max_average) {
  const Rule& rule = call.rule;
  const bool is_weighted = rule.weighs_by_confidence && visit.has_average && result.is_finite;
  const float confidence = is_weighted ? Group::max(max_average) : 1;
  const float share = kHasOptions && call.batch.labels && rule.weight ? rule.weight[label] : 1;
  report_row(call, workspace, row, confidence * result.loss(), confidence * share, confidence,
             scale * result.mass);
}

// Reports an ignored row, and zeroes its gradient. Backward knows it by its scale and mass of 0.
template <typename T, typename Group>
SOFTTARGET_INLINE void skip_row(const Forward& call, const Workspace& workspace, int row) {
  report_row(call, workspace, row, 0, 0, 0, 0);
  if (!call.outputs.gradient) return;
  constexpr int kWidth = kGradientPack<T>;
  auto* const gradient =
      static_cast<GradientOf<T>*>(call.outputs.gradient) + int64_t{row} * call.batch.row_stride;
  const PeeledRange range = peel<kWidth>(gradient, call.batch.classes);
  range.for_each_scalar<Group>([&](int at) { gradient[at] = 0.0f; });
  range.for_each_pack<Group, kWidth>(
      [&](int at) { store_pack(gradient + at, filled_pack<kWidth, GradientOf<T>>(0.0f)); });
}

}  // namespace softtarget::cuda
