// The fused pass over a dense table: update, blend, loss and gradient, one thread group to a row.
//
// A group sweeps its row twice, for the sums of rule.h and then to write. A row that fits in the
// group's registers is read from memory once; a longer one is read again, mostly from the cache.
#pragma once

#include <cassert>

#include "../links.h"
#include "../rule.h"
#include "api.h"
#include "chunk.cuh"
#include "thread_group.cuh"

#ifdef NDEBUG
#error "NDEBUG would remove the assertions that report a label or index out of range"
#endif

namespace softtarget::cuda {

// The online softmax: a row's sums, over logits shifted by the largest seen so far.
struct RunningSums {
  RowSums<float> sums = {};
  float max = -FLT_MAX;  // not -inf, or a chunk of masked classes would give -inf - -inf

  SOFTTARGET_INLINE void raise_max(float to) {
    const float change = max - to, decay = __expf(change);
    sums.exp *= decay;
    sums.fixed_dot += weighted(sums.fixed_mass, change);
    sums.live_mass *= decay;
    sums.live_dot = weighted(decay, sums.live_dot) + weighted(sums.live_mass, change);
    max = to;
  }
};

template <typename Group>
SOFTTARGET_INLINE RowResult finish_in_group(const Mix& target, const RowSums<float>& own) {
  float all[] = {own.exp, own.fixed_mass, own.fixed_dot, own.live_mass, own.live_dot};
  Group::sum(all);
  return finish_row(target, {all[0], all[1], all[2], all[3], all[4]});
}

// Processes one row. `max_average` is set to this thread's largest average.
template <typename T, typename Tiling, bool kHasOptions>
SOFTTARGET_INLINE RowResult sweep_row(const RowView& row, float& max_average) {
  using Group = typename Tiling::Group;
  int first = opaque(Tiling::first_class());
  if constexpr (Tiling::kFitsInRegisters) {
    Chunk<T, Tiling, kHasOptions> whole(row, first);
    const RowSums<float> sums = whole.exponentiate(Group::max(whole.max_logit()));
    const RowResult result = finish_in_group<Group>(row.visit.target, sums);
    max_average = whole.write(result);
    return result;
  } else {
    RunningSums running;
#pragma unroll 1
    for (; first < row.call.batch.classes; first += Tiling::chunk_size()) {
      Chunk<T, Tiling, kHasOptions> chunk(row, first);
      running.raise_max(fmaxf(running.max, chunk.max_logit()));
      running.sums.add(chunk.exponentiate(running.max));
    }
    running.raise_max(Group::max(running.max));
    const RowResult result = finish_in_group<Group>(row.visit.target, running.sums);
    // Backwards, because the chunks that were read last are the likeliest to be in L2.
#pragma unroll 1
    for (first -= Tiling::chunk_size(); first >= 0; first -= Tiling::chunk_size()) {
      Chunk<T, Tiling, kHasOptions> chunk(row, first);
      chunk.exponentiate(running.max);
      max_average = fmaxf(max_average, chunk.write(result));
    }
    return result;
  }
}

// The group's first thread writes the row's values for reduce_rows and for backward.
SOFTTARGET_INLINE void report_row(const Forward& call, const Workspace& workspace, int row,
                                  float loss, float share, float scale, float mass) {
  const Outputs& outputs = call.outputs;
  if (threadIdx.x != 0 || !outputs.factors) return;
  if (outputs.reduction == Reduction::kNone) {
    store_value(outputs.loss, outputs.loss_dtype, row, loss);
  }
  workspace.losses[row] = loss;
  workspace.shares[row] = share;
  outputs.factors[row] = scale;
  outputs.factors[call.batch.rows + row] = mass;
}

template <typename T, typename Group>
SOFTTARGET_INLINE void skip_row(const Forward& call, const Workspace& workspace, int row) {
  report_row(call, workspace, row, 0, 0, 0, 0);
  auto* const gradients = static_cast<GradientOf<T>*>(call.outputs.gradient);
  const int classes = gradients ? call.batch.classes : 0;
  for (int at = Group::thread_rank(); at < classes; at += Group::size()) {
    gradients[int64_t{row} * classes + at] = 0.0f;
  }
}

// With `is_chained`, the group of a sample's first row processes all of that sample's rows in order
// (see links.h). Without it the links are not read, and rows are independent.
template <typename T, typename Tiling, bool kHasOptions>
__global__ void __launch_bounds__(Tiling::kMaxBlockSize, Tiling::kMinBlocks)
    dense_rows(const DenseForward call, const Constants constants, const Workspace workspace,
               bool is_chained) {
  using Group = typename Tiling::Group;
  const Batch& batch = call.batch;
  int row = Group::row();
  if (row >= batch.rows) return;
  const int64_t sample = batch.samples[row];
  int64_t label = batch.labels ? batch.labels[row] : -1;
  if (is_chained && workspace.previous[row] != kNoRow) return;
  if (batch.labels && label == call.rule.ignore_index)
    return skip_row<T, Group>(call, workspace, row);

  const bool index_is_in_range = 0 <= sample && sample < call.table.samples;
  assert(index_is_in_range && "SoftTarget: index must be in [0, num_samples)");
  int32_t visits = call.table.visits[sample];
#pragma unroll 1
  while (true) {
    const bool target_is_in_range = !batch.labels || (0 <= label && label < batch.classes);
    assert(target_is_in_range && "SoftTarget: target must be in [0, num_classes) or ignore_index");
    const int next = is_chained ? workspace.next[row] : kNoRow;
    const Visit visit = plan_visit(call.rule, visits);
    // A thread rereads only what it wrote itself for the row before, so it needs no fence.
    float* const average = call.table.ema + sample * batch.classes;
    const int64_t start = int64_t{row} * batch.classes;
    const RowView view = {call, constants, visit, start, average, static_cast<int>(label)};
    float max_average = 0;
    const RowResult result = sweep_row<T, Tiling, kHasOptions>(view, max_average);

    const bool is_weighted =
        call.rule.weighs_by_confidence && visit.has_average && result.is_finite;
    const float confidence = is_weighted ? Group::max(max_average) : 1;
    const float share =
        kHasOptions && batch.labels && call.rule.weight ? call.rule.weight[label] : 1;
    report_row(call, workspace, row, confidence * result.loss(), confidence * share, confidence,
               constants.scale * result.mass);
    if (result.is_finite) visits = visit.visits_after;
    if (next == kNoRow) break;
    row = next;
    if (batch.labels) label = batch.labels[row];
  }
  if (call.rule.action == Action::kRead) return;
  Group::sync();  // every thread has read the count before one overwrites it
  if (Group::thread_rank() == 0) call.table.visits[sample] = visits;
}

}  // namespace softtarget::cuda
