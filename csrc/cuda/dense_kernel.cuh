// The fused pass over a dense table: update, blend, loss and gradient, one thread group to a row.
//
// A group sweeps its row twice, for the sums of rule.h and then to write. It holds the row's first
// chunk between the sweeps, so only later chunks are read again, mostly from the cache.
#pragma once

#include "../label_check.h"
#include "../rule.h"
#include "assertions.cuh"
#include "chunk.cuh"
#include "divisor.cuh"
#include "link_kernel.cuh"
#include "row_outputs.cuh"
#include "row_sums.cuh"

namespace softtarget::cuda {

// Processes one row. `max_average` is set to this thread's largest average. If the row needs it,
// `argmax` is given this thread's probabilities.
template <typename T, typename Tiling, bool kHasOptions>
SOFTTARGET_INLINE RowResult sweep_row(const RowView& row, float& max_average, ArgMax& argmax) {
  using Group = typename Tiling::Group;
  using RowChunk = Chunk<T, Tiling, kHasOptions>;
  const int first = opaque(Tiling::first_class());
  if constexpr (Tiling::kIsOneChunk) {
    RowChunk whole(row, first);
    if (row.needs_argmax) whole.add_probabilities(argmax);
    const RowSums<float> sums = whole.exponentiate(Group::max(whole.max_logit()));
    const RowResult result = finish_in_group<Group>(row.visit.target, sums);
    max_average = whole.write(result);
    return result;
  } else {
    // Backwards and then forwards, because what was read last is the likeliest to be in L2.
    const int last = Tiling::last_chunk_of_warp(row.call.batch.classes);
    RunningSums running;
#pragma unroll 1
    for (int number = last; number > 0; --number) {
      RowChunk chunk(row, first + number * Tiling::chunk_size());
      if (row.needs_argmax) chunk.add_probabilities(argmax);
      running.raise_max(fmaxf(running.max, chunk.max_logit()));
      running.sums.add(chunk.exponentiate(running.max));
    }
    RowChunk held(row, first);
    if (row.needs_argmax) held.add_probabilities(argmax);
    running.raise_max(Group::max(fmaxf(running.max, held.max_logit())));
    running.sums.add(held.exponentiate(running.max));
    const RowResult result = finish_in_group<Group>(row.visit.target, running.sums);
    max_average = held.write(result);
    // Worked out again, since there was no register to keep it in.
    const int end = Tiling::last_chunk_of_warp(opaque(row.call.batch.classes));
#pragma unroll 1
    for (int number = 1; number <= end; ++number) {
      RowChunk chunk(row, first + number * Tiling::chunk_size());
      chunk.exponentiate(running.max);
      max_average = fmaxf(max_average, chunk.write(result));
    }
    return result;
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
  int64_t label = batch.labels ? batch.labels[row] : kNoLabel;
  const float scale = gradient_scale<Group>(call, constants, workspace);
  if (batch.labels && label == call.rule.ignore_index)
    return skip_row<T, Group>(call, workspace, row);
  if (is_chained && is_repeat<Group>(call, workspace, row, sample)) return;

  assert_sample(sample, call.table.samples);
  int32_t visits = call.table.visits[sample];
  const LabelCheck& check = call.table.check;
  const bool checks_labels = check.labels && call.rule.action == Action::kRecord;
  const bool needs_argmax = kHasOptions && checks_labels && batch.probabilities;
  int32_t last_label = checks_labels ? check.labels[sample] : kNoLabel;
#pragma unroll 1
  while (true) {
    assert_label(batch, label);
    const int next = is_chained ? next_row<Group>(call, workspace, row, sample) : kNoRow;
    const Visit visit = plan_visit(call.rule, visits);
    // A thread rereads only what it wrote itself for the row before, so it needs no fence.
    float* const average = call.table.ema + sample * batch.classes;
    const int64_t start = int64_t{row} * batch.classes;
    const RowView view = {
        call, constants, scale, visit, start, average, static_cast<int>(label), needs_argmax};
    float max_average = 0;
    ArgMax argmax;
    const RowResult result = sweep_row<T, Tiling, kHasOptions>(view, max_average, argmax);

    // Planned again, so that the sweeps need no registers for what only the rest reads.
    const Visit made = plan_visit(call.rule, opaque(visits));
    report_visit<Group, kHasOptions>(call, workspace, row, view.label, scale, made, result,
                                     max_average);
    if (result.is_finite) visits = made.visits_after;
    if (checks_labels && result.is_finite) {
      const int32_t new_label = needs_argmax ? argmax.reduce<Group>() : view.label;
      if (Group::thread_rank() == 0) compare_labels(check, sample, last_label, new_label);
      last_label = new_label;
    }
    if (next == kNoRow) break;
    row = next;
    if (batch.labels) label = batch.labels[row];
  }
  if (call.rule.action == Action::kRead) return;
  Group::sync();  // every thread has read the count and the label before one overwrites them
  if (Group::thread_rank() != 0) return;
  call.table.visits[sample] = visits;
  if (checks_labels) check.labels[sample] = last_label;
}

}  // namespace softtarget::cuda
