// One thread's part of a chunk of a row in the dense kernel.
#pragma once

#include "../rule.h"
#include "argmax.cuh"
#include "chunk_logits.cuh"

namespace softtarget::cuda {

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
  // All of the chunk's loads are in flight before any is waited for.
  SOFTTARGET_INLINE Chunk(const RowView& row, int first)
      : row_(row), first_(first), remaining_(row.call.batch.classes - first) {
    const T* const logits = static_cast<const T*>(row.call.batch.logits) + row.batch_offset + first;
    logits_.start_loading(logits, remaining_);
    const int stored_remaining = row.visit.reads_table ? remaining_ : 0;
    Tiling::for_each_pack([&](int pack, int offset) {
      stored_[pack] = {};
      if (offset < stored_remaining)
        stored_[pack] = load_pack<kWidth>(row.average + first + offset);
    });
    logits_.finish_loading(logits, remaining_);
  }

  SOFTTARGET_INLINE float max_logit() const {
    float largest = -FLT_MAX;
    Tiling::for_each_pack([&](int pack, int offset) {
      const Pack<T, kWidth> logits = logits_.logits(pack, offset);
      for (const T logit : logits.values) largest = fmaxf(largest, logit);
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

  // The sums of rule.h over `logit - shift`. It must come before write().
  SOFTTARGET_INLINE RowSums<float> exponentiate(float shift) {
    shift_ = shift;
    logits_.start_sweep();
    RowSums<float> sums = {};
    Tiling::for_each_pack([&](int pack, int offset) {
      const Pack<T, kWidth> logits = logits_.logits(pack, offset);
      Pack<float, kWidth> shifted, exps;
      for (int i = 0; i < kWidth; ++i) {
        shifted.values[i] = static_cast<float>(logits.values[i]) - shift;
        exps.values[i] = __expf(shifted.values[i]);
      }
      logits_.keep_exps(pack, exps);
      for_each_column(pack, offset, offset < remaining_, exps, [&](int i, auto column) {
        sums.add(row_.visit.target, column, shifted.values[i]);
      });
    });
    return sums;
  }

  // Writes the average and the gradient. Returns this thread's largest average.
  SOFTTARGET_INLINE float write(const RowResult& result) {
    first_ = opaque(first_);
    remaining_ = opaque(remaining_);
    logits_.start_sweep();
    auto* const gradients = static_cast<GradientOf<T>*>(row_.call.outputs.gradient);
    const float scale = result.is_finite ? row_.scale : NAN;
    const int average_remaining = row_.visit.writes_table && result.is_finite ? remaining_ : 0;
    const int gradient_remaining = gradients ? remaining_ : 0;
    auto* const own_gradient = gradients ? gradients + row_.batch_offset + first_ : nullptr;
    float max_average = 0;
    Tiling::for_each_pack([&](int pack, int offset) {
      Pack<float, kWidth> average;
      float gradient[kWidth];
      // Without options, a class past the end can pass for one of probability 0, which has the
      // least average. That saves a test for each pack.
      const bool is_inside = !kHasOptions || offset < remaining_;
      for_each_column(pack, offset, is_inside, logits_.exps(pack, offset, shift_),
                      [&](int i, auto column) {
                        average.values[i] = result.mix(row_.visit.average, column);
                        gradient[i] = result.gradient(row_.visit.target, scale, column);
                        max_average = fmaxf(max_average, average.values[i]);
                      });
      logits_.store_gradient(own_gradient, gradient_remaining, offset,
                             round_to_pack<GradientOf<T>>(gradient));
      if (offset < average_remaining) store_pack(row_.average + first_ + offset, average);
    });
    max_average = computed_now(max_average);
    logits_.finish_storing(own_gradient, gradient_remaining);
    return max_average;
  }

 private:
  static constexpr int kWidth = Tiling::kWidth;

  template <typename Step>
  SOFTTARGET_INLINE void for_each_column(int pack, int offset, bool is_inside,
                                         const Pack<float, kWidth>& exps, Step step) const {
    const float floor = row_.constants.floor, label_scale = row_.constants.label_scale;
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
      const float exp = exps.values[i], stored = stored_[pack].values[i];
      if constexpr (kHasOptions) {
        step(i, Column<float, float>{exp, stored, label.values[i], weight.values[i]});
      } else {
        step(i, Column<float, Unweighted>{exp, stored, label.values[i], {}});
      }
    }
  }

  const RowView& row_;
  int first_, remaining_;
  float shift_;
  ChunkLogits<T, Tiling> logits_;
  Pack<float, kWidth> stored_[Tiling::kPacks];
};

}  // namespace softtarget::cuda
