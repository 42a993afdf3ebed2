// Whether the dense kernel can take its operands in packs.
#pragma once

#include <cstdint>

#include "../operands.h"

namespace softtarget::cuda {

constexpr int kMaxPackBytes = 16;  // the widest access

// The dense kernel's pack, in every type: as many classes as one access to the table holds.
constexpr int kWidePack = kMaxPackBytes / sizeof(float);

inline bool is_pack_aligned(const void* values, DType dtype = DType::kFloat32) {
  const int bytes = kWidePack * (dtype == DType::kFloat32 ? 4 : 2);
  return reinterpret_cast<uintptr_t>(values) % bytes == 0;
}

// Whether rows of whole packs start inside one. Narrower packs would reorder their sums.
inline bool has_offset_input(const DenseForward& call) {
  const Batch& batch = call.batch;
  return batch.classes % kWidePack == 0 &&
         !(is_pack_aligned(batch.logits, batch.dtype) && is_pack_aligned(batch.probabilities) &&
           is_pack_aligned(call.rule.weight) && is_pack_aligned(call.table.ema));
}

}  // namespace softtarget::cuda
