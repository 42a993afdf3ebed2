// The label that the label check remembers of a probability target: its first largest class.
#pragma once

#include <cfloat>
#include <cstdint>

#include "../inline.h"

namespace softtarget::cuda {

class ArgMax {
 public:
  SOFTTARGET_INLINE void add(float probability, int at) {
    if (probability > max_ || (probability == max_ && at < at_)) max_ = probability, at_ = at;
  }

  template <typename Group>
  SOFTTARGET_INLINE int reduce() const {
    return Group::min(Group::max(max_) == max_ ? at_ : INT32_MAX);
  }

 private:
  float max_ = -FLT_MAX;
  int at_ = 0;
};

}  // namespace softtarget::cuda
