// The fused pass over a sampled table on a CPU: blend, loss, gradient and the new draws.
#pragma once

#include "new_draws.h"
#include "old_draws.h"
#include "row.h"

namespace softtarget::cpu {
namespace {

// `block_masses` comes with each block's sum of `exps`.
template <typename T, bool kHasOptions>
void draw_row(const ColumnReader<T, kHasOptions>& reader, const OldDraws<T, kHasOptions>& old,
              const Mix& average, const RowResult& result, float offset, int draws, int classes,
              const float* exps, float* block_masses, int32_t* drawn) {
  const auto label = [&](int at, int count) {
    return larger(reader.smoothed_label(at, count), Floats{});
  };
  const auto sum_blocks = [&](auto mass) {
    float total = 0;
    for_each_block(classes, [&](int block, int begin, int end) {
      Floats sum = {};
      for_each_vector(begin, end, [&](int at, int count) { sum += mass(at, count); });
      total += block_masses[block] = fold(sum, plus);
    });
    return total;
  };

  // Only a first average that starts at the label has a share of it.
  const bool has_label = average.label != 0;
  const DrawPlan plan(average, has_label ? sum_blocks(label) : 0, draws, offset);
  const float prediction = has_label ? plan.dense.prediction * result.inverse_sum : 1;
  const auto mass = [&](int at, int count) {
    const Floats exp = load(exps + at, kLanes);
    return has_label ? prediction * exp + plan.dense.label * label(at, count) : exp;
  };
  if (has_label) sum_blocks(mass);

  for (int draw = 0; draw < plan.kept; ++draw) drawn[draw] = old.sorted(plan.old_rank(draw));
  for (int draw = plan.kept; draw < draws; ++draw) drawn[draw] = 0;  // if every mass underflows
  draw_from_blocks(plan, draws, classes, block_masses, mass, drawn);
}

template <typename T, bool kHasOptions>
void visit_sampled_row(const SampledForward& call, Constants constants, int number, RowState& state,
                       const Row<T>& upcoming, float* workspace) {
  const int classes = call.batch.classes, draws = call.table.draws;
  float *const exps = workspace, *const block_masses = workspace + classes + kLanes;
  const int32_t* const stored = call.table.drawn + state.sample * draws;
  const Visit visit = plan_visit(call.rule, call.table.visits[state.sample]);
  const ColumnReader<T, kHasOptions> reader = {Row<T>(call, number), call.rule.weight, constants,
                                               false};

  const float shift = largest_logit(reader, classes);
  const OldDraws<T, kHasOptions> old(reader, stored, visit.reads_table ? draws : 0, classes);
  RowSums<Floats> sums = gather_sums(
      reader, visit.target, classes, shift, upcoming, exps,
      [=](int block, const RowSums<Floats>& own) { block_masses[block] = fold(own.exp, plus); });
  old.add_to(sums, visit.target, shift);
  const RowResult result = finish_lanes(visit.target, sums);

  Floats largest_average = {};
  if (!result.is_finite) {
    fill_row(reader.row.gradient, classes, NAN);
  } else if (reader.row.gradient) {
    largest_average = write_row(reader, visit, classes, result, exps);
    largest_average = larger(old.write(visit, result, shift), largest_average);
  }
  report_row(call, constants, visit, result, largest_average, number, state);

  const Updates& updates = call.updates;
  if (!updates.visits) return;
  updates.visits[number] = result.is_finite ? visit.visits_after : 0;
  if (updates.labels) updates.labels[number] = reader.row.checked_label(classes);
  int32_t* const drawn = updates.drawn + int64_t{number} * draws;
  if (result.is_finite && visit.writes_table) {
    const float offset = draw_offset(call.seeds[number], visit.visits_after);
    draw_row(reader, old, visit.average, result, offset, draws, classes, exps, block_masses, drawn);
  } else {
    std::memcpy(drawn, stored, draws * sizeof *drawn);
  }
}

// `call` is a copy, which tells the compiler that no store to a row changes it.
template <typename T, bool kHasOptions>
__attribute__((flatten)) void visit_sampled_rows(const SampledForward call, Constants constants,
                                                 RowState* rows, int begin, int end,
                                                 float* workspace) {
  // A very long row, prefetched, would push the current one out of the cache between its sweeps.
  const int distance = call.batch.classes > 65536 ? 0 : prefetch_distance(call.batch.classes);
  for (int row = begin; row < end; ++row) {
    if (rows[row].sample == kIgnored) {
      skip_row<T>(call, row);
      if (call.updates.visits) call.updates.visits[row] = 0;
    } else {
      const Row<T> upcoming(call, row + distance < end ? row + distance : row);
      visit_sampled_row<T, kHasOptions>(call, constants, row, rows[row], upcoming, workspace);
    }
  }
}

void sampled_rows(const SampledForward& call, Constants constants, RowState* rows, int begin,
                  int end, float* workspace) {
  with_variant(call, [&](auto type, auto has_options) {
    visit_sampled_rows<decltype(type), has_options()>(call, constants, rows, begin, end, workspace);
  });
}

}  // namespace
}  // namespace softtarget::cpu
