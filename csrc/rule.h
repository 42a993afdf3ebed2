// The rule for one row, stated once for the CPU and CUDA kernels.
//
// The new average and the target are both linear in the stored average, the prediction and the
// label. So the schedule comes down to six coefficients (plan_visit), one sweep over the row
// gathers every sum that the loss needs (RowSums), and a second sweep writes the row out
// (RowResult). `V` holds a value for each class and `S` one for each row. Both are float on a GPU.
// On a CPU `V` is a vector, and so is `S` where each of its lanes has a row of its own.
#pragma once

#include <math.h>

#include <cfloat>
#include <cstdint>

#include "operands.h"

// Inlining is forced because the CPU kernel is compiled once per instruction set: the linker could
// otherwise hand the baseline kernel an AVX-512 copy of a shared function.
#ifdef __CUDACC__
#define SOFTTARGET_INLINE __device__ __forceinline__
#else
#define SOFTTARGET_INLINE inline __attribute__((always_inline))
#endif

namespace softtarget {

// ---- One visit ----------------------------------------------------------------------------------

// stored * (the table's row) + prediction * softmax(logits) + label * (the smoothed label)
template <typename S>
struct MixOf {
  S stored, prediction, label;
};
using Mix = MixOf<float>;

struct Visit {
  Mix average;  // the sample's average after this visit
  Mix target;
  float masked_label;  // target.label at a masked class, where the average has no share
  bool has_average;    // after this visit
  bool reads_table;
  bool writes_table;
  int32_t visits_after;
};

// A row that `forgets` visits a new sample, whatever the table holds.
SOFTTARGET_INLINE Visit plan_visit(const Rule& rule, int32_t visits, bool forgets) {
  if (forgets) visits = 0;
  const float beta = rule.rates[0], gamma = rule.rates[1];
  const bool had_average = visits > rule.burn_in;
  const bool observes = rule.action == Action::kObserve, records = rule.action == Action::kRecord;

  Visit visit = {};
  visit.reads_table = had_average;
  visit.has_average = had_average || observes || (records && visits == rule.burn_in);
  visit.visits_after = observes && !had_average ? rule.burn_in : visits;
  if (rule.action != Action::kRead && visit.visits_after < INT32_MAX) ++visit.visits_after;
  if (!visit.has_average) {
    visit.target.label = visit.masked_label = 1;
    visit.writes_table = forgets && records;  // zeros
    return visit;
  }

  const Mix old = had_average                       ? Mix{1, 0, 0}
                  : records && rule.starts_at_label ? Mix{0, 0, 1}
                                                    : Mix{0, 1, 0};
  visit.writes_table = observes || (records && (visits - rule.burn_in) % rule.update_every == 0);
  const float kept = visit.writes_table ? beta : 1;
  visit.average = {kept * old.stored, kept * old.prediction + (1 - kept), kept * old.label};
  const Mix blended = rule.lagged ? old : visit.average;
  visit.target = {gamma * blended.stored, gamma * blended.prediction,
                  gamma * blended.label + (1 - gamma)};
  visit.masked_label = 1 - gamma;
  return visit;
}

// `shifted_logit` is the logit less the row's largest. Masked classes seldom have mass, so kernels
// leave them out of their sweeps' arithmetic, and send the rows in which one has down a slower
// path.
template <typename V>
SOFTTARGET_INLINE auto is_masked(V shifted_logit) {
  return shifted_logit < -1000.0f;
}

// The target at classes that may be masked. Their prediction is 0 in any case.
template <typename V>
SOFTTARGET_INLINE MixOf<V> target_at(const Visit& visit, V shifted_logit) {
  const Mix& target = visit.target;
  const V zero = {};  // subtracting it makes a V of a float
  return {is_masked(shifted_logit) ? zero : target.stored - zero, target.prediction - zero,
          is_masked(shifted_logit) ? visit.masked_label - zero : target.label - zero};
}

// Whether the average's part of the target holds some of the label, as a first average may.
SOFTTARGET_INLINE bool blends_label(const Visit& visit) {
  return visit.target.label != visit.masked_label;
}

// What is the same for every row of a call, worked out once on the host.
struct Constants {
  // Label smoothing, as y = floor + label_scale * (the one-hot label or the given probability).
  float floor, label_scale;
  // What the gradient is multiplied by as it is written. For a mean it starts as 1 / rows, and a
  // kernel that counts the true divisor uses that, so that backward finds nothing left to do.
  float scale;
};

static inline Constants constants_of(const Forward& call) {
  const float smoothing = call.rule.label_smoothing;
  const bool is_mean = call.outputs.reduction == Reduction::kMean;
  return {smoothing / static_cast<float>(call.batch.classes), 1 - smoothing,
          is_mean ? 1 / static_cast<float>(call.batch.rows) : 1};
}

// The class weight where there is none. Multiplying by it costs nothing.
struct Unweighted {
  template <typename V>
  SOFTTARGET_INLINE V operator*(V value) const {
    return value;
  }
};

// One class of a row, or one vector of classes. Past the row's end, exp, stored and label are 0.
template <typename V, typename Weight>
struct Column {
  V exp;  // exp(logit - the row's largest logit)
  V stored, label;
  Weight weight;
};

// A term of weight 0 is 0, even where the value is infinite.
template <typename V>
SOFTTARGET_INLINE V add_weighted(V sum, V weight, V value) {
  return weight != 0.0f ? sum + weight * value : sum;
}

SOFTTARGET_INLINE float weighted(float weight, float value) {
  return weight != 0 ? weight * value : 0;
}

// The target has a fixed part, known before the softmax's divisor is, and a live part that is a
// multiple of the prediction. Each has a mass, sum(w t), and a dot product with the shifted logits.
template <typename V>
struct RowSums {
  V exp, fixed_mass, fixed_dot, live_mass, live_dot;

