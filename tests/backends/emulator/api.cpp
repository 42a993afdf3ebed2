// Takes the place of csrc/cuda/api.cu. A stream's device number selects the emulator's order.
#include <stdexcept>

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

  emulator::Order order() const { return static_cast<emulator::Order>(stream.device); }

  // One order has the least shared memory of any supported GPU, and the others have an H100's. So
  // a comparison of the orders also shows that results do not depend on it.
  int shared_budget() const {
    return shared_memory_budget((order() == emulator::Order::kShuffled ? 64 : 228) * 1024);
  }

  template <typename... Parameters, typename... Arguments>
  void operator()(void (*kernel)(Parameters...), LaunchShape shape,
                  const Arguments&... arguments) const {
    if (shape.shared_bytes > shared_budget()) throw std::runtime_error("too much shared memory");
    [[maybe_unused]] const FlushedSubnormals flushed;
    emulator::run_grid(shape.blocks, {unsigned(shape.group_size), unsigned(shape.groups_per_block)},
                       shape.shared_bytes, order(), [&] { kernel(arguments...); });
  }
};

// Memory from torch's allocator often still holds the last call's values, which may look right.
// Floats become NaN, and integers too large for any index.
template <typename T>
void poison(T* values, int64_t count) {
  if (values) std::memset(values, std::is_integral_v<T> ? 0x7f : 0xff, count * sizeof(T));
}

}  // namespace

std::string probe(int) { return ""; }

void dense_pass(const DenseForward& call, const Workspace& workspace, bool is_linked,
                Stream stream) {
  for (float* sums : {workspace.losses, workspace.shares}) poison(sums, call.batch.rows);
  for (int32_t* links : {workspace.previous, workspace.next}) {
    if (!is_linked) poison(links, call.batch.rows);
  }
  launch_dense_pass(call, workspace, is_linked, Launcher{stream});
}

void sampled_pass(const SampledForward& call, const Workspace& workspace, Stream stream) {
  const int64_t rows = call.batch.rows;
  for (float* sums : {workspace.losses, workspace.shares}) poison(sums, rows);
  for (int32_t* numbers : {call.updates.visits, call.updates.labels}) poison(numbers, rows);
  poison(call.updates.drawn, rows * call.table.draws);
  launch_sampled_pass(call, workspace, Launcher{stream});
}

void commit(const Commit& call, Stream stream) { launch_commit(call, Launcher{stream}); }

void backward(const Backward& call, Stream stream) { launch_backward(call, Launcher{stream}); }

}  // namespace softtarget::cuda
