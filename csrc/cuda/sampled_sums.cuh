// The first sweep of the sampled pass. Which thread sums a class, and in what order, depends on the
// class's number alone.
#pragma once

#include "argmax.cuh"
#include "row_sums.cuh"
#include "sampled_layout.cuh"
#include "sampled_row.cuh"

namespace softtarget::cuda {

// One thread's sums over its classes. They leave out the old draws and an integer label's 1, which
// SparseClasses adds, and take the label's coefficient in the target to be 1.
struct ThreadSums {
  RunningSums running;
  float label_mass = 0;  // the sum of the smoothed label's positive entries
  ArgMax argmax;         // of the probabilities

  SOFTTARGET_INLINE RowSums<float> for_target(const Mix& target) const {
    RowSums<float> sums = running.sums;
    sums.fixed_mass *= target.label;
    sums.fixed_dot = weighted(target.label, sums.fixed_dot);
    return sums;
  }
};

// Adds this thread's classes of one chunk, which start at `first`. With kIsFull, the chunk lies
// wholly inside the row.
template <typename Tiling, bool kIsFull, typename Row>
SOFTTARGET_INLINE void add_chunk(const Row& row, int first, ThreadSums& own) {
  const int remaining = row.classes() - first;
  const int in_window = first - row.window_begin();
  float logits[Tiling::kPacks], probabilities[Tiling::kPacks];
  typename Row::Weight weights[Tiling::kPacks];
  float max_logit = own.running.max;
  Tiling::for_each_pack([&](int i, int offset) {
    logits[i] = -INFINITY, probabilities[i] = 0, weights[i] = {};
    if (!kIsFull && offset >= remaining) return;
    logits[i] = row.window()[in_window + offset];
    probabilities[i] = row.probability(first + offset);
    weights[i] = row.weight(first + offset);
  });
  for (const float logit : logits) max_logit = fmaxf(max_logit, logit);
  own.running.raise_max(max_logit);

  RowSums<float> sums = {};
  float label_mass = 0;
  Tiling::for_each_pack([&](int i, int offset) {
    const bool is_inside = kIsFull || offset < remaining;
    const float shifted = logits[i] - max_logit;
    const float label = is_inside ? row.smoothed(probabilities[i]) : 0;
    const Column<float, typename Row::Weight> column = {__expf(shifted), 0, label, weights[i]};
    sums.add(Mix{0, 0, 1}, column, shifted);
    label_mass += fmaxf(label, 0);
    if (row.probabilities() && is_inside) own.argmax.add(probabilities[i], first + offset);
  });
  own.running.sums.add(sums);
  own.label_mass += label_mass;
}

// Leaves the row's last window in shared memory. The sums are shifted by the row's largest logit.
template <typename Tiling, typename Row>
SOFTTARGET_INLINE ThreadSums sum_row(Row& row, const SharedLayout& layout) {
  using Group = typename Tiling::Group;
  static_assert(Tiling::kWidth == 1, "a pack would have to be aligned");
  const int classes = row.classes(), chunk_size = Tiling::chunk_size();
  ThreadSums own;
  int begin = 0, end = layout.first_window;
  while (true) {
    row.template load_window<Group>(begin, end);
#pragma unroll 1
    for (; end - begin >= chunk_size; begin += chunk_size) {
      add_chunk<Tiling, true>(row, begin + Tiling::first_class(), own);
    }
    if (end == classes) break;
    end += classes - end < layout.window ? classes - end : layout.window;
    Group::sync();
  }
  if (begin + Tiling::first_class() < classes) {
    add_chunk<Tiling, false>(row, begin + Tiling::first_class(), own);
  }
  own.running.raise_max(Group::max(own.running.max));
  return own;
}

}  // namespace softtarget::cuda