  // Returns the column's fixed mass.
  template <typename S, typename Weight>
  SOFTTARGET_INLINE V add(const MixOf<S>& target, const Column<V, Weight>& column,
                          V shifted_logit) {
    const V fixed = column.weight * (target.stored * column.stored + target.label * column.label);
    const V live = column.weight * column.exp;
    exp += column.exp;
    fixed_mass += fixed;
    fixed_dot = add_weighted(fixed_dot, fixed, shifted_logit);
    live_mass += live;
    live_dot = add_weighted(live_dot, live, shifted_logit);
    return fixed;
  }

  SOFTTARGET_INLINE void add(const RowSums& part) {
    exp += part.exp;
    fixed_mass += part.fixed_mass;
    fixed_dot += part.fixed_dot;
    live_mass += part.live_mass;
    live_dot += part.live_dot;
  }
};

template <typename S>
struct RowResultOf {
  S sum;          // of the exponentials
  S inverse_sum;  // turns Column::exp into a probability
  S mass;
  S dot;
  S live_dot;  // for the metrics
  decltype(S{} == S{}) is_finite;

  // Neither term is negative, so nothing cancels.
  SOFTTARGET_INLINE S loss(S log_of_sum) const { return mass * log_of_sum - dot; }
  SOFTTARGET_INLINE S loss() const { return is_finite ? loss(logf(sum)) : NAN; }

  template <typename M, typename V, typename Weight>
  SOFTTARGET_INLINE V mix(const MixOf<M>& of, const Column<V, Weight>& column) const {
    return of.stored * column.stored + (of.prediction * inverse_sum) * column.exp +
           of.label * column.label;
  }

  // scale * (mass * p - w t). The scale goes into the coefficients, which the whole row shares.
  template <typename M, typename V, typename Weight>
  SOFTTARGET_INLINE V gradient(const MixOf<M>& target, float scale,
                               const Column<V, Weight>& column) const {
    const MixOf<M> scaled = {scale * target.stored, scale * target.prediction,
                             scale * target.label};
    return (scale * mass * inverse_sum) * column.exp - column.weight * mix(scaled, column);
  }
};
using RowResult = RowResultOf<float>;

template <typename S>
SOFTTARGET_INLINE RowResultOf<S> finish_row(const MixOf<S>& target, const RowSums<S>& sums) {
  RowResultOf<S> row;
  row.sum = sums.exp;
  row.inverse_sum = 1.0f / sums.exp;
  const S live = target.prediction * row.inverse_sum;
  row.mass = sums.fixed_mass + live * sums.live_mass;
  row.dot = sums.fixed_dot + live * sums.live_dot;
  row.live_dot = sums.live_dot;
  // A maximum drops NaN. The mass does not: NaN, +inf, a row of -inf and a NaN target all spoil it.
  row.is_finite = 0.0f * row.mass == 0.0f;
  return row;
}

// ---- Metrics ------------------------------------------------------------------------------------
// Outputs::metrics. They follow from the row's sums and its label's logit. Only class weights,
// which are part of live_dot, and probability targets need a sweep of their own.

// What the sweep for the sums has found.
struct RowSummary {
  float largest, sum, live_dot;
  bool is_finite, had_average;
};

SOFTTARGET_INLINE RowSummary summary_of(const Visit& visit, const RowResult& result,
                                        float largest) {
  return {largest, result.sum, result.live_dot, result.is_finite, visit.reads_table};
}

// Dot products with the shifted logits. The target has no weight and no smoothing.
template <typename V>
struct MetricSums {
  V exp_dot, target_mass, target_dot;

