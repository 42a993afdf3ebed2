// `faulty_kernels NAME ORDER` runs one block of 64 threads, and prints any fault that is found.
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>

#include "intrinsics.h"

namespace {

int results[64];

// Each thread reads what its counterpart in the other warp wrote.
void swap_between_warps(bool has_barrier) {
  __shared__ int written[64];
  written[threadIdx.x] = __shfl_xor_sync(~0u, 1, 1);
  if (has_barrier) __syncthreads();
  results[threadIdx.x] = written[threadIdx.x ^ 32];
}

// Each thread copies four ones to dynamic shared memory, from `offset` elements past a pack's
// start.
void copy_asynchronously(int offset, bool commits, bool waits) {
  alignas(16) static const int ones[] = {1, 1, 1, 1, 1};
  int* const own = reinterpret_cast<int*>(dynamic_shared_memory()) + 4 * threadIdx.x;
  __pipeline_memcpy_async(own, ones + offset, 16);
  if (commits) __pipeline_commit();
  if (waits) __pipeline_wait_prior(0);
  results[threadIdx.x] = own[3];
}

const std::map<std::string, void (*)()> kKernels = {
    {"sound", [] { swap_between_warps(true); }},
    {"sound_copy", [] { copy_asynchronously(0, true, true); }},
    {"misaligned_copy", [] { copy_asynchronously(1, true, true); }},
    {"copy_without_commit", [] { copy_asynchronously(0, false, true); }},
    {"copy_without_wait", [] { copy_asynchronously(0, true, false); }},
    {"missing_barrier", [] { swap_between_warps(false); }},
    {"barrier_that_one_skips",
     [] {
       if (threadIdx.x != 40) __syncthreads();
     }},
    {"barrier_in_each_branch",
     [] {
       if (threadIdx.x < 32) {
         __syncthreads();
       } else {
         __syncthreads();
       }
     }},
    {"mask_without_caller", [] { __syncwarp(0xffff); }},
    {"mask_without_source", [] { __shfl_xor_sync(0xffu << (threadIdx.x & 24), 1, 8); }},
    {"mask_with_absent_lane",
     [] {
       if (threadIdx.x % 32 < 8) __shfl_xor_sync(~0u, 1, 1);
     }},
    {"masks_that_differ", [] { __syncwarp(threadIdx.x % 32 == 5 ? 0x3fu : ~0u); }},
};

}  // namespace

int main(int, char** arguments) try {
  const auto order = static_cast<emulator::Order>(std::stoi(arguments[2]));
  emulator::run_grid(1, {64, 1}, /*shared_bytes=*/64 * 16, order, kKernels.at(arguments[1]));
  if (std::count(results, results + 64, 1) != 64) std::puts("wrong value");
} catch (const std::runtime_error& error) {
  std::puts(error.what());
}
