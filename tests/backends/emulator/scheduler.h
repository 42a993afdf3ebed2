// Runs a CUDA grid on one CPU thread: a block at a time, with a fiber for each of its threads.
//
// The first runnable thread, in the given order, always runs until it has to wait. So one warp gets
// as far ahead of the rest as the barriers allow, and a missing barrier gives a wrong answer.
#pragma once

#include <cstdint>
#include <functional>

namespace emulator {

// Of the blocks in a grid, and of the threads in a block. ORDERS in __init__.py names them.
enum class Order { kAscending, kDescending, kShuffled };

struct Extent {
  unsigned x, y;
};

// Where in the kernel's source a thread waits.
struct Site {
  const char* file;
  int line;
};

// An asynchronous copy from global to shared memory.
struct Copy {
  void* to;
  const void* from;
  int bytes;
};

inline Extent thread_index, block_index, block_extent;
inline char* dynamic_shared;  // of the exact size, and filled with 0xff (NaN, or -1) for each block

// Throws std::runtime_error for a shape, barrier or mask that CUDA leaves undefined. It is stricter
// than the hardware in one way: a thread that has returned does not count as having arrived.
void run_grid(int blocks, Extent block, int shared_bytes, Order order,
              const std::function<void()>& kernel);

// Waits for the whole block. Returns whether any thread's `vote` was true.
bool meet_block(bool vote, Site site);

// Waits for the lanes in `mask`. Returns the `value` of the lane that is own lane ^ `distance`.
uint64_t meet_lanes(unsigned mask, uint64_t value, int distance, Site site);

// A copy takes effect as late as it may: when its thread has committed it, and then waits.
void start_copy(void* to, const void* from, int bytes, Site site);
void commit_copies();
bool take_committed_copy(Copy& copy);

}  // namespace emulator
