// The host interface of the CUDA kernels. No function here synchronises with the device.
#pragma once

#include <cstdint>
#include <string>

#include "../operands.h"

namespace softtarget::cuda {

// ---- Alignment ----------------------------------------------------------------------------------
// Whether the dense kernel can take its operands in packs.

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

// ---- Workspace ----------------------------------------------------------------------------------
// The device memory that the kernels of one forward pass share. Each call has its own, so calls on
// two streams cannot meet in it, and it may hold anything at first.

// Rows are linked, counted and summed in spans of this many, and the spans are then combined.
constexpr int kSpanRows = 8192;

// An empty batch has one span too.
constexpr int count_spans(int rows) { return rows > 0 ? (rows - 1) / kSpanRows + 1 : 1; }

constexpr int kSlotsPerRow = 2;

struct Workspace {
  double* divisors;          // [spans]: the counts of the mean's divisor
  double* span_sums;         // [spans, 2]: of losses and shares
  unsigned* finished_spans;  // how many of those have been written
  float* losses;             // [rows]
  float* shares;             // [rows]: each row's term of the mean's divisor
  // Only the dense pass has the rest; see batch.cuh.
  int32_t* is_repeat;     // [rows]: whether an earlier row has the same sample
  int32_t* next;          // [rows]: the next row that has, or kNoRow
  int32_t* last_in_span;  // [rows]: the span's last row that has
  int32_t* first_rows;    // [rows * kSlotsPerRow]: a hash table of each sample's first row

  // The size, in 4-byte words.
  static constexpr int64_t words(int rows, bool has_links) {
    return 6 * count_spans(rows) + 1 + int64_t{rows} * (has_links ? 5 + kSlotsPerRow : 2);
  }

  // `memory` is aligned to 8 bytes. It is null in a sampled pass with no outputs, which needs none.
  static Workspace in(void* memory, int rows, bool has_links) {
    Workspace parts = {};
    if (!memory) return parts;
    parts.divisors = static_cast<double*>(memory);
    parts.span_sums = parts.divisors + count_spans(rows);
    parts.finished_spans = reinterpret_cast<unsigned*>(parts.span_sums + 2 * count_spans(rows));
    parts.losses = reinterpret_cast<float*>(parts.finished_spans + 1);
    parts.shares = parts.losses + rows;
    if (!has_links) return parts;
    parts.is_repeat = reinterpret_cast<int32_t*>(parts.shares + rows);
    parts.next = parts.is_repeat + rows;
    parts.last_in_span = parts.next + rows;
    parts.first_rows = parts.last_in_span + rows;
    return parts;
  }
};

// ---- Entry points -------------------------------------------------------------------------------

struct Stream {
  int device;
  void* handle;  // a cudaStream_t
};

// Why the kernels cannot run on this device; empty if they can.
std::string probe(int device);

void dense_pass(const DenseForward& call, const Workspace& workspace, Stream stream);
void sampled_pass(const SampledForward& call, const Workspace& workspace, Stream stream);
void commit(const Commit& call, Stream stream);
void backward(const Backward& call, Stream stream);

}  // namespace softtarget::cuda
