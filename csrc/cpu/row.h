// The sweeps over one row that both kinds of table use.
//
// A row comes from memory once and is swept three times in cache: for its largest logit, for the
// sums of rule.h, and to write the gradient.
#pragma once

#include <type_traits>

#include "driver.h"
#include "simd.h"

namespace softtarget::cpu {
namespace {

template <typename T>
using GradientOf = std::conditional_t<std::is_same_v<T, Float16>, float, T>;

template <typename Function>
void with_type(DType dtype, Function function) {
  if (dtype == DType::kFloat32) function(float{});
  if (dtype == DType::kBFloat16) function(BFloat16{});
  if (dtype == DType::kFloat16) function(Float16{});
}

// Calls function(a value of the logits' type, whether there are class weights or probabilities).
template <typename Function>
void with_variant(const Forward& call, Function function) {
  [[maybe_unused]] const FlushSubnormals flush;
  with_type(call.batch.dtype, [&](auto type) {
    if (call.rule.weight || call.batch.probabilities) return function(type, std::true_type{});
    function(type, std::false_type{});
  });
}

// Where one row's operands are. A pointer is null where there is nothing to read or write.
template <typename T>
struct Row {
  const T* logits;
  const float* probabilities;
  float* average;  // in a dense table
  GradientOf<T>* gradient;
  int label;

  Row(const Forward& call, int row, float* average = nullptr) : average(average) {
    const Batch& batch = call.batch;
    const int64_t offset = int64_t{row} * batch.row_stride;
    auto* const gradients = static_cast<GradientOf<T>*>(call.outputs.gradient);
    logits = static_cast<const T*>(batch.logits) + offset;
    probabilities =
        batch.probabilities ? batch.probabilities + int64_t{row} * batch.classes : nullptr;
    gradient = gradients ? gradients + offset : nullptr;
    label = batch.labels ? static_cast<int>(batch.labels[row]) : kNoLabel;
  }

  // What the label check remembers: of probabilities, the first largest class.
  int32_t checked_label(int classes) const {
    if (!probabilities) return label;
    Floats largest = broadcast(-INFINITY);
    Ints first = {};
    for_each_vector(0, classes, [&](int at, int count) {
      const Floats values = keep_first(count, load(probabilities + at, count), -INFINITY);
      first = values > largest ? lane_numbers() + at : first;
      largest = running_max(values, largest);
    });
    return fold(largest == fold(largest, larger) ? first : Ints{} + classes, smaller);
  }
};

inline int32_t last_label(const LabelCheck& check, int64_t sample) {
  return check.labels ? check.labels[sample] : kNoLabel;
}

// How many rows ahead to prefetch, for a miss to be served in time: one long row, or several short.
inline int prefetch_distance(int classes) { return 1 + 1024 / (classes + 64); }

// Long rows are summed in blocks, or small terms would round away against a large running total.
constexpr int kVectorsPerBlock = 64, kClassesPerBlock = kVectorsPerBlock * kLanes;

// Calls step(block, its first class, the class after its last).
template <typename Step>
void for_each_block(int classes, Step step) {
  for (int block = 0, begin = 0; begin < classes; ++block, begin += kClassesPerBlock) {
    step(block, begin, classes - begin > kClassesPerBlock ? begin + kClassesPerBlock : classes);
  }
}

// Reads a row's columns. Without kHasOptions there are no class weights or probability targets.
template <typename T, bool kHasOptions>
struct ColumnReader {
  Row<T> row;
  const float* weight;
  Constants constants;
  bool reads_average;

  Floats logits(int at, int count) const {
    return keep_first(count, load(row.logits + at, count), -INFINITY);
  }

  Floats smoothed_label(int at, int count) const {
    const float floor = constants.floor, scale = constants.label_scale;
    Floats label = lane_numbers() == row.label - at ? broadcast(floor + scale) : broadcast(floor);
    if (kHasOptions && row.probabilities)
      label = floor + scale * load(row.probabilities + at, count);
    return keep_first(count, label, 0);
  }

