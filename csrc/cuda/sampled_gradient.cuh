// The second sweep of the sampled pass, which writes the gradient. It is elementwise, so threads
// can take packs by address.
#pragma once

#include "../rule.h"
#include "memory.cuh"
#include "peel.cuh"
#include "sampled_row.cuh"

namespace softtarget::cuda {

template <typename T, typename Group, bool kHasOptions>
class GradientWriter {
  using Row = SampledRow<T, kHasOptions>;
  using RowColumn = Column<float, typename Row::Weight>;

 public:
  static constexpr int kWidth = kGradientPack<T>;

  SOFTTARGET_INLINE GradientWriter(const Row& row, const Visit& visit, const RowResult& result,
                                   float max_logit, float scale)
      : gradient(static_cast<GradientOf<T>*>(row.call.outputs.gradient) + row.batch_offset),
        row_(row),
        visit_(visit),
        result_(result),
        max_logit_(max_logit),
        scale_(result.is_finite ? scale : NAN) {}

  // Writes every class as if it were neither drawn nor the integer label. A thread overwrites only
  // the logits that it has just read. Returns this thread's largest average, also uncorrected.
  SOFTTARGET_INLINE float write_row() const {
    // Without probabilities, the largest average is at the largest logit.
    float max_average = row_.probabilities() ? 0 : average_of({1, 0, row_.smoothed(0), {}});
    const int split = row_.window_begin();
    // What is not in shared memory comes first, while L2 still holds it.
    if (split > 0) write_range<true>(row_.logits(), 0, split, max_average);
    write_range<false>(row_.window(), split, row_.classes() - split, max_average);
    return max_average;
  }

  SOFTTARGET_INLINE float exp(float logit) const { return __expf(logit - max_logit_); }

  SOFTTARGET_INLINE float gradient_of(const RowColumn& column) const {
    return result_.gradient(visit_.target, scale_, column);
  }

  SOFTTARGET_INLINE float average_of(const RowColumn& column) const {
    return result_.mix(visit_.average, column);
  }

  GradientOf<T>* const gradient;  // the row's

 private:
  // Writes `count` classes from `begin` on, whose logits start at `logits`.
  template <bool kIsGlobal>
  SOFTTARGET_INLINE void write_range(const T* logits, int begin, int count,
                                     float& max_average) const {
    const PeeledRange range = peel<kWidth>(gradient + begin, count);
    range.for_each_scalar<Group>([&](int at) {
      const Pack<float, 1> logit = {logits[at]};
      store_pack(gradient + begin + at, gradients(logit, begin + at, max_average));
    });
    // Logits that are a view may be aligned differently from the gradient.
    if (misalignment<kWidth>(logits) != misalignment<kWidth>(gradient + begin)) {
      return range.for_each_pack<Group, kWidth>([&](int at) {
        const Pack<float, kWidth> values = load_unaligned<kWidth>(logits + at);
        store_streaming(gradient + begin + at, gradients(values, begin + at, max_average));
      });
    }

    // Backwards, because the logits that were read last are the likeliest to be in L2. Streaming
    // accesses keep the gradient, and logits that are no longer needed, from evicting the rest.
    constexpr int kInFlight = kIsGlobal && !kHasOptions ? 4 : 1;
    const int stride = Group::size() * kWidth;
    int last = range.packs_end - (static_cast<int>(Group::thread_rank()) + 1) * kWidth;
#pragma unroll 1
    for (; last >= range.packs_begin; last -= kInFlight * stride) {
      // The gradient may alias the logits, so the compiler cannot move loads above stores itself.
      PackBits<T, kWidth> packs[kInFlight] = {};
#pragma unroll
      for (int i = 0, at = last; i < kInFlight; ++i, at -= stride) {
        if (at < range.packs_begin) continue;
        const auto* const from = reinterpret_cast<const PackBits<T, kWidth>*>(logits + at);
        packs[i] = kIsGlobal ? __ldcs(from) : *from;
      }
#pragma unroll
      for (int i = 0, at = last; i < kInFlight; ++i, at -= stride) {
        if (at < range.packs_begin) continue;
        const Pack<float, kWidth> values = unpack<T, kWidth>(packs[i]);
        store_streaming(gradient + begin + at, gradients(values, begin + at, max_average));
      }
    }
  }

  // The gradient of kCount classes from `first` on.
  template <int kCount>
  SOFTTARGET_INLINE Pack<GradientOf<T>, kCount> gradients(const Pack<float, kCount>& logits,
                                                          int first, float& max_average) const {
    const auto probabilities = load_or_fill<kCount>(row_.probabilities(), first, 0);
    const auto weights = load_or_fill<kCount>(row_.weights(), first, 1);
    float values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      RowColumn column = {exp(logits.values[i]), 0, row_.smoothed(probabilities.values[i]), {}};
      if constexpr (kHasOptions) {
        column.weight = weights.values[i];
        max_average = fmaxf(max_average, average_of(column));
      }
      values[i] = gradient_of(column);
    }
    return round_to_pack<GradientOf<T>>(values);
  }

  // kCount values from `values[first]` on, at any alignment; `otherwise` if `values` is null.
  template <int kCount>
  SOFTTARGET_INLINE static Pack<float, kCount> load_or_fill(const float* values, int first,
                                                            float otherwise) {
    if (!values) return filled_pack<kCount>(otherwise);
    values += first;
    return misalignment<kCount>(values) == 0 ? load_pack<kCount>(values)
                                             : load_unaligned<kCount>(values);
  }

  const Row& row_;
  const Visit visit_;
  const RowResult result_;
  const float max_logit_, scale_;
};

}  // namespace softtarget::cuda
