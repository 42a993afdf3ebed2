// Takes the place of csrc/cuda/api.cu. A queue's device number selects the emulator's order.
#include "intrinsics.h"
// The kernels need the names above.
#include "../../../csrc/cuda/launches.cuh"

#ifdef __SSE__
#include <pmmintrin.h>
#endif

namespace softtarget::cuda {
namespace {

// The shipped kernels are compiled with -ftz=true.
struct FlushedSubnormals {
#ifdef __SSE__
  const unsigned callers_flags = _mm_getcsr();
  FlushedSubnormals() { _mm_setcsr(callers_flags | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushedSubnormals() { _mm_setcsr(callers_flags); }
#endif
};

struct Launcher {
  Queue queue;

  template <typename... Parameters, typename... Arguments>
  void operator()(void (*kernel)(Parameters...), Shape shape, const Arguments&... arguments) const {
    [[maybe_unused]] const FlushedSubnormals flushed;
    emulator::run_grid(shape.blocks, {unsigned(shape.team_size), unsigned(shape.teams_per_block)},
                       static_cast<emulator::Order>(queue.device), [&] { kernel(arguments...); });
  }
};

// Scratch from torch's allocator often still holds the last call's values, which may look right.
void poison(const Scratch& scratch, int rows, bool is_linked) {
  std::fill_n(scratch.losses, rows, NAN);
  std::fill_n(scratch.shares, rows, NAN);
  if (is_linked) return;
  std::fill_n(scratch.previous, rows, INT32_MAX);
  std::fill_n(scratch.next, rows, INT32_MAX);
}

}  // namespace

std::string probe(int) { return ""; }

void forward(const Forward& call, const Scratch& scratch, bool is_linked, Queue queue) {
  poison(scratch, call.batch.rows, is_linked);
  launch_forward(call, scratch, is_linked, Launcher{queue});
}

void backward(const Backward& call, Queue queue) { launch_backward(call, Launcher{queue}); }

}  // namespace softtarget::cuda
