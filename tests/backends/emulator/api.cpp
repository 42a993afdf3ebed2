// Takes the place of csrc/cuda/api.cu. A stream's handle selects the emulator's order.
#include <deque>
#include <mutex>
#include <stdexcept>

#include "intrinsics.h"
// The kernels need the names above.
#include "../../../csrc/cuda/api.h"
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

struct Launch {
  int blocks, stream;
};

std::deque<Launch> launches;
std::mutex one_grid_at_a_time;

struct Launcher {
  Stream stream;

  int number() const { return reinterpret_cast<intptr_t>(stream.handle); }
  emulator::Order order() const { return static_cast<emulator::Order>(number()); }

  // One order has the least shared memory of any supported GPU, and the others have an H100's. So
  // a comparison of the orders also shows that results do not depend on it.
  int shared_budget() const {
    return shared_memory_budget((order() == emulator::Order::kShuffled ? 64 : 228) * 1024);
  }

  template <typename... Parameters, typename... Arguments>
  void operator()(void (*kernel)(Parameters...), LaunchShape shape,
                  const Arguments&... arguments) const {
    if (shape.shared_bytes > shared_budget()) throw std::runtime_error("too much shared memory");
    const std::lock_guard locked(one_grid_at_a_time);
    launches.push_back({shape.blocks, number()});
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

void poison(const Workspace& workspace, int rows) {
  poison(workspace.divisors, count_spans(rows));
  poison(workspace.span_sums, 2 * count_spans(rows));
  poison(workspace.finished_spans, 1);
  for (float* sums : {workspace.losses, workspace.shares}) poison(sums, rows);
  for (int32_t* links : {workspace.is_repeat, workspace.next, workspace.last_in_span}) {
    poison(links, rows);
  }
  poison(workspace.first_rows, rows * kSlotsPerRow);
}

}  // namespace

// Writes the oldest launch that has not been taken, or returns 0.
extern "C" [[gnu::visibility("default")]] int take_launch(int* fields) {
  if (launches.empty()) return 0;
  fields[0] = launches.front().blocks;
  fields[1] = launches.front().stream;
  launches.pop_front();
  return 1;
}

std::string probe(int) { return ""; }

void dense_pass(const DenseForward& call, const Workspace& workspace, Stream stream) {
  poison(workspace, call.batch.rows);
  launch_dense_pass(call, workspace, Launcher{stream});
}

void sampled_pass(const SampledForward& call, const Workspace& workspace, Stream stream) {
  const int64_t rows = call.batch.rows;
  poison(workspace, rows);
  for (int32_t* numbers : {call.updates.visits, call.updates.labels}) poison(numbers, rows);
  poison(call.updates.drawn, rows * call.table.draws);
  launch_sampled_pass(call, workspace, Launcher{stream});
}

void commit(const Commit& call, Stream stream) { launch_commit(call, Launcher{stream}); }

void backward(const Backward& call, Stream stream) { launch_backward(call, Launcher{stream}); }

}  // namespace softtarget::cuda
