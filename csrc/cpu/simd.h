// Vectors as wide as the instruction set that the including file is compiled for.
// Everything here has internal linkage, so that each instruction set keeps its own copy.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace softtarget::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <typename T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
using Floats = VectorOf<float, kLanes>::Type;
using Ints = VectorOf<int32_t, kLanes>::Type;
using Words = VectorOf<uint32_t, kLanes>::Type;
using HalfWords = VectorOf<uint16_t, kLanes>::Type;

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

inline Floats broadcast(float value) { return value - Floats{}; }

inline Ints lane_numbers() {
  Ints numbers = {};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The first `count` lanes of `values`, and `filler` in the others.
inline Floats keep_first(int count, Floats values, float filler) {
  return count == kLanes ? values : lane_numbers() < count ? values : broadcast(filler);
}

// A bit for each lane of a comparison's result.
inline unsigned bits_of(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane] & 1 << lane;
  return bits;
#endif
}

// Folds the two halves of a vector together until one value is left.
template <typename Vector, typename Combine>
inline auto fold(Vector values, Combine combine) {
  using Lane = std::decay_t<decltype(values[0])>;
  constexpr int kCount = sizeof values / sizeof(Lane);
  if constexpr (kCount == 2) {
    return combine(values[0], values[1]);
  } else {
    typename VectorOf<Lane, kCount / 2>::Type halves[2];
    std::memcpy(halves, &values, sizeof values);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

constexpr auto smaller = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto plus = [](auto a, auto b) { return a + b; };

// `larger` for a running maximum. Left to itself, GCC merges the selection into the widening of
// bfloat16, and makes each step wait three times as long.
inline Floats running_max(Floats values, Floats largest) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, values, largest);
#elif defined(__AVX2__)
  return _mm256_max_ps(values, largest);
#elif defined(__SSE2__)
  return _mm_max_ps(values, largest);
#else
  return larger(values, largest);
#endif
}

inline Floats running_min(Floats values, Floats smallest) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, values, smallest);
#elif defined(__AVX2__)
  return _mm256_min_ps(values, smallest);
#elif defined(__SSE2__)
  return _mm_min_ps(values, smallest);
#else
  return smaller(values, smallest);
#endif
}

// exp(x) for x <= 0, to about 2 ulp. It keeps NaN, and gives 0 where the result would be subnormal.
inline Floats exp_of_nonpositive(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats rounded = x * 1.44269504f + kRounder;
  const Floats twos = rounded - kRounder;
  const Floats r = (x - twos * 0x1.62ep-1f) - twos * 0x1.0bfbe8p-15f;  // ln 2, in two parts
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  for (const float coefficient : {1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + coefficient;
  }
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, broadcast(-87), _CMP_NLT_UQ), series, twos);
#else
  return x < -87.0f ? Floats{} : series * (Floats)(((Words)rounded + 127) << 23);
#endif
}

// log(x) for finite x >= 1, to about 2 ulp, as 2 atanh(s) of a mantissa between sqrt(1/2) and
// sqrt 2.
inline Floats log_of_at_least_one(Floats x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const Words twos = ((Words)x - kSqrtHalf) >> 23;
  const Floats mantissa = (Floats)((Words)x - (twos << 23));
  const Floats s = (mantissa - 1.0f) / (mantissa + 1.0f), square = s * s;
  Floats series = broadcast(2.0f / 9);
  for (const float coefficient : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) {
    series = series * square + coefficient;
  }
  return __builtin_convertvector((Ints)twos, Floats) * 0.693147181f + series * s;
}

// Reads `count` lanes and leaves the others zero, touching no memory beyond them.
template <typename Vector>
inline Vector read_lanes(const void* from, int count) {
  Vector lanes = {};
  if (count == kLanes) {
    std::memcpy(&lanes, from, sizeof lanes);
    return lanes;
  }
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof lanes == 64) return (Vector)_mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof lanes == 32) return (Vector)_mm256_maskz_loadu_epi16(mask, from);
#elif defined(__AVX2__)
  const __m256i mask = (__m256i)(lane_numbers() < count);
  if constexpr (sizeof lanes == 32) return (Vector)_mm256_maskload_ps((const float*)from, mask);
#endif
  std::memcpy(&lanes, from, count * sizeof lanes[0]);
  return lanes;
}

template <typename Vector>
inline void write_lanes(void* to, Vector lanes, int count) {
  if (count == kLanes) {
    std::memcpy(to, &lanes, sizeof lanes);
    return;
  }
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof lanes == 64) return _mm512_mask_storeu_ps(to, mask, (__m512)lanes);
  if constexpr (sizeof lanes == 32) return _mm256_mask_storeu_epi16(to, mask, (__m256i)lanes);
#endif
  std::memcpy(to, &lanes, count * sizeof lanes[0]);
}

