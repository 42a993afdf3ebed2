// A block's dynamic shared memory, and asynchronous copies into it. The tests' emulator has its own
// versions of what is guarded by __CUDACC__.
#pragma once

#include "../inline.h"

#ifdef __CUDACC__
#include <cuda_pipeline_primitives.h>

// Aligned to 16 bytes.
SOFTTARGET_INLINE char* dynamic_shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}
#endif
