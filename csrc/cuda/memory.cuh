// Vectorised loads and stores, and access to values whose type is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "../inline.h"
#include "../operands.h"

namespace softtarget::cuda {

template <typename T>
using GradientOf = std::conditional_t<std::is_same_v<T, __half>, float, T>;

// The dense kernel's vector width: four classes are 16 bytes of the table, the widest access.
constexpr int kWidePack = 4;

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
