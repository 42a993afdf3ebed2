// Device-side assertions on the values that index memory. The host cannot check them without
// synchronising. A thread that fails one stops there, so each comes before that thread's access.
#pragma once

#include <cassert>

#include "../inline.h"
#include "../operands.h"

#ifdef NDEBUG
#error "NDEBUG would remove the assertions that report a label, index or draw out of range"
#endif

namespace softtarget::cuda {

SOFTTARGET_INLINE void assert_sample(int64_t sample, int64_t samples) {
  const bool index_is_in_range = 0 <= sample && sample < samples;
  assert(index_is_in_range && "SoftTarget: index must be in [0, num_samples)");
}

SOFTTARGET_INLINE void assert_label(const Batch& batch, int64_t label) {
  const bool target_is_in_range = !batch.labels || (0 <= label && label < batch.classes);
  assert(target_is_in_range && "SoftTarget: target must be in [0, num_classes) or ignore_index");
}

// The next two are made in the middle of a kernel. The compiler assumes that a failed assertion
// returns, and would spill registers around it. The trap is never reached, but tells it otherwise.

SOFTTARGET_INLINE void assert_visits(int32_t visits) {
  assert(visits >= 0 && "SoftTarget: the table is damaged: visits must not be negative");
  if (visits < 0) __trap();
}

SOFTTARGET_INLINE void assert_draw(int32_t drawn, int classes) {
  const bool draw_is_in_range = 0 <= drawn && drawn < classes;
  assert(draw_is_in_range && "SoftTarget: the table is damaged: draws must be in [0, num_classes)");
  if (!draw_is_in_range) __trap();
}

}  // namespace softtarget::cuda
