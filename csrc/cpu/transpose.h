// Turns rows into columns, a square of kLanes at a time.
#pragma once

#include <utility>

#include "row.h"

namespace softtarget::cpu {
namespace {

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

__attribute__((flatten)) void transpose(const Transposition& call, int matrix, int begin, int end) {
  const int rows = call.rows, columns = call.columns;
  with_type(call.dtype, [&](auto type) {
    const int64_t start = int64_t{matrix} * rows * columns;
    const auto* const from = static_cast<const decltype(type)*>(call.from) + start;
    auto* const to = static_cast<decltype(type)*>(call.to) + start;
    const bool is_tall = rows > columns;
    for (int along = begin; along < end; along += kLanes) {
      for (int across = 0; across < (is_tall ? columns : rows); across += kLanes) {
        const int64_t top = is_tall ? along : across, left = is_tall ? across : along;
        const int height = smaller(rows - top, int64_t{kLanes});
        const int width = smaller(columns - left, int64_t{kLanes});
        transpose_square(
            [=](int row) {
              return row < height ? load(from + (top + row) * columns + left, width) : Floats{};
            },
            [=](int column, Floats values) {
              if (column < width) store(to + (left + column) * rows + top, values, height);
            });
      }
    }
  });
}

}  // namespace
}  // namespace softtarget::cpu
