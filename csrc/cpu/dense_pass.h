// The fused pass over a dense table on a CPU: update, blend, loss and gradient.
#pragma once

#include <utility>

#include "row.h"

namespace softtarget::cpu {
namespace {

// What a finite row writes to the table, besides its average. `before` was the sample's label.
inline void count_visit(const DenseForward& call, int64_t sample, int32_t visits, int32_t before,
                        int32_t label) {
  const DenseTable& table = call.table;
  if (call.rule.action != Action::kRead) visits_of(table, sample) = visits;
  if (label != before && call.rule.action == Action::kRecord && table.changes) {
    compare_labels(*table.changes, sample, before, label);
    store_label(table, sample, label);
  }
}

// ---- Long rows ----------------------------------------------------------------------------------

template <typename T>
Row<T> dense_row(const DenseForward& call, int number, int64_t sample) {
  return {call, number,
          sample == kIgnored ? nullptr : call.table.ema + sample * call.batch.classes};
}

template <typename T>
void visit_masked_dense_row(DenseForward call, Constants constants, int number, RowState& state,
                            float* exps);

template <typename T, bool kHasOptions, bool kMasks = false>
void visit_dense_row(const DenseForward& call, Constants constants, int number, RowState& state,
                     Row<T> upcoming, float* exps) {
  const int classes = call.batch.classes;
  const DenseTable& table = call.table;
  const Row<T> row = dense_row<T>(call, number, state.sample);
  const int32_t before = last_label(table, state.sample);
  const int32_t label = table.has_labels ? row.checked_label(classes) : kNoLabel;
  const Visit visit =
      plan_visit(call.rule, visits_of(table, state.sample), is_relabelled(before, label));
  const ColumnReader<T, kHasOptions> reader = {row, call.rule.weight, constants, visit.reads_table};
  if (!visit.has_average) upcoming.average = nullptr;  // in burn-in, it would not be read either
  const LogitRange range = logit_range(row.logits, classes);
  if (!kMasks && needs_masks(reader, visit, classes, range)) {
    return visit_masked_dense_row<T>(call, constants, number, state, exps);
  }
  const float shift = range.largest;
  const RowResult result = finish_lanes(
      visit.target,
      gather_sums<kMasks>(reader, visit, classes, shift, upcoming, exps, [](auto...) {}));
  if (call.outputs.metrics) write_metrics<T>(call, number, summary_of(visit, result, shift));

  Floats largest_average = {};
  if (result.is_finite) {
    largest_average = write_row<kMasks>(reader, visit, classes, shift, result, exps);
    count_visit(call, state.sample, visit.visits_after, before, label);
  } else {
    fill_row(reader.row.gradient, classes, NAN);
  }
  report_row(call, constants, visit, result, largest_average, number, state);
}

// Out of line, so that the other rows' loops keep their registers.
template <typename T>
__attribute__((noinline, flatten)) void visit_masked_dense_row(DenseForward call,
                                                               Constants constants, int number,
                                                               RowState& state, float* exps) {
  visit_dense_row<T, true, true>(call, constants, number, state, Row<T>(call, number), exps);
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
        __builtin_prefetch(&visits_of(call.table, rows[ahead].sample));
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

// ---- Short rows ---------------------------------------------------------------------------------
// The dense pass for few classes, with a row in each lane of a vector.
//
// Along a short row, most of the time would go to folding lanes and to the row's scalar arithmetic.
// Here a tile of kLanes rows is transposed, so that the same rule needs neither.

// The rows of a matrix that a tile holds. A lane is left out unless its bit is set.
template <typename Number>
struct Selection {
  const Number* rows;
  unsigned lanes;

  bool has(int lane) const { return lanes >> lane & 1; }
};

// Fills whole squares of `columns`, with zeros in the lanes that are left out.
template <typename T, typename Number>
__attribute__((noinline, flatten)) void load_columns(const T* matrix, int64_t classes,
                                                     Selection<Number> from, Floats* columns) {
  for_each_vector(0, classes, [=](int at, int count) {
    transpose_square(
        [=](int lane) {
          return from.has(lane) ? load(matrix + at + from.rows[lane] * classes, count) : Floats{};
        },
        [=](int column, Floats values) { columns[at + column] = values; });
  });
}

template <typename T, typename Number>
__attribute__((noinline, flatten)) void store_columns(T* matrix, int64_t classes,
                                                      Selection<Number> to, const Floats* columns) {
  for_each_vector(0, classes, [=](int at, int count) {
    transpose_square([=](int column) { return columns[at + column]; },
                     [=](int lane, Floats values) {
                       if (to.has(lane))
                         store(matrix + at + to.rows[lane] * classes, values, count);
                     });
  });
}

// Each lane's Visit. It depends on the sample's count of visits alone, which seldom changes.
struct LaneVisits {
  Ints counts = {};
  unsigned planned = 0, reads_table = 0, writes_table = 0;  // a bit for each lane
  MixOf<Floats> average = {}, target = {};
  Floats masked_label = {};
  Ints has_average = {}, visits_after = {};

  void plan(const Rule& rule, Ints wanted, unsigned lanes) {
    unsigned missing = lanes & (~planned | bits_of(wanted != counts));
    while (missing) {
      const int32_t count = wanted[__builtin_ctz(missing)];
      const Visit visit = plan_visit(rule, count, /*forgets=*/false);
      const Ints is_alike = wanted == count;
      const unsigned alike = bits_of(is_alike);
      counts = is_alike ? wanted : counts;
      planned |= alike;
      missing &= ~alike;
      reads_table = visit.reads_table ? reads_table | alike : reads_table & ~alike;
      writes_table = visit.writes_table ? writes_table | alike : writes_table & ~alike;
      has_average = is_alike ? Ints{} - int{visit.has_average} : has_average;
      visits_after = is_alike ? Ints{} + visit.visits_after : visits_after;
      masked_label = is_alike ? broadcast(visit.masked_label) : masked_label;
      set(is_alike, visit.average, average);
      set(is_alike, visit.target, target);
    }
  }

 private:
  static void set(Ints lanes, const Mix& from, MixOf<Floats>& to) {
    to.stored = lanes ? broadcast(from.stored) : to.stored;
    to.prediction = lanes ? broadcast(from.prediction) : to.prediction;
    to.label = lanes ? broadcast(from.label) : to.label;
  }
};

struct Tile {
  // The rows, which all have different samples.
  int count = 0;
  int32_t numbers[kLanes];
  int64_t samples[kLanes];
  int32_t labels[kLanes] = {};  // of probabilities, the first largest class

  Floats scores[kMaxShortRow];    // logits, then exponentials, then the gradient
  Floats averages[kMaxShortRow];  // before the visit, then after it
  Floats probabilities[kMaxShortRow];
  Floats largest, sum, live_dot;  // for the metrics
};

// Row::checked_label for each lane.
inline Ints first_largest(const Floats* probabilities, int classes) {
  Floats largest = probabilities[0];
  Ints first = {};
  for (int at = 1; at < classes; ++at) {
    first = probabilities[at] > largest ? Ints{} + at : first;
    largest = larger(probabilities[at], largest);
  }
  return first;
}

struct TileResult {
  Floats loss, mass, confidence;
  unsigned is_finite, needs_masks;  // a bit for each lane
};

template <bool kHasOptions>
TileResult apply_rule(const Forward& call, const Constants constants, const LaneVisits& lanes,
                      Tile& tile) {
  const int classes = call.batch.classes;
  const MixOf<Floats> average = lanes.average, target = lanes.target;
  const auto column = [&, labels = read_lanes<Ints>(tile.labels, kLanes)](int at) {
    const float floor = constants.floor, scale = constants.label_scale;
    const Floats exp = tile.scores[at], stored = tile.averages[at];
    Floats label = labels == at ? broadcast(floor + scale) : broadcast(floor);
    if constexpr (kHasOptions) {
      if (call.batch.probabilities) label = floor + scale * tile.probabilities[at];
      const float* const weight = call.rule.weight;
      return Column<Floats, Floats>{exp, stored, label, broadcast(weight ? weight[at] : 1)};
    } else {
      return Column<Floats, Unweighted>{exp, stored, label, {}};
    }
  };

  Floats shift = broadcast(-FLT_MAX), smallest = broadcast(INFINITY);
  for (int at = 0; at < classes; ++at) {
    shift = running_max(tile.scores[at], shift);
    smallest = running_min(tile.scores[at], smallest);
  }
  Ints needs_masks = {};
  if (bits_of(is_masked(smallest - shift))) {
    for (int at = 0; at < classes; ++at) {
      needs_masks |=
          has_masked_mass(target, lanes.masked_label, column(at), tile.scores[at] - shift);
    }
  }
  RowSums<Floats> sums = {};
  for (int at = 0; at < classes; ++at) {
    const Floats shifted = tile.scores[at] - shift;
    tile.scores[at] = exp_of_nonpositive(shifted);
    sums.add(target, column(at), shifted);
  }
  const RowResultOf<Floats> result = finish_row(target, sums);
  tile.largest = shift, tile.sum = result.sum, tile.live_dot = result.live_dot;
  Floats largest_average = {};
  for (int at = 0; at < classes; ++at) {
    const auto before = column(at);
    const Floats gradient = result.gradient(target, constants.scale, before);
    tile.scores[at] = result.is_finite ? gradient : broadcast(NAN);
    tile.averages[at] = result.mix(average, before);
    largest_average = larger(tile.averages[at], largest_average);
  }
  const Ints is_weighted = call.rule.weighs_by_confidence ? lanes.has_average : Ints{};
  return {result.is_finite ? result.loss(log_of_at_least_one(result.sum)) : broadcast(NAN),
          result.mass, is_weighted & result.is_finite ? largest_average : broadcast(1),
          bits_of(result.is_finite), bits_of(needs_masks)};
}

template <typename T, bool kHasOptions>
void visit_tile(const DenseForward& call, Constants constants, RowState* rows, LaneVisits& lanes,
                Tile& tile) {
  const Batch& batch = call.batch;
  const DenseTable& table = call.table;
  const int classes = batch.classes, count = tile.count;
  const Selection<int32_t> all = {tile.numbers, (1u << count) - 1};
  const auto samples = [&](unsigned some) {
    return Selection<int64_t>{tile.samples, all.lanes & some};
  };

  int32_t counts[kLanes] = {}, last_labels[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) {
    counts[lane] = visits_of(table, tile.samples[lane]);
    last_labels[lane] = last_label(table, tile.samples[lane]);
    if (batch.labels) tile.labels[lane] = static_cast<int32_t>(batch.labels[tile.numbers[lane]]);
  }
  if (!batch.labels) write_lanes(tile.labels, Ints{} + kNoLabel, kLanes);
  load_columns(static_cast<const T*>(batch.logits), classes, all, tile.scores);
  if (kHasOptions && batch.probabilities) {
    load_columns(batch.probabilities, classes, all, tile.probabilities);
    write_lanes(tile.labels, first_largest(tile.probabilities, classes), kLanes);
  }
  const Ints forgets =
      is_relabelled(read_lanes<Ints>(last_labels, kLanes), read_lanes<Ints>(tile.labels, kLanes));
  lanes.plan(call.rule, read_lanes<Ints>(counts, kLanes) & ~forgets, all.lanes);
  load_columns(table.ema, classes, samples(lanes.reads_table), tile.averages);

  const TileResult result = apply_rule<kHasOptions>(call, constants, lanes, tile);

  // In burn-in a lane's averages are zeros, which a sample that forgets needs written.
  const unsigned writes =
      lanes.writes_table | (call.rule.action == Action::kRecord ? bits_of(forgets) : 0);
  if (const auto written = samples(writes & result.is_finite & ~result.needs_masks);
      written.lanes) {
    store_columns(table.ema, classes, written, tile.averages);
  }
  if (auto* const gradient = static_cast<GradientOf<T>*>(call.outputs.gradient)) {
    store_columns(gradient, classes, all, tile.scores);
  }
  for (int lane = 0; lane < count; ++lane) {
    const int number = tile.numbers[lane];
    if (result.needs_masks >> lane & 1) {  // taken again, as a long row
      float exps[kMaxShortRow];
      visit_masked_dense_row<T>(call, constants, number, rows[number], exps);
      continue;
    }
    report_row(call, constants, result.loss[lane], result.mass[lane], result.confidence[lane],
               number, rows[number]);
    if (!(result.is_finite >> lane & 1)) continue;
    count_visit(call, tile.samples[lane], lanes.visits_after[lane], last_labels[lane],
                tile.labels[lane]);
  }
  for (int lane = 0; call.outputs.metrics && lane < count; ++lane) {
    if (result.needs_masks >> lane & 1) continue;
    const bool is_finite = result.is_finite >> lane & 1,
               had_average = lanes.reads_table >> lane & 1;
    write_metrics<T>(
        call, tile.numbers[lane],
        {tile.largest[lane], tile.sum[lane], tile.live_dot[lane], is_finite, had_average});
  }
}

// `row` has one before it. The processor finds consecutive samples by itself.
inline void prefetch_sample(const DenseForward& call, const RowState* row) {
  if (row->sample == row[-1].sample + 1 || row->sample == kIgnored) return;
  const int classes = call.batch.classes;
  const float* const average = call.table.ema + row->sample * classes;
  for (int at = 0; at < classes; at += 16) __builtin_prefetch(average + at);  // a cache line
  __builtin_prefetch(average + classes - 1);
  __builtin_prefetch(&visits_of(call.table, row->sample));
}

// Each lane follows a chain to its end, and then takes the next chain that starts in the range.
template <typename T, bool kHasOptions>
__attribute__((flatten)) void visit_short_chains(const DenseForward call, Constants constants,
                                                 RowState* rows, int begin, int end) {
  constexpr int kPrefetchDistance = 32;
  LaneVisits lanes;
  Tile tile;
  int count = 0;
  const auto take = [&](int row) {
    tile.numbers[count] = row;
    tile.samples[count++] = rows[row].sample;
  };
  for (int first = begin; first < end || count > 0;) {
    bool has_more = count > 0;
    for (; count < kLanes && first < end; ++first) {
      if (first + kPrefetchDistance < end) prefetch_sample(call, rows + first + kPrefetchDistance);
      if (rows[first].sample == kIgnored) {
        skip_row<T>(call, first);
      } else if (rows[first].previous == kNoRow) {
        take(first);
        has_more |= rows[first].next != kNoRow;
      }
    }
    tile.count = std::exchange(count, 0);
    visit_tile<T, kHasOptions>(call, constants, rows, lanes, tile);
    for (int lane = 0; has_more && lane < tile.count; ++lane) {
      if (const int next = rows[tile.numbers[lane]].next; next != kNoRow) take(next);
    }
  }
}

void short_rows(const DenseForward& call, Constants constants, RowState* rows, int begin, int end) {
  with_variant(call, [&](auto type, auto has_options) {
    visit_short_chains<decltype(type), has_options()>(call, constants, rows, begin, end);
  });
}

}  // namespace
}  // namespace softtarget::cpu
