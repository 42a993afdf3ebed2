// One thread's part of a chunk of a row in the dense kernel, held in registers.
#pragma once

#include "../rule.h"
#include "argmax.cuh"
#include "memory.cuh"
#include "tiling.cuh"

namespace softtarget::cuda {

// An optimisation barrier. Without it the compiler keeps values derived from the thread's position,
// such as each class's label, live from one sweep to the next, and spills registers.
SOFTTARGET_INLINE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// One visit to one row.
struct RowView {
  const Forward& call;
  const Constants& constants;
  float scale;  // of the gradient
  Visit visit;
  int64_t batch_offset;  // where the row starts in the logits, probabilities and gradient
  float* average;
  int label;
  bool needs_argmax;  // of its probabilities, for the label check
};

// Without kHasOptions there are no class weights or probability targets, and the arithmetic has no
// branch at all: packs past the row's end hold values that add nothing, and are never stored.
template <typename T, typename Tiling, bool kHasOptions>
class Chunk {
 public:
  // No loaded value is used here, so all of the chunk's loads are in flight at once.
  SOFTTARGET_INLINE Chunk(const RowView& row, int first)
      : row_(row), first_(first), remaining_(row.call.batch.classes - first) {
    const T* const logits = static_cast<const T*>(row.call.batch.logits) + row.batch_offset + first;
    const int stored_remaining = row.visit.reads_table ? remaining_ : 0;
    Tiling::for_each_pack([&](int pack, int offset) {
      logits_[pack] = filled_pack<kWidth, T>(-INFINITY);
      stored_[pack] = {};
      if (offset < remaining_) logits_[pack] = load_pack<kWidth>(logits + offset);
      if (offset < stored_remaining)
        stored_[pack] = load_pack<kWidth>(row.average + first + offset);
    });
  }

  SOFTTARGET_INLINE float max_logit() const {
    float largest = -FLT_MAX;
    Tiling::for_each_pack([&](int pack, int) {
      for (const T logit : logits_[pack].values) largest = fmaxf(largest, logit);
    });
    return largest;
  }

  SOFTTARGET_INLINE void add_probabilities(ArgMax& argmax) const {
    const float* const given = row_.call.batch.probabilities + row_.batch_offset + first_;
    Tiling::for_each_pack([&](int, int offset) {
      Pack<float, kWidth> pack = filled_pack<kWidth>(-INFINITY);
      if (offset < remaining_) pack = load_pack<kWidth>(given + offset);
      for (int i = 0; i < kWidth; ++i) argmax.add(pack.values[i], first_ + offset + i);
    });
  }

  // The sums of rule.h over `logit - shift`. The exponentials are kept for write().
  SOFTTARGET_INLINE RowSums<float> exponentiate(float shift) {
    RowSums<float> sums = {};
    Tiling::for_each_pack([&](int pack, int offset) {
      float shifted[kWidth];
      for (int i = 0; i < kWidth; ++i) {
        shifted[i] = static_cast<float>(logits_[pack].values[i]) - shift;
        exps_[pack].values[i] = __expf(shifted[i]);
      }
      for_each_column(pack, offset,
                      [&](int i, auto column) { sums.add(row_.visit.target, column, shifted[i]); });
    });
    return sums;
  }

  // Writes the average and the gradient. Returns this thread's largest average.
  SOFTTARGET_INLINE float write(const RowResult& result) {
    first_ = opaque(first_);
    remaining_ = opaque(remaining_);
    auto* const gradients = static_cast<GradientOf<T>*>(row_.call.outputs.gradient);
    const float scale = result.is_finite ? row_.scale : NAN;
    const int average_remaining = row_.visit.writes_table && result.is_finite ? remaining_ : 0;
    const int gradient_remaining = gradients ? remaining_ : 0;
    auto* const own_gradient = gradients ? gradients + row_.batch_offset + first_ : nullptr;
    float max_average = 0;
    Tiling::for_each_pack([&](int pack, int offset) {
      Pack<float, kWidth> average;
      Pack<GradientOf<T>, kWidth> gradient;
      for_each_column(pack, offset, [&](int i, auto column) {
        average.values[i] = result.mix(row_.visit.average, column);
        gradient.values[i] = result.gradient(row_.visit.target, scale, column);
        max_average = fmaxf(max_average, average.values[i]);
      });
      if (offset < average_remaining) store_pack(row_.average + first_ + offset, average);
      if (offset < gradient_remaining) store_pack(own_gradient + offset, gradient);
    });
    return max_average;
  }

 private:
  static constexpr int kWidth = Tiling::kWidth;

  template <typename Step>
  SOFTTARGET_INLINE void for_each_column(int pack, int offset, Step step) const {
    const float floor = row_.constants.floor, label_scale = row_.constants.label_scale;
    const bool is_inside = offset < remaining_;
    Pack<float, kWidth> label, weight = filled_pack<kWidth>(1.0f);
    for (int i = 0; i < kWidth; ++i) {
      label.values[i] = row_.label - first_ == offset + i ? floor + label_scale
                        : is_inside                       ? floor
                                                          : 0;
    }
    if (const float* given = row_.call.batch.probabilities; kHasOptions && given && is_inside) {
      label = load_pack<kWidth>(given + row_.batch_offset + first_ + offset);
      for (float& value : label.values) value = floor + label_scale * value;
    }
    if (const float* weights = row_.call.rule.weight; kHasOptions && weights && is_inside) {
      weight = load_pack<kWidth>(weights + first_ + offset);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float exp = exps_[pack].values[i], stored = stored_[pack].values[i];
      if constexpr (kHasOptions) {
        step(i, Column<float, float>{exp, stored, label.values[i], weight.values[i]});
      } else {
        step(i, Column<float, Unweighted>{exp, stored, label.values[i], {}});
      }
    }
  }

  const RowView& row_;
  int first_, remaining_;
  Pack<T, kWidth> logits_[Tiling::kPacks];
  Pack<float, kWidth> exps_[Tiling::kPacks], stored_[Tiling::kPacks];
};

}  // namespace softtarget::cuda
