// A sample's stored draws, as a few more columns of its row.
//
// The sweeps of row.h treat the stored average as zero. These columns add its part to the sums, and
// then overwrite the gradient of the classes that it holds.
#pragma once

#include "row.h"

namespace softtarget::cpu {
namespace {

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
      const Floats share = keep_first(count, broadcast(1.0f / draws_), 0);
      const Column<Floats, Floats> column = {{}, share, {}, weights(at, count)};
      sums.add(target, column, shifted_logits(at, count, shift));
    });
  }

  // Writes the gradient of the drawn classes. Returns each lane's largest average.
  Floats write(const Visit& visit, const RowResult& result, float shift) const {
    Floats largest_average = {};
    for_each_vector(0, draws_, [&](int at, int count) {
      const Column<Floats, Floats> column = {exp_of_nonpositive(shifted_logits(at, count, shift)),
                                             load(counts_ + at, count) / static_cast<float>(draws_),
                                             labels(at, count), weights(at, count)};
      largest_average = larger(result.mix(visit.average, column), largest_average);
      if (!reader_.row.gradient) return;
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

}  // namespace
}  // namespace softtarget::cpu
