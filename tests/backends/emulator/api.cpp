// Takes the place of csrc/cuda/api.cu. A stream's device number selects the emulator's order.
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
  Stream stream;

  template <typename... Parameters, typename... Arguments>
  void operator()(void (*kernel)(Parameters...), Shape shape, const Arguments&... arguments) const {
    [[maybe_unused]] const FlushedSubnormals flushed;
    emulator::run_grid(shape.blocks, {unsigned(shape.group_size), unsigned(shape.groups_per_block)},
                       static_cast<emulator::Order>(stream.device), [&] { kernel(arguments...); });
  }
};

// Workspace from torch's allocator often still holds the last call's values, which may look right.
void poison(const Workspace& workspace, int rows, bool is_linked) {
  std::fill_n(workspace.losses, rows, NAN);
  std::fill_n(workspace.shares, rows, NAN);
  if (is_linked) return;
  std::fill_n(workspace.previous, rows, INT32_MAX);
  std::fill_n(workspace.next, rows, INT32_MAX);
}

}  // namespace

std::string probe(int) { return ""; }

void dense_pass(const DenseForward& call, const Workspace& workspace, bool is_linked,
                Stream stream) {
  poison(workspace, call.batch.rows, is_linked);
  launch_dense_pass(call, workspace, is_linked, Launcher{stream});
}

void backward(const Backward& call, Stream stream) { launch_backward(call, Launcher{stream}); }

}  // namespace softtarget::cuda
