// The fused pass over a sampled table on a CPU: blend, loss, gradient and the new draws.
#pragma once

#include "../draws.h"
#include "row.h"

namespace softtarget::cpu {
namespace {

// ---- Old draws ----------------------------------------------------------------------------------
// A sample's stored draws, as a few more columns of its row.
//
// The sweeps of row.h treat the stored average as zero. These columns add its part to the sums, and
// then overwrite the gradient of the classes that it holds.

template <typename T, bool kHasOptions>
class OldDraws {
 public:
  // It copies the drawn classes' logits, since the gradient may be written over them.
  OldDraws(const ColumnReader<T, kHasOptions>& reader, const int32_t* drawn, int draws, int classes)
      : reader_(reader), draws_(draws) {
    for (int draw = 0; draw < draws; ++draw) {
      // The driver has checked the range, but another thread may have written the table since.
      const int at = classes_[draw] = smaller(static_cast<uint32_t>(drawn[draw]), classes - 1u);
      logits_[draw] = reader.row.logits[at];
      if (kHasOptions) {
        weights_[draw] = reader.weight ? reader.weight[at] : 1;
        if (reader.row.probabilities) probabilities_[draw] = reader.row.probabilities[at];
      }
    }
    count_and_sort();
  }

  int32_t sorted(int rank) const { return sorted_[rank]; }

  void add_to(RowSums<Floats>& sums, const Mix& target, float shift) const {
    for_each_vector(0, draws_, [&](int at, int count) {
      const Floats shifted = shifted_logits(at, count, shift);  // -inf past the last draw
      const Floats share = is_masked(shifted) ? Floats{} : broadcast(1.0f / draws_);
      const Column<Floats, Floats> column = {{}, share, {}, weights(at, count)};
      sums.add(target, column, shifted);
    });
  }

  // Writes the gradient of the drawn classes. Returns each lane's largest average.
  Floats write(const Visit& visit, const RowResult& result, float shift) const {
    Floats largest_average = {};
    for_each_vector(0, draws_, [&](int at, int count) {
      const Floats shifted = shifted_logits(at, count, shift);
      Column<Floats, Floats> column = {exp_of_nonpositive(shifted),
                                       load(counts_ + at, count) / static_cast<float>(draws_),
                                       labels(at, count), weights(at, count)};
      largest_average = larger(result.mix(visit.average, column), largest_average);
      if (!reader_.row.gradient) return;
      // A sample with old draws is past its first average, so only they are in the average's part.
      column.stored = is_masked(shifted) ? Floats{} : column.stored;
      GradientOf<T> rounded[kLanes];
      store(rounded, result.gradient(visit.target, reader_.constants.scale, column), kLanes);
      for (int lane = 0; lane < count; ++lane)
        reader_.row.gradient[classes_[at + lane]] = rounded[lane];
    });
    return largest_average;
  }

 private:
  // Comparing all pairs has no branch to mispredict, and beats a sort at these sizes.
  void count_and_sort() {
    for_each_vector(0, draws_, [&](int at, int count) {
      const Ints own = read_lanes<Ints>(classes_ + at, count), position = lane_numbers() + at;
      Ints equal = {}, rank = {};
      for (int other = 0; other < draws_; ++other) {
        equal -= own == classes_[other];  // a true comparison is -1
        rank -= own - (position > other) > classes_[other];
      }
      store(counts_ + at, __builtin_convertvector(equal, Floats), kLanes);
      for (int lane = 0; lane < count; ++lane) sorted_[rank[lane]] = own[lane];
    });
  }

  Floats shifted_logits(int at, int count, float shift) const {
    return keep_first(count, load(logits_ + at, count), -INFINITY) - shift;
  }

  Floats weights(int at, int count) const {
    return kHasOptions ? load(weights_ + at, count) : broadcast(1);
  }

  Floats labels(int at, int count) const {
    const Ints is_label = read_lanes<Ints>(classes_ + at, count) == reader_.row.label;
    const bool is_soft = kHasOptions && reader_.row.probabilities;
    const Floats given = is_soft    ? load(probabilities_ + at, count)
                         : is_label ? broadcast(1)
                                    : Floats{};
    return keep_first(count, reader_.constants.floor + reader_.constants.label_scale * given, 0);
  }

  const ColumnReader<T, kHasOptions>& reader_;
  int draws_;
  int32_t classes_[kMaxDraws], sorted_[kMaxDraws];
  T logits_[kMaxDraws];
  float counts_[kMaxDraws], weights_[kMaxDraws], probabilities_[kMaxDraws];
};

// ---- New draws ----------------------------------------------------------------------------------
// Finds the classes under the points of the dense segment (see ../draws.h).
//
// The segment runs through a row block by block, and through a block lane by lane. In that order
// the running sums within a block are plain vector additions, and only the blocks that hold a point
// need them.

// A float just below `limit`, so that a search for the first sum above it ends on a class with
// mass.
inline float below(float value, float limit) { return smaller(value, limit * 0x1.fffffep-1f); }

class BlockSums {
 public:
  // mass(at, count) gives a vector of masses, none negative. Some class of the block has mass.
  template <typename Mass>
  BlockSums(int begin, int end, Mass mass) : begin_(begin) {
    Floats running = {};
    for_each_vector(begin, end,
                    [&](int at, int count) { sums_[vectors_++] = running += mass(at, count); });
    for (int lane = 0; lane < kLanes; ++lane) {
      lane_starts_[lane] = total_;
      total_ += running[lane];
    }
  }

