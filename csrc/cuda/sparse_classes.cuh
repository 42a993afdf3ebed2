// Corrections at a row's old draws and its integer label: at most draws + 1 classes.
//
// The sweeps treat every class as if its stored average and one-hot label were 0, so that they need
// no look-up for each class. A thread corrects the entries rank, rank + group size, and so on.
#pragma once

#include "../rule.h"
#include "assertions.cuh"
#include "sampled_layout.cuh"

namespace softtarget::cuda {

template <typename T, typename Group>
class SparseClasses {
 public:
  // The group must synchronise before add_to_sums(). The draws are not checked or used yet, since
  // they mean nothing where the sample has no average.
  SOFTTARGET_INLINE SparseClasses(const SharedArrays<T>& shared, const int32_t* drawn, int draws,
                                  int label)
      : shared_(shared), draws_(draws) {
#pragma unroll 1
    for (int entry = Group::thread_rank(); entry <= draws; entry += Group::size()) {
      shared.classes[entry] = entry < draws ? drawn[entry] : label;
    }
  }

  // Adds the corrections to this thread's sums, sorts the old draws, and saves the logits, which
  // the gradient may overwrite. The draws are in any order, so all pairs are compared.
  template <typename Row>
  SOFTTARGET_INLINE void add_to_sums(const Row& row, const Visit& visit, float max_logit,
                                     RowSums<float>& sums) const {
    const int old_draws = visit.reads_table ? draws_ : 0;
#pragma unroll 1
    for (int entry = Group::thread_rank(); entry <= draws_; entry += Group::size()) {
      shared_.stored[entry] = kUnused;
      const bool is_draw = entry < old_draws, is_label = entry == draws_ && row.label != kNoLabel;
      if (!is_draw && !is_label) continue;
      const int at = shared_.classes[entry];
      if (is_draw) assert_draw(at, row.classes());
      const float logit = row.logit(at);
      int smaller = 0, equal = 0, equal_before = 0;
#pragma unroll 4
      for (int other = 0; other < old_draws; ++other) {
        const int other_class = shared_.classes[other];
        smaller += other_class < at;
        equal += other_class == at;
        equal_before += other_class == at && other < entry;
      }
      if (is_draw) shared_.sorted[smaller + equal_before] = at;
      if (equal_before > 0) continue;  // the first entry of a class stands for all of them
      const float stored = static_cast<float>(equal) / static_cast<float>(draws_);
      shared_.stored[entry] = stored;
      shared_.logits[entry] = logit;
      const Column<float, typename Row::Weight> missed = {0, stored, row.one_hot(at),
                                                          row.weight(at)};
      sums.add(visit.target, missed, logit - max_logit);
    }
  }

  // Overwrites these classes' gradient, so that it is rounded only once. The group must have
  // synchronised since the second sweep. Returns this thread's largest average.
  template <typename Row, typename Writer>
  SOFTTARGET_INLINE float write_gradient(const Row& row, const Writer& writer) const {
    float max_average = 0;
#pragma unroll 1
    for (int entry = Group::thread_rank(); entry <= draws_; entry += Group::size()) {
      if (shared_.stored[entry] == kUnused) continue;
      const int at = shared_.classes[entry];
      const float label = row.smoothed(row.probability(at)) + row.one_hot(at);
      const Column<float, typename Row::Weight> column = {
          writer.exp(shared_.logits[entry]), shared_.stored[entry], label, row.weight(at)};
      writer.gradient[at] = writer.gradient_of(column);
      max_average = fmaxf(max_average, writer.average_of(column));
    }
    return max_average;
  }

 private:
  static constexpr float kUnused = -1;  // in place of an entry's stored average

  const SharedArrays<T>& shared_;
  const int draws_;
};

}  // namespace softtarget::cuda
