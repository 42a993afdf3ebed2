// Runs the CPU kernels: picks their instruction set, checks ranges, and spreads rows over threads.
#pragma once

#include <string>
#include <vector>

#include "../operands.h"
#include "threads.h"

namespace softtarget::cpu {

class CheckedRows;
struct Kernel;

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
  void reduce(const Forward& call, CheckedRows& rows) const;

  const Kernel* kernel_ = nullptr;
  Threads threads_;
  bool tiles_short_rows_;
};

}  // namespace softtarget::cpu
