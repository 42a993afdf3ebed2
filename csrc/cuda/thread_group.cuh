// The threads that share one row: part of a warp, a warp, or the whole block.
#pragma once

#include <cfloat>
#include <cstdint>

#include "../inline.h"

namespace softtarget::cuda {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr int kSmallBlock = 128;  // the block size where a group is a warp or less

// A block is blockDim.y groups of blockDim.x threads. A group is kLanes threads of one warp or, if
// kLanes is 32, any number of warps. A group of several warps is a whole block.
template <int kLanes>
struct ThreadGroup {
  SOFTTARGET_INLINE static int size() { return kLanes < kWarp ? kLanes : blockDim.x; }
  SOFTTARGET_INLINE static unsigned thread_rank() { return threadIdx.x; }
  SOFTTARGET_INLINE static int row() { return blockIdx.x * blockDim.y + threadIdx.y; }

  SOFTTARGET_INLINE static void sync() {
    if (size() > kWarp) {
      __syncthreads();
    } else {
      __syncwarp(lane_mask());
    }
  }

  template <typename T, int kCount>
  SOFTTARGET_INLINE static void sum(T (&values)[kCount]) {
    reduce(values, T{0}, [](T a, T b) { return a + b; });
  }

  SOFTTARGET_INLINE static float max(float value) {
    float values[] = {value};
    reduce(values, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); });
    return values[0];
  }

  SOFTTARGET_INLINE static int min(int value) {
    int values[] = {value};
    reduce(values, INT32_MAX, [](int a, int b) { return a < b ? a : b; });
    return values[0];
  }

  SOFTTARGET_INLINE static bool any(bool value) { return min(!value) == 0; }

 private:
  // Groups in one warp can diverge, so each names only its own lanes.
  SOFTTARGET_INLINE static unsigned lane_mask() {
    return kLanes == kWarp ? ~0u : ~0u >> (kWarp - kLanes) << (threadIdx.y * kLanes % kWarp);
  }

  // An all-reduce of each of `values`. The order depends on the group's size alone, and every
  // thread gets the same bits.
  template <typename T, int kCount, typename Combine>
  SOFTTARGET_INLINE static void reduce(T (&values)[kCount], T identity, Combine combine) {
    butterfly(values, combine);
    if (size() <= kWarp) return;
    __shared__ T per_warp[kCount][kMaxThreads / kWarp];
    const int warp = thread_rank() / kWarp, lane = thread_rank() % kWarp;
    if (lane == 0) {
      for (int i = 0; i < kCount; ++i) per_warp[i][warp] = values[i];
    }
    __syncthreads();
    for (int i = 0; i < kCount; ++i)
      values[i] = lane * kWarp < size() ? per_warp[i][lane] : identity;
    __syncthreads();  // the next reduction overwrites per_warp
    butterfly(values, combine);
  }

  template <typename T, int kCount, typename Combine>
  SOFTTARGET_INLINE static void butterfly(T (&values)[kCount], Combine combine) {
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      for (T& value : values) value = combine(value, __shfl_xor_sync(lane_mask(), value, distance));
    }
  }
};

// One whole warp of a group.
struct Warp {
  SOFTTARGET_INLINE static int size() { return kWarp; }
  SOFTTARGET_INLINE static unsigned thread_rank() { return threadIdx.x % kWarp; }
  SOFTTARGET_INLINE static void sync() { __syncwarp(~0u); }
};

}  // namespace softtarget::cuda
