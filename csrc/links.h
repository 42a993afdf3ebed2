// Rows act as if taken one after another, though many workers take them at once. To that end each
// row is linked to the next row of its sample. The worker of a chain's first row takes the whole
// chain, in order, so no two workers touch one row of the table.
#pragma once

#include <cstdint>

#include "inline.h"

namespace softtarget {

constexpr int32_t kNoRow = -1;

// Fibonacci hashing, which spreads consecutive and evenly spaced sample numbers alike.
SOFTTARGET_INLINE uint32_t hash_sample(int64_t sample, int bits) {
  return static_cast<uint32_t>(static_cast<uint64_t>(sample) * 0x9e3779b97f4a7c15u >> (64 - bits));
}

}  // namespace softtarget
