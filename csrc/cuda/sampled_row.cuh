// One row of the sampled pass, and the window of its logits that is in shared memory.
//
// A row of odd width has an alignment that depends on its position in the batch, but its sums and
// draws must not. So logits are copied to shared memory in aligned 16-byte packs, and then read
// from there one by one, by class number.
#pragma once

#include "../rule.h"
#include "memory.cuh"
#include "peel.cuh"
#include "shared_memory.cuh"

namespace softtarget::cuda {

// Without kHasOptions there are no class weights or probability targets.
template <typename T, bool kHasOptions>
class SampledRow {
 public:
  using Weight = std::conditional_t<kHasOptions, float, Unweighted>;
  static constexpr int kWidth = kMaxPackBytes / sizeof(T);

  // `buffer` is aligned to a pack, and holds the longest window plus one pack.
  SOFTTARGET_INLINE SampledRow(const Forward& call, const Constants& constants, int row, int label,
                               T* buffer)
      : call(call),
        constants(constants),
        batch_offset(int64_t{row} * call.batch.row_stride),
        label(label),
        row_(row),
        window_(buffer + misalignment<kWidth>(logits())) {}

  SOFTTARGET_INLINE int classes() const { return call.batch.classes; }

  SOFTTARGET_INLINE const T* logits() const {
    return static_cast<const T*>(call.batch.logits) + batch_offset;
  }

  // Each is null if the call has none.
  SOFTTARGET_INLINE const float* weights() const {
    return kHasOptions ? call.rule.weight : nullptr;
  }
  SOFTTARGET_INLINE const float* probabilities() const {
    const float* const all = call.batch.probabilities;
    return kHasOptions && all ? all + int64_t{row_} * classes() : nullptr;
  }

  // Makes [begin, end) the window. `begin` is a multiple of kWidth, so that the copy has the
  // alignment of the original. No thread may still be reading the previous window.
  template <typename Group>
  SOFTTARGET_INLINE void load_window(int begin, int end) {
    window_begin_ = begin;
    const T* const from = logits() + begin;
    const PeeledRange range = peel<kWidth>(from, end - begin);
    range.for_each_pack<Group, kWidth>(
        [&](int at) { __pipeline_memcpy_async(window_ + at, from + at, kMaxPackBytes); });
    __pipeline_commit();
    range.for_each_scalar<Group>([&](int at) { window_[at] = from[at]; });
    __pipeline_wait_prior(0);
    Group::sync();
  }

  SOFTTARGET_INLINE const T* window() const { return window_; }
  SOFTTARGET_INLINE int window_begin() const { return window_begin_; }

  // Any class's logit, once the window is the row's last.
  SOFTTARGET_INLINE float logit(int at) const {
    return at >= window_begin_ ? window_[at - window_begin_] : logits()[at];
  }

  SOFTTARGET_INLINE float probability(int at) const {
    return probabilities() ? probabilities()[at] : 0;
  }

  SOFTTARGET_INLINE Weight weight(int at) const {
    if constexpr (kHasOptions) {
      return weights() ? weights()[at] : 1;
    } else {
      return {};
    }
  }

  // The smoothed label of a class, leaving out the 1 of an integer label.
  SOFTTARGET_INLINE float smoothed(float probability) const {
    return kHasOptions ? constants.floor + constants.label_scale * probability : constants.floor;
  }

  // What an integer label adds to smoothed().
  SOFTTARGET_INLINE float one_hot(int at) const { return at == label ? constants.label_scale : 0; }

  const Forward& call;
  const Constants& constants;
  const int64_t batch_offset;  // of the row in the logits and the gradient
  const int label;             // kNoLabel without integer labels

 private:
  const int row_;
  T* const window_;
  int window_begin_ = 0;
};

}  // namespace softtarget::cuda
