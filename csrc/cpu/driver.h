// Runs the CPU kernels: picks their instruction set, checks ranges, and spreads rows over threads.
#pragma once

#include <string>
#include <vector>

#include "../rule.h"

namespace softtarget::cpu {

// ---- Kernels ------------------------------------------------------------------------------------
// What the driver calls. kernel.cpp has one set of these for each instruction set.

constexpr int64_t kIgnored = -1;
constexpr int kMaxShortRow = 32;

// One row's bookkeeping. Kernels address the table through `sample` alone, which was copied as it
// was checked, so a thread that edits the caller's index meanwhile cannot send them out of bounds.
struct RowState {
  int64_t sample;  // or kIgnored
  int32_t previous, next;
  float share;  // of the mean's divisor
  float loss;
};

struct RowTotals {
  double loss, shares;

  SOFTTARGET_INLINE void add(RowTotals part) {
    loss += part.loss;
    shares += part.shares;
  }
};

// A thread's workspace: a row rounded up to whole vectors, and then a float for each of its blocks.
static inline int64_t workspace_floats(int classes) {
  return int64_t{classes} + classes / 256 + 32;
}

struct Kernel {
  // Takes the chains that start in [begin, end).
  void (*dense_rows)(const DenseForward& call, Constants constants, RowState* rows, int begin,
                     int end, float* workspace);
  // The same, for up to kMaxShortRow classes. It visits rows together, so they must be linked.
  void (*short_rows)(const DenseForward& call, Constants constants, RowState* rows, int begin,
                     int end);
  void (*sampled_rows)(const SampledForward& call, Constants constants, RowState* rows, int begin,
                       int end, float* workspace);
  // It also corrects the scales if the mean's divisor is not the expected one.
  void (*write_loss)(const Forward& call, const RowState* rows, RowTotals totals,
                     double expected_divisor);
  // False where backward would change no row.
  bool (*needs_scaling)(const Backward& call);
  void (*scale_rows)(const Backward& call, int begin, int end);
  // Takes the squares whose first row or column, whichever there are more of, is in [begin, end).
  void (*transpose)(const Transposition& call, int matrix, int begin, int end);
};

extern const Kernel kBaseline, kAvx2, kAvx512;

// ---- Driver -------------------------------------------------------------------------------------

// The type of torch_parallel_for, torch's stable C entry to its thread pool. It returns 0 on
// success.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*task)(int64_t begin, int64_t end, void* context),
                                void* context);

// Those that this processor has, best first.
std::vector<std::string> instruction_sets();

class Driver {
 public:
  // Without `tiles_short_rows`, tests can reach the kernel for long rows at any class count.
  Driver(const std::string& instruction_set, ParallelFor parallel_for,
         bool tiles_short_rows = true);

  // Both passes throw std::out_of_range for a bad label, sample or draw, before anything is
  // written.
  void dense_pass(const DenseForward& call) const;
  void sampled_pass(const SampledForward& call) const;
  void commit(const Commit& call) const;
  void backward(const Backward& call) const;
  void transpose(const Transposition& call) const;

 private:
  const Kernel* kernel_ = nullptr;
  ParallelFor parallel_for_;
  bool tiles_short_rows_;
};

}  // namespace softtarget::cpu
