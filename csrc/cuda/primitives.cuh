// Reductions over a group of threads, and vectorised access to memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#ifdef __CUDACC__
#include <cuda_pipeline_primitives.h>
#endif

#include <cfloat>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "../rule.h"
#include "api.h"

namespace softtarget::cuda {

// An optimisation barrier. Without it the compiler keeps values derived from the thread's position,
// such as each class's label, live from one sweep to the next, and spills registers.
SOFTTARGET_INLINE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Without it the compiler may put off a computation, and keep all its inputs live until then.
SOFTTARGET_INLINE float computed_now(float value) {
  return __int_as_float(opaque(__float_as_int(value)));
}

// ---- Thread groups ------------------------------------------------------------------------------
// The threads that share one row: part of a warp, a warp, or the whole block.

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

  SOFTTARGET_INLINE static float sum(float value) {
    float values[] = {value};
    sum(values);
    return values[0];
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

// ---- Memory -------------------------------------------------------------------------------------
// Vectorised loads and stores, and access to values whose type is known only at run time.

template <typename T>
using GradientOf = std::conditional_t<std::is_same_v<T, __half>, float, T>;

// As many values of the gradient as one access holds.
template <typename T>
constexpr int kGradientPack = kMaxPackBytes / sizeof(GradientOf<T>);

// Consecutive values that are loaded or stored by one instruction.
template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Pack {
  T values[kWidth];
};

template <int kWidth, typename T>
SOFTTARGET_INLINE Pack<T, kWidth> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, kWidth>*>(from);
}

template <int kWidth, typename T>
SOFTTARGET_INLINE void store_pack(T* to, const Pack<T, kWidth>& pack) {
  *reinterpret_cast<Pack<T, kWidth>*>(to) = pack;
}

template <int kWidth, typename T>
SOFTTARGET_INLINE Pack<float, kWidth> load_unaligned(const T* from) {
  Pack<float, kWidth> floats;
  for (int i = 0; i < kWidth; ++i) floats.values[i] = from[i];
  return floats;
}

// A pack of 8 or 16 bytes as 32-bit words. A Pack of a 16-bit type takes a register for each value.
template <typename T, int kWidth>
using PackBits = std::conditional_t<sizeof(Pack<T, kWidth>) == sizeof(uint4), uint4, uint2>;

template <typename T, int kWidth>
SOFTTARGET_INLINE Pack<float, kWidth> unpack(const PackBits<T, kWidth>& bits) {
  Pack<float, kWidth> floats;
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {  // the upper half of a float32
    const uint32_t words[] = {bits.x << 16, bits.x & 0xffff0000, bits.y << 16, bits.y & 0xffff0000,
                              bits.z << 16, bits.z & 0xffff0000, bits.w << 16, bits.w & 0xffff0000};
    memcpy(&floats, words, sizeof floats);
  } else {
    Pack<T, kWidth> pack;
    memcpy(static_cast<void*>(&pack), &bits, sizeof pack);
    for (int i = 0; i < kWidth; ++i) floats.values[i] = pack.values[i];
  }
  return floats;
}

// A streaming access marks its cache line to be evicted first.
template <int kWidth, typename T>
SOFTTARGET_INLINE void store_streaming(T* to, const Pack<T, kWidth>& pack) {
  PackBits<T, kWidth> bits;
  static_assert(sizeof pack == sizeof bits);
  memcpy(&bits, &pack, sizeof pack);
  __stcs(reinterpret_cast<PackBits<T, kWidth>*>(to), bits);
}

// One instruction rounds two values to bfloat16.
template <typename T, int kWidth>
SOFTTARGET_INLINE Pack<T, kWidth> round_to_pack(const float (&values)[kWidth]) {
  Pack<T, kWidth> pack;
  if constexpr (std::is_same_v<T, __nv_bfloat16> && kWidth % 2 == 0) {
    for (int i = 0; i < kWidth; i += 2) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(values[i], values[i + 1]);
      pack.values[i] = pair.x, pack.values[i + 1] = pair.y;
    }
  } else {
    for (int i = 0; i < kWidth; ++i) pack.values[i] = values[i];
  }
  return pack;
}

template <int kWidth, typename T>
SOFTTARGET_INLINE Pack<T, kWidth> filled_pack(T value) {
  Pack<T, kWidth> pack;
  for (T& element : pack.values) element = value;
  return pack;
}

SOFTTARGET_INLINE float load_value(const void* from, DType dtype, int at) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(from)[at];
  if (dtype == DType::kFloat16) return static_cast<const __half*>(from)[at];
  return static_cast<const __nv_bfloat16*>(from)[at];
}

SOFTTARGET_INLINE void store_value(void* to, DType dtype, int at, float value) {
  if (dtype == DType::kFloat32) static_cast<float*>(to)[at] = value;
  if (dtype == DType::kFloat16) static_cast<__half*>(to)[at] = value;
  if (dtype == DType::kBFloat16) static_cast<__nv_bfloat16*>(to)[at] = value;
}

// The tests' emulator has its own version of this, and of the asynchronous copies.
#ifdef __CUDACC__
// A block's dynamic shared memory, aligned to 16 bytes.
SOFTTARGET_INLINE char* dynamic_shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}
#endif

// ---- Peeling ------------------------------------------------------------------------------------
// Splits a range at any alignment into a scalar head, aligned packs and a scalar tail.

// How many elements `values` lies past the start of a pack.
template <int kWidth, typename T>
SOFTTARGET_INLINE int misalignment(const T* values) {
  return reinterpret_cast<uintptr_t>(values) / sizeof(T) % kWidth;
}

// The range is [0, end). The group's threads take turns, and call step(an element's index).
struct PeeledRange {
  int packs_begin, packs_end, end;

  template <typename Group, typename Step>
  SOFTTARGET_INLINE void for_each_scalar(Step step) const {
    const int packed = packs_end - packs_begin;
#pragma unroll 1
    for (int at = Group::thread_rank(); at < end - packed; at += Group::size()) {
      step(at < packs_begin ? at : at + packed);
    }
  }

  template <typename Group, int kWidth, typename Step>
  SOFTTARGET_INLINE void for_each_pack(Step step) const {
    const int stride = Group::size() * kWidth;
#pragma unroll 1
    for (int at = packs_begin + Group::thread_rank() * kWidth; at < packs_end; at += stride)
      step(at);
  }
};

template <int kWidth, typename T>
SOFTTARGET_INLINE PeeledRange peel(const T* values, int count) {
  const int head = (kWidth - misalignment<kWidth>(values)) % kWidth;
  if (count <= head) return {count, count, count};
  return {head, count - (count - head) % kWidth, count};
}

}  // namespace softtarget::cuda
