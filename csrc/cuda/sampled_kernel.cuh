// The fused pass over a sampled table: blend, loss, new draws and gradient, one thread group to a
// row. It only reads the table, so rows are independent.
//
// A row that fits in the group's shared memory is read from global memory once. Of a longer row the
// end stays in shared memory, and the rest is read again for the gradient.
#pragma once

#include "assertions.cuh"
#include "divisor.cuh"
#include "row_outputs.cuh"
#include "sampled_draws.cuh"
#include "sampled_gradient.cuh"
#include "sampled_sums.cuh"
#include "sparse_classes.cuh"

namespace softtarget::cuda {

template <typename Group>
SOFTTARGET_INLINE void write_update(const Updates& updates, int row, int32_t visits,
                                    int32_t label) {
  if (Group::thread_rank() != 0 || !updates.visits) return;
  updates.visits[row] = visits;
  if (updates.labels) updates.labels[row] = label;
}

template <typename T, typename Tiling, bool kHasOptions>
__global__ void __launch_bounds__(Tiling::kMaxBlockSize, Tiling::kMinBlocks)
    sampled_rows(const SampledForward call, const Constants constants, const Workspace workspace,
                 const SharedLayout layout) {
  using Group = typename Tiling::Group;
  using Writer = GradientWriter<T, Group, kHasOptions>;
  const Batch& batch = call.batch;
  const Updates& updates = call.updates;
  const int row = Group::row(), draws = call.table.draws;
  if (row >= batch.rows) return;
  const int64_t sample = batch.samples[row];
  const int64_t label = batch.labels ? batch.labels[row] : kNoLabel;
  const float scale = gradient_scale<Group>(call, constants, workspace);
  if (batch.labels && label == call.rule.ignore_index) {
    write_update<Group>(updates, row, 0, kNoLabel);
    return skip_row<T, Group>(call, workspace, row);
  }
  assert_sample(sample, call.table.samples);
  assert_label(batch, label);

  // The table's values are not used until after the first sweep, which hides their latency.
  const int32_t visits = call.table.visits[sample];
  const SharedArrays<T> shared = layout.arrays<T>(draws);
  if (Group::thread_rank() == 0) shared.state->scale = scale;
  SampledRow<T, kHasOptions> view(call, constants, row, static_cast<int>(label), shared.window);
  const SparseClasses<T, Group> sparse(shared, call.table.drawn + sample * draws, draws,
                                       view.label);
  const ThreadSums own = sum_row<Tiling>(view, layout);

  assert_visits(visits);
  const Visit visit = plan_visit(call.rule, visits);
  RowSums<float> sums = own.for_target(visit.target);
  sparse.add_to_sums(view, visit, own.running.max, sums);
  const RowResult result = finish_in_group<Group>(visit.target, sums);
  if (Group::thread_rank() == 0) shared.state->visit = visit, shared.state->result = result;

  const bool needs_argmax = updates.labels && view.probabilities();
  write_update<Group>(updates, row, result.is_finite ? visit.visits_after : 0,
                      needs_argmax ? own.argmax.reduce<Group>() : view.label);
  if (updates.drawn && result.is_finite) {
    int32_t* const drawn = updates.drawn + int64_t{row} * draws;
    if (visit.writes_table) {
      const float offset = draw_offset(call.seeds[row], visit.visits_after);
      draw_row<Tiling>(view, visit, result, own, shared, draws, offset, drawn);
    } else {
#pragma unroll 1
      for (int draw = Group::thread_rank(); draw < draws; draw += Group::size()) {
        drawn[draw] = shared.classes[draw];
      }
    }
  }
  if (!call.outputs.gradient) return;

  Group::sync();  // the gradient may alias the logits, which other threads were still reading
  const RowState& state = *shared.state;
  const Writer writer(view, state.visit, state.result, own.running.max, state.scale);
  float max_average = writer.write_row();
  Group::sync();  // the sparse classes overwrite what other threads wrote
  max_average = fmaxf(max_average, sparse.write_gradient(view, writer));
  report_visit<Group, kHasOptions>(call, workspace, row, view.label, state.scale, state.visit,
                                   state.result, max_average);
}

}  // namespace softtarget::cuda