  // The class at `position`, from 0 to 1, along the block.
  int32_t class_at(float position) const {
    const float point = below(position * total_, total_);
    const int lane = -fold(lane_starts_ <= point, plus) - 1;  // a true comparison is -1
    const float within = below(point - lane_starts_[lane], sums_[vectors_ - 1][lane]);
    int first = 0;
    for (int size = vectors_; size > 1; size -= size / 2) {
      first += sums_[first + size / 2 - 1][lane] <= within ? size / 2 : 0;
    }
    return begin_ + first * kLanes + lane;
  }

 private:
  Floats sums_[kVectorsPerBlock];
  Floats lane_starts_ = {};
  float total_ = 0;
  int begin_, vectors_ = 0;
};

// Writes drawn[plan.kept, draws). `block_masses` holds the sum of `mass` over each block.
template <typename Mass>
void draw_from_blocks(const DrawPlan& plan, int draws, int classes, const float* block_masses,
                      Mass mass, int32_t* drawn) {
  double total = 0;
  for_each_block(classes, [&](int block, int, int) { total += block_masses[block]; });
  // The last block with mass ends at exactly `total`, so it takes whatever points are left.
  const auto point = [&](int draw) { return plan.dense_position(draw) * total; };
  double stop = 0;
  int draw = plan.kept;
  for_each_block(classes, [&](int block, int begin, int end) {
    const double start = stop, size = block_masses[block];
    stop += size;
    if (draw == draws || !(size > 0) || point(draw) > stop) return;
    const BlockSums sums(begin, end, mass);
    for (; draw < draws && point(draw) <= stop; ++draw) {
      drawn[draw] = sums.class_at(static_cast<float>(larger(point(draw) - start, 0.0) / size));
    }
  });
}

// ---- Kernel -------------------------------------------------------------------------------------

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

template <typename T>
void visit_masked_sampled_row(SampledForward call, Constants constants, int number, RowState& state,
                              float* workspace);

template <typename T, bool kHasOptions, bool kMasks = false>
void visit_sampled_row(const SampledForward& call, Constants constants, int number, RowState& state,
                       const Row<T>& upcoming, float* workspace) {
  const int classes = call.batch.classes, draws = call.table.draws;
  float *const exps = workspace, *const block_masses = workspace + classes + kLanes;
  const int32_t* const stored = call.table.drawn + state.sample * draws;
  const Updates& updates = call.updates;
  const LabelCheck& check = call.table.check;
  const int32_t label =
      check.labels || updates.labels ? Row<T>(call, number).checked_label(classes) : kNoLabel;
  const Visit visit = plan_visit(call.rule, call.table.visits[state.sample],
                                 is_relabelled(last_label(check, state.sample), label));
  const ColumnReader<T, kHasOptions> reader = {Row<T>(call, number), call.rule.weight, constants,
                                               false};

  const LogitRange range = logit_range(reader.row.logits, classes);
  if (!kMasks && needs_masks(reader, visit, classes, range)) {
    return visit_masked_sampled_row<T>(call, constants, number, state, workspace);
  }
  const float shift = range.largest;
  const OldDraws<T, kHasOptions> old(reader, stored, visit.reads_table ? draws : 0, classes);
  RowSums<Floats> sums = gather_sums<kMasks>(
      reader, visit, classes, shift, upcoming, exps,
      [=](int block, const RowSums<Floats>& own) { block_masses[block] = fold(own.exp, plus); });
  old.add_to(sums, visit.target, shift);
  const RowResult result = finish_lanes(visit.target, sums);
  if (call.outputs.metrics) write_metrics<T>(call, number, summary_of(visit, result, shift));

  Floats largest_average = {};
  if (!result.is_finite) {
    fill_row(reader.row.gradient, classes, NAN);
  } else if (reader.row.gradient) {
    largest_average = write_row<kMasks>(reader, visit, classes, shift, result, exps);
    largest_average = larger(old.write(visit, result, shift), largest_average);
  }
  report_row(call, constants, visit, result, largest_average, number, state);

  if (!updates.visits) return;
  updates.visits[number] = result.is_finite ? visit.visits_after : 0;
  if (updates.labels) updates.labels[number] = label;
  int32_t* const drawn = updates.drawn + int64_t{number} * draws;
  if (!visit.has_average) {
    std::memset(drawn, 0, draws * sizeof *drawn);
  } else if (result.is_finite && visit.writes_table) {
    const float offset = draw_offset(call.seeds[number], visit.visits_after);
    draw_row(reader, old, visit.average, result, offset, draws, classes, exps, block_masses, drawn);
  } else {
    std::memcpy(drawn, stored, draws * sizeof *drawn);
  }
}

// Out of line, so that the other rows' loops keep their registers.
template <typename T>
__attribute__((noinline, flatten)) void visit_masked_sampled_row(SampledForward call,
                                                                 Constants constants, int number,
                                                                 RowState& state,
                                                                 float* workspace) {
  visit_sampled_row<T, true, true>(call, constants, number, state, Row<T>(call, number), workspace);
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