#if defined(__AVX512F__)
// The masked forms, because GCC 12 warns of an uninitialised value inside the plain ones.
inline Words widen(HalfWords bits) { return (Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)bits); }
inline HalfWords narrow(Words bits) {
  return (HalfWords)_mm512_maskz_cvtepi32_epi16(-1, (__m512i)bits);
}
inline Floats from_float16(HalfWords bits) { return _mm512_maskz_cvtph_ps(-1, (__m256i)bits); }
inline HalfWords to_float16(Floats values) {
  return (HalfWords)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
}
#elif defined(__AVX2__)
inline Words widen(HalfWords bits) { return (Words)_mm256_cvtepu16_epi32((__m128i)bits); }
inline HalfWords narrow(Words bits) { return __builtin_convertvector(bits, HalfWords); }
inline Floats from_float16(HalfWords bits) { return _mm256_cvtph_ps((__m128i)bits); }
inline HalfWords to_float16(Floats values) {
  return (HalfWords)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}
#else
inline Words widen(HalfWords bits) { return __builtin_convertvector(bits, Words); }
inline HalfWords narrow(Words bits) { return __builtin_convertvector(bits, HalfWords); }

constexpr uint32_t kExponentGap = (127 - 15) << 23;  // between float32's bias and float16's

inline Floats from_float16(HalfWords half) {
  const Words bits = widen(half), size = bits & 0x7fff;
  const Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
  const Words normal = (size << 13) + kExponentGap;
  const Words widened = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kExponentGap;
  return (Floats)(widened | (bits & 0x8000) << 16);
}

inline HalfWords to_float16(Floats values) {
  const Words bits = (Words)values, size = bits & 0x7fffffff;
  // Adding 0.5 rounds to a multiple of 2^-24, which is the spacing of float16's subnormals.
  const Words subnormal = (Words)((Floats)size + 0.5f) & 0x7ff;
  const Words normal = (size - kExponentGap + 0xfff + (size >> 13 & 1)) >> 13;
  const Words beyond = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words rounded = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : beyond;
  return narrow(rounded | (bits >> 16 & 0x8000));
}
#endif

inline Floats load(const float* from, int count) { return read_lanes<Floats>(from, count); }
inline Floats load(const Float16* from, int count) {
  return from_float16(read_lanes<HalfWords>(from, count));
}
inline Floats load(const BFloat16* from, int count) {
  return (Floats)(widen(read_lanes<HalfWords>(from, count)) << 16);
}

inline void store(float* to, Floats values, int count) { write_lanes(to, values, count); }
inline void store(Float16* to, Floats values, int count) {
  write_lanes(to, to_float16(values), count);
}
inline void store(BFloat16* to, Floats values, int count) {
  // Round to nearest even. The carry could turn a NaN into a number, so NaN is set apart.
  const Words bits = (Words)values, rounded = bits + 0x7fff + (bits >> 16 & 1);
  write_lanes(to, narrow((values == values ? rounded : Words{} + 0x7fc00000) >> 16), count);
}

// Calls step(first, count) over [begin, end). Whole vectors get a constant count, so that the code
// for partial ones folds away.
template <typename Step>
inline void for_each_vector(int begin, int end, Step step) {
  int first = begin;
  for (; first + kLanes <= end; first += kLanes) step(first, kLanes);
  if (first < end) step(first, (end - first) & (kLanes - 1));
}

template <int... kFrom>
inline Floats shuffle(Floats first, Floats second) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, kFrom...);
#else
  return __builtin_shuffle(first, second, Ints{kFrom...});
#endif
}

// Swaps the two off-diagonal blocks of each square of twice this size, and then of half that.
template <int kSize, int... kLane>
inline void swap_blocks(Floats* square, std::integer_sequence<int, kLane...> lanes) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & kSize) continue;
    const Floats upper = square[row], lower = square[row + kSize];
    square[row] = shuffle<(kLane & kSize ? kLanes + kLane - kSize : kLane)...>(upper, lower);
    square[row + kSize] =
        shuffle<(kLane & kSize ? kLanes + kLane : kLane + kSize)...>(upper, lower);
  }
  if constexpr (kSize > 1) swap_blocks<kSize / 2>(square, lanes);
}

// Calls write(column, its values) for the columns of the square whose rows are read(row).
template <typename Read, typename Write>
inline void transpose_square(Read read, Write write) {
  Floats square[kLanes];
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) square[row] = read(row);
  swap_blocks<kLanes / 2>(square, std::make_integer_sequence<int, kLanes>());
#pragma GCC unroll 16
  for (int column = 0; column < kLanes; ++column) write(column, square[column]);
}

// The averages of unlikely classes decay into subnormal numbers, which are slow on many x86
// processors. While this object lives, they count as zero.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace
}  // namespace softtarget::cpu
