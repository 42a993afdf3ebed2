// Asks Linux to back a large buffer with huge pages. It is advice, so failure is ignored.
#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace softtarget {

// It works best on memory that nothing has touched yet. A small buffer is left alone, since it is
// part of memory that malloc has kept.
inline void ask_for_huge_pages([[maybe_unused]] uintptr_t address, uintptr_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 8 * kHugePage) return;
#ifdef MADV_HUGEPAGE
  const uintptr_t skipped = -address % kHugePage;
  madvise(reinterpret_cast<void*>(address + skipped), (bytes - skipped) & -kHugePage,
          MADV_HUGEPAGE);
#endif
}

}  // namespace softtarget
