// Systematic sampling from a sample's new average, stated once for the CPU and CUDA kernels.
//
// The average is laid out on a line in two segments: first the old draws, sorted so that each class
// is one interval, and then the dense part, a mix of the prediction and the label. The draws are
// the classes under evenly spaced points with one random offset. Each segment gives a class less
// than one draw too many or too few, so its count is within 2 of its expectation.
#pragma once

#include <cstdint>

#include "rule.h"

namespace softtarget {

// The finaliser of MurmurHash3 (Austin Appleby, public domain).
SOFTTARGET_INLINE uint32_t mix_bits(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

// Uniform in (0, 1). `visits` is the sample's count after the visit that draws.
SOFTTARGET_INLINE float draw_offset(int64_t seed, int32_t visits) {
  uint32_t bits = mix_bits(static_cast<uint32_t>(seed) + 0x9e3779b9u);
  bits = mix_bits(bits ^ static_cast<uint32_t>(seed >> 32));
  bits = mix_bits(bits + static_cast<uint32_t>(visits));
  return (static_cast<float>(bits >> 9) + 0.5f) * 0x1p-23f;
}

class DrawPlan {
 public:
  // `label_mass` is the sum of the smoothed label's positive entries. It is only used where
  // `average.label` is not 0, and is not 1 for probability targets that are not normalised.
  SOFTTARGET_INLINE DrawPlan(const Mix& average, float label_mass, int draws, float offset)
      : dense{0, average.prediction, average.label}, draws_(draws), offset_(offset) {
    float dense_mass = average.prediction + weighted(average.label, label_mass);
    if (!(average.stored + dense_mass > 0)) dense.prediction = dense_mass = 1;  // a target of zeros
    boundary_ = static_cast<float>(draws) * (average.stored / (average.stored + dense_mass));
    // The points below the boundary. With no dense mass, rounding must not leave one beyond it.
    // A rate given as a tensor is not checked, and one outside [0, 1] moves the boundary off the
    // line.
    const float below = fminf(fmaxf(ceilf(boundary_ - offset), 0), static_cast<float>(draws));
    kept = dense_mass > 0 ? static_cast<int>(below) : draws;
  }

  // For `draw < kept`: which of the sorted old draws it repeats.
  SOFTTARGET_INLINE int old_rank(int draw) const {
    const float size = static_cast<float>(draws_);
    return static_cast<int>(
        fminf((static_cast<float>(draw) + offset_) * (size / boundary_), size - 1));
  }

  // For `draw >= kept`: how far along the dense segment it lies, in [0, 1] and rising with `draw`.
  // Rounding may put it at or past the last class, and it must then take a class that has mass.
  SOFTTARGET_INLINE float dense_position(int draw) const {
    const float past = (static_cast<float>(draw) - boundary_) + offset_;
    return fminf(fmaxf(past / (static_cast<float>(draws_) - boundary_), 0), 1);
  }

  Mix dense;  // the dense segment's coefficients
  int kept;   // how many draws fall in the segment of old draws

 private:
  int draws_;
  float offset_;
  float boundary_;  // between the segments, in units of the points' spacing
};

}  // namespace softtarget
