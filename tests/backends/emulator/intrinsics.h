// As much of CUDA C++ as the kernels use, for a host compiler. Include it before them.
#pragma once

// These come first because they have their own ideas of the names defined below.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "scheduler.h"

#undef __global__
#undef __launch_bounds__
#undef __shared__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time

inline const emulator::Extent& threadIdx = emulator::thread_index;
inline const emulator::Extent& blockIdx = emulator::block_index;
inline const emulator::Extent& blockDim = emulator::block_extent;

#define __syncthreads_or(vote) emulator::meet_block(vote, {__FILE__, __LINE__})
#define __syncthreads() __syncthreads_or(false)
#define __syncwarp(mask) emulator::meet_lanes(mask, 0, 0, {__FILE__, __LINE__})
#define __shfl_xor_sync(mask, value, distance) \
  emulator::exchange(mask, value, distance, {__FILE__, __LINE__})

#define __threadfence()  // blocks run one at a time
#define __trap() __builtin_trap()

// The hardware's formula, whose error grows with the argument.
#define __expf(x) exp2f((x) * 1.44269504f)
#define __fdividef(a, b) ((a) * (1 / (b)))

inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

// Accesses with cache hints.
template <typename T>
T __ldcs(const T* from) {
  return *from;
}

template <typename T>
T __ldcg(const T* from) {
  return *from;
}

template <typename T>
void __stcs(T* to, T value) {
  *to = value;
}

inline char* dynamic_shared_memory() { return emulator::dynamic_shared; }

#define __pipeline_memcpy_async(to, from, bytes) \
  emulator::start_copy(to, from, bytes, {__FILE__, __LINE__})
#define __pipeline_commit() emulator::commit_copies()
#define __pipeline_wait_prior(pending) emulator::wait_for_copies<pending>()

namespace emulator {

template <typename T>
T exchange(unsigned mask, T value, int distance, Site site) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = meet_lanes(mask, bits, distance, site);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// The copies are made here, and not in the scheduler, so that the sanitizers see them.
template <int kPending>
void wait_for_copies() {
  static_assert(kPending == 0, "only a wait for all committed copies is emulated");
  for (Copy copy; take_committed_copy(copy);) std::memcpy(copy.to, copy.from, copy.bytes);
}

}  // namespace emulator

// A fiber gives way only where it waits, so plain updates are atomic.
template <typename T>
T atomicAdd(T* at, T value) {
  return std::exchange(*at, *at + value);
}

template <typename T>
T atomicCAS(T* at, T expected, T value) {
  return std::exchange(*at, *at == expected ? value : *at);
}

template <typename T>
T atomicExch(T* at, T value) {
  return std::exchange(*at, value);
}

template <typename T>
T atomicMax(T* at, T value) {
  return std::exchange(*at, std::max(*at, value));
}

template <typename T>
T atomicMin(T* at, T value) {
  return std::exchange(*at, std::min(*at, value));
}
