// Vectorised loads and stores, and access to values whose type is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "../inline.h"
#include "alignment.h"

namespace softtarget::cuda {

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

}  // namespace softtarget::cuda