  auto column(int at, int count, Floats exp) const {
    const Floats label = smoothed_label(at, count);
    const Floats stored = reads_average ? load(row.average + at, count) : Floats{};
    if constexpr (kHasOptions) {
      return Column<Floats, Floats>{exp, stored, label,
                                    weight ? load(weight + at, count) : broadcast(1)};
    } else {
      return Column<Floats, Unweighted>{exp, stored, label, {}};
    }
  }
};

struct LogitRange {
  float largest;
  bool has_masked_class;
};

// The maximum's latency bounds this loop, so the minimum costs no time.
template <typename T>
LogitRange logit_range(const T* logits, int classes) {
  Floats largest = broadcast(-FLT_MAX), smallest = broadcast(INFINITY);
  for_each_vector(0, classes, [&](int at, int count) {
    const Floats values = load(logits + at, count);
    largest = running_max(keep_first(count, values, -INFINITY), largest);
    smallest = running_min(keep_first(count, values, INFINITY), smallest);
  });
  const float shift = fold(largest, larger);
  return {shift, bits_of(is_masked(smallest - shift)) != 0};
}

// The lanes in which the average's part of the target has mass at a masked class.
template <typename S, typename Weight>
Ints has_masked_mass(const MixOf<S>& target, S masked_label, const Column<Floats, Weight>& column,
                     Floats shifted) {
  const Floats part = target.stored * column.stored + (target.label - masked_label) * column.label;
  return is_masked(shifted) & (part != 0.0f);
}

// Whether the sweeps need kMasks. A sampled table's old draws are not their concern.
template <typename Reader>
bool needs_masks(const Reader reader, const Visit visit, int classes, LogitRange range) {
  if (!range.has_masked_class || !(reader.reads_average || blends_label(visit))) return false;
  Ints found = {};
  for_each_vector(0, classes, [&](int at, int count) {
    found |= has_masked_mass(visit.target, visit.masked_label, reader.column(at, count, Floats{}),
                             reader.logits(at, count) - range.largest);
  });
  return bits_of(found) != 0;
}

// The sums over logits less `shift`. It leaves each class's exponential in `exps`, and calls
// after_block(block, its sums). `upcoming` is a row soon to be visited, which is prefetched.
template <bool kMasks, typename T, bool kHasOptions, typename AfterBlock>
RowSums<Floats> gather_sums(const ColumnReader<T, kHasOptions> reader, const Visit visit,
                            int classes, float shift, const Row<T> upcoming, float* exps,
                            AfterBlock after_block) {
  // A prefetch of what is already in the cache is cheaper than a branch.
  const float* const average = upcoming.average ? upcoming.average : exps;
  const void* const gradient = upcoming.gradient ? upcoming.gradient : static_cast<void*>(exps);
  RowSums<Floats> sums = {};
  for_each_block(classes, [&](int number, int begin, int end) {
    RowSums<Floats> block = {};
    for_each_vector(begin, end, [&](int at, int count) {
      __builtin_prefetch(upcoming.logits + at);
      __builtin_prefetch(average + at);
      __builtin_prefetch(static_cast<const GradientOf<T>*>(gradient) + at);
      const Floats shifted = reader.logits(at, count) - shift;
      const Floats exp = exp_of_nonpositive(shifted);
      store(exps + at, exp, kLanes);
      const auto column = reader.column(at, count, exp);
      if constexpr (kMasks) {
        block.add(target_at(visit, shifted), column, shifted);
      } else {
        block.add(visit.target, column, shifted);
      }
    });
    after_block(number, block);
    sums.add(block);
  });
  return sums;
}

inline RowResult finish_lanes(const Mix& target, const RowSums<Floats>& sums) {
  return finish_row(target,
                    {fold(sums.exp, plus), fold(sums.fixed_mass, plus), fold(sums.fixed_dot, plus),
                     fold(sums.live_mass, plus), fold(sums.live_dot, plus)});
}

// Writes the gradient, and a dense table's average. Returns each lane's largest average.
template <bool kMasks, typename T, bool kHasOptions>
Floats write_row(const ColumnReader<T, kHasOptions> reader, const Visit visit, int classes,
                 float shift, const RowResult result, const float* exps) {
  const Row<T>& row = reader.row;
  const bool writes_average = row.average && visit.writes_table;
  Floats largest_average = {};
  for_each_vector(0, classes, [&](int at, int count) {
    const auto column = reader.column(at, count, load(exps + at, kLanes));
    const Floats average = result.mix(visit.average, column);
    const float scale = reader.constants.scale;
    const Floats gradient =
        kMasks ? result.gradient(target_at(visit, reader.logits(at, count) - shift), scale, column)
               : result.gradient(visit.target, scale, column);
    largest_average = larger(average, largest_average);
    if (writes_average) store(row.average + at, average, count);
    if (row.gradient) store(row.gradient + at, gradient, count);
  });
  return largest_average;
}

template <typename G>
void fill_row(G* gradient, int classes, float value) {
  if (!gradient) return;
  for_each_vector(0, classes,
                  [=](int at, int count) { store(gradient + at, broadcast(value), count); });
}

// Leaves what the reduction and backward need of a row.
inline void report_row(const Forward& call, const Constants& constants, float loss, float mass,
                       float confidence, int number, RowState& state) {
  state.loss = confidence * loss;
  state.share *= confidence;
  if (float* const factors = call.outputs.factors) {
    factors[number] = confidence;
    factors[call.batch.rows + number] = constants.scale * mass;
  }
}

inline void report_row(const Forward& call, const Constants& constants, const Visit& visit,
                       const RowResult& result, Floats largest_average, int number,
                       RowState& state) {
  const bool is_weighted = call.rule.weighs_by_confidence && visit.has_average && result.is_finite;
  report_row(call, constants, result.loss(), result.mass,
             is_weighted ? fold(largest_average, larger) : 1, number, state);
}

template <typename T>
MetricSums<float> sweep_for_metrics(const Row<T>& row, int classes, float shift) {
  MetricSums<float> sums = {};
  for_each_block(classes, [&](int, int begin, int end) {
    MetricSums<Floats> block = {};
    for_each_vector(begin, end, [&](int at, int count) {
      const Floats shifted = keep_first(count, load(row.logits + at, count), -INFINITY) - shift;
      const Floats one_hot = lane_numbers() == row.label - at ? broadcast(1) : Floats{};
      const Floats given = row.probabilities ? load(row.probabilities + at, count) : one_hot;
      block.add(exp_of_nonpositive(shifted), given, shifted);
    });
    sums.exp_dot += fold(block.exp_dot, plus);
    sums.target_mass += fold(block.target_mass, plus);
    sums.target_dot += fold(block.target_dot, plus);
  });
  return sums;
}

// It reads the logits, so it must come before a gradient is written over them. Out of line, so that
// the sweeps keep their registers.
template <typename T>
__attribute__((noinline, flatten)) void write_metrics(Forward call, int number,
                                                      RowSummary summary) {
  const Row<T> row(call, number);
  const int classes = call.batch.classes;
  // The driver has checked the range, but another thread may have edited the labels since.
  const int label = smaller(static_cast<uint32_t>(row.checked_label(classes)), classes - 1u);
  const float label_logit = load(row.logits + label, 1)[0];
  const Rivals rivals = rivals_of(summary, label, label_logit, classes);
  Ints is_outranked = {};
  for_each_vector(0, rivals.count, [&](int at, int count) {
    const Floats logits = keep_first(count, load(row.logits + at, count), -INFINITY);
    is_outranked |= outranks(logits, lane_numbers() + at < label, label_logit);
  });
  MetricSums<float> sums = {summary.live_dot, 1, label_logit - summary.largest};
  if (call.rule.weight || row.probabilities)
    sums = sweep_for_metrics(row, classes, summary.largest);
  store_metrics(call, number, summary, sums, rivals.may_be_correct && !bits_of(is_outranked));
}

template <typename T>
void skip_row(const Forward& call, int number) {
  fill_row(Row<T>(call, number).gradient, call.batch.classes, 0);
  if (float* const factors = call.outputs.factors) {
    factors[number] = factors[call.batch.rows + number] = 0;
  }
  if (call.outputs.metrics) clear_metrics(call, number);
}

}  // namespace
}  // namespace softtarget::cpu
