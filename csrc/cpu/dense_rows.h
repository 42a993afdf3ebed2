// The fused pass over a dense table on a CPU: update, blend, loss and gradient.
#pragma once

#include "row.h"

namespace softtarget::cpu {
namespace {

template <typename T>
Row<T> dense_row(const DenseForward& call, int number, int64_t sample) {
  return {call, number,
          sample == kIgnored ? nullptr : call.table.ema + sample * call.batch.classes};
}

template <typename T, bool kHasOptions>
void visit_dense_row(const DenseForward& call, Constants constants, int number, RowState& state,
                     Row<T> upcoming, float* exps) {
  const int classes = call.batch.classes;
  const DenseTable& table = call.table;
  const Visit visit = plan_visit(call.rule, table.visits[state.sample]);
  const ColumnReader<T, kHasOptions> reader = {dense_row<T>(call, number, state.sample),
                                               call.rule.weight, constants, visit.reads_table};
  if (!visit.has_average) upcoming.average = nullptr;  // in burn-in, it would not be read either
  const float shift = largest_logit(reader, classes);
  const RowResult result = finish_lanes(
      visit.target,
      gather_sums(reader, visit.target, classes, shift, upcoming, exps, [](auto...) {}));

  Floats largest_average = {};
  if (result.is_finite) {
    largest_average = write_row(reader, visit, classes, result, exps);
    count_visit(call, state.sample, visit.visits_after,
                [&] { return reader.row.checked_label(classes); });
  } else {
    fill_row(reader.row.gradient, classes, NAN);
  }
  report_row(call, constants, visit, result, largest_average, number, state);
}

// `call` is a copy, which tells the compiler that no store to a row changes it.
template <typename T, bool kHasOptions>
__attribute__((flatten)) void visit_chains(const DenseForward call, Constants constants,
                                           RowState* rows, int begin, int end, float* workspace) {
  const int distance = prefetch_distance(call.batch.classes);
  for (int first = begin; first < end; ++first) {
    if (rows[first].sample == kIgnored) {
      skip_row<T>(call, first);
    } else if (rows[first].previous == kNoRow) {
      const int ahead = first + distance < end ? first + distance : first;
      const Row<T> upcoming = dense_row<T>(call, ahead, rows[ahead].sample);
      if (upcoming.average) {
        __builtin_prefetch(call.table.visits + rows[ahead].sample);
        if (call.table.check.labels)
          __builtin_prefetch(call.table.check.labels + rows[ahead].sample);
        // gather_sums fetches where each vector starts. The last one may end a cache line further.
        __builtin_prefetch(upcoming.average + ((call.batch.classes - 1) | (kLanes - 1)));
      }
      for (int row = first; row != kNoRow; row = rows[row].next) {
        visit_dense_row<T, kHasOptions>(call, constants, row, rows[row], upcoming, workspace);
      }
    }
  }
}

void dense_rows(const DenseForward& call, Constants constants, RowState* rows, int begin, int end,
                float* workspace) {
  with_variant(call, [&](auto type, auto has_options) {
    visit_chains<decltype(type), has_options()>(call, constants, rows, begin, end, workspace);
  });
}

}  // namespace
}  // namespace softtarget::cpu