  SOFTTARGET_INLINE void add(V exp, V probability, V shifted_logit) {
    exp_dot = add_weighted(exp_dot, exp, shifted_logit);
    target_mass += probability;
    target_dot = add_weighted(target_dot, probability, shifted_logit);
  }
};

// Whether the label can be the row's argmax at all, and if so among how many of the first classes
// one may still outrank it.
struct Rivals {
  bool may_be_correct;
  int count;
};

SOFTTARGET_INLINE Rivals rivals_of(const RowSummary& row, int label, float label_logit,
                                   int classes) {
  if (!row.is_finite) return {true, classes};  // its maximum has dropped any NaN
  return label_logit == row.largest ? Rivals{true, label} : Rivals{false, 0};
}

// Whether argmax takes a class before the label. As in torch, NaN is the largest of all.
template <typename V, typename Mask>
SOFTTARGET_INLINE auto outranks(V logit, Mask is_earlier, float label_logit) {
  if (label_logit != label_logit) return (logit != logit) & is_earlier;
  return (logit != logit) | (logit > label_logit) | ((logit == label_logit) & is_earlier);
}

SOFTTARGET_INLINE float& metric(const Forward& call, int which, int row) {
  return call.outputs.metrics[int64_t{which} * call.batch.rows + row];
}

SOFTTARGET_INLINE void store_metrics(const Forward& call, int number, const RowSummary& row,
                                     const MetricSums<float>& sums, bool is_correct) {
  const float log_of_sum = logf(row.sum);
  metric(call, 0, number) = weighted(sums.target_mass, log_of_sum) - sums.target_dot;
  metric(call, 1, number) = is_correct && sums.target_mass == sums.target_mass;  // NaN is no label
  metric(call, 2, number) = log_of_sum - sums.exp_dot / row.sum;
  metric(call, 3, number) = row.had_average && row.is_finite;
}

// Of an ignored row.
SOFTTARGET_INLINE void clear_metrics(const Forward& call, int number) {
  for (int which = 0; which < 4; ++which) metric(call, which, number) = 0;
}

// ---- Label check --------------------------------------------------------------------------------

// Whether a row of this label must forget the average of a sample whose last label was `before`.
template <typename Labels>
SOFTTARGET_INLINE auto is_relabelled(Labels before, Labels label) {
  return (before != label) & (before != kNoLabel) & (label != kNoLabel);
}

SOFTTARGET_INLINE bool is_first_change(LabelChanges& changes) {
#ifdef __CUDACC__
  return atomicAdd(reinterpret_cast<unsigned long long*>(&changes.count), 1ull) == 0;
#else
  return __atomic_fetch_add(&changes.count, 1, __ATOMIC_RELAXED) == 0;
#endif
}

// Reports a sample whose label is not the one that it had. Any number of threads may call it.
SOFTTARGET_INLINE void compare_labels(LabelChanges& changes, int64_t sample, int32_t before,
                                      int32_t after) {
  if (!is_relabelled(before, after) || !is_first_change(changes)) return;
  changes.sample = sample;
  changes.before = before;
  changes.after = after;
}

SOFTTARGET_INLINE int32_t& visits_of(const DenseTable& table, int64_t sample) {
  return table.visits[sample * table.stride];
}

SOFTTARGET_INLINE int32_t last_label(const DenseTable& table, int64_t sample) {
  if (!table.has_labels) return kNoLabel;
  return static_cast<int32_t>(static_cast<uint32_t>(table.visits[2 * sample + 1]) - 1);
}

SOFTTARGET_INLINE void store_label(const DenseTable& table, int64_t sample, int32_t label) {
  table.visits[2 * sample + 1] = static_cast<int32_t>(static_cast<uint32_t>(label) + 1);
}

// ---- Repeated samples ---------------------------------------------------------------------------
// Rows act as if taken one after another, though many workers take them at once. To that end each
// row is linked to the next row of its sample. The worker of a chain's first row takes the whole
// chain, in order, so no two workers touch one row of the table.

constexpr int32_t kNoRow = -1;

// Fibonacci hashing, which spreads consecutive and evenly spaced sample numbers alike.
SOFTTARGET_INLINE uint32_t hash_sample(int64_t sample, int bits) {
  return static_cast<uint32_t>(static_cast<uint64_t>(sample) * 0x9e3779b97f4a7c15u >> (64 - bits));
}

}  // namespace softtarget
