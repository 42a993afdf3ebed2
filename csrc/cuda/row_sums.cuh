// The sums of rule.h, across a row's chunks and across its thread group.
#pragma once

#include "../rule.h"

namespace softtarget::cuda {

// The online softmax: a row's sums, over logits shifted by the largest seen so far.
struct RunningSums {
  RowSums<float> sums = {};
  float max = -FLT_MAX;  // not -inf, or a chunk of masked classes would give -inf - -inf

  SOFTTARGET_INLINE void raise_max(float to) {
    const float change = max - to, decay = __expf(change);
    sums.exp *= decay;
    sums.fixed_dot += weighted(sums.fixed_mass, change);
    sums.live_mass *= decay;
    sums.live_dot = weighted(decay, sums.live_dot) + weighted(sums.live_mass, change);
    max = to;
  }
};

template <typename Group>
SOFTTARGET_INLINE RowResult finish_in_group(const Mix& target, const RowSums<float>& own) {
  float all[] = {own.exp, own.fixed_mass, own.fixed_dot, own.live_mass, own.live_dot};
  Group::sum(all);
  return finish_row(target, {all[0], all[1], all[2], all[3], all[4]});
}

}  // namespace softtarget::cuda
