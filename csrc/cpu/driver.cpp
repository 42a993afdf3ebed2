#include "driver.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "../huge_pages.h"
#include "../label_check.h"
#include "checked_rows.h"
#include "kernel.h"

namespace softtarget::cpu {
namespace {

std::vector<std::pair<std::string, const Kernel*>> supported_kernels() {
  std::vector<std::pair<std::string, const Kernel*>> kernels;
#ifdef SOFTTARGET_X86
  // Every processor with AVX2 and FMA has F16C too, for which older compilers have no test.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    kernels.emplace_back("avx512", &kAvx512);
  }
  if (has_avx2) kernels.emplace_back("avx2", &kAvx2);
#endif
  kernels.emplace_back("baseline", &kBaseline);
  return kernels;
}

// A large output is fresh from the system, and faulting it in page by page can take longer than the
// kernel does.
void prepare_output(void* output, int64_t rows, int classes, DType dtype) {
  const int64_t bytes = (dtype == DType::kFloat32 ? 4 : 2) * rows * classes;
  if (output) ask_for_huge_pages(reinterpret_cast<uintptr_t>(output), bytes);
}

float* thread_workspace(int classes) {
  struct alignas(64) CacheLine {
    float values[16];
  };
  thread_local std::vector<CacheLine> workspace;
  workspace.resize(workspace_floats(classes) / 16 + 1);
  return reinterpret_cast<float*>(workspace.data());
}

// The fewest rows that are worth a thread. A row has a fixed cost of about 64 classes.
int grain_for(int elements, int classes) { return 1 + elements / (classes + 64); }

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernel] : supported_kernels()) names.push_back(name);
  return names;
}

Driver::Driver(const std::string& instruction_set, ParallelFor parallel_for, bool tiles_short_rows)
    : threads_(parallel_for), tiles_short_rows_(tiles_short_rows) {
  for (const auto& [name, kernel] : supported_kernels()) {
    if (name == instruction_set) kernel_ = kernel;
  }
  if (!kernel_) throw std::invalid_argument("this processor cannot run " + instruction_set);
}

void Driver::dense_pass(const DenseForward& call) const {
  CheckedRows rows(call, call.table.samples, threads_);
  prepare_output(call.outputs.gradient, call.batch.rows, call.batch.classes, call.batch.dtype);
  const int grain = grain_for(16384, call.batch.classes);
  const bool is_tiled = tiles_short_rows_ && call.batch.classes <= kMaxShortRow;
  // One thread that takes a row at a time is in order anyway, and readers cannot collide.
  if ((is_tiled || call.batch.rows > grain) && call.rule.action != Action::kRead) rows.link();
  threads_.split(call.batch.rows, grain, [&](int begin, int end) {
    if (is_tiled) return kernel_->short_rows(call, rows.constants(), rows.data(), begin, end);
    kernel_->dense_rows(call, rows.constants(), rows.data(), begin, end,
                        thread_workspace(call.batch.classes));
  });
  if (call.outputs.loss) reduce(call, rows);
}

void Driver::sampled_pass(const SampledForward& call) const {
  CheckedRows rows(call, call.table.samples, threads_);
  rows.check_draws(call);
  prepare_output(call.outputs.gradient, call.batch.rows, call.batch.classes, call.batch.dtype);
  const int grain = grain_for(16384, call.batch.classes + 8 * call.table.draws);
  threads_.split(call.batch.rows, grain, [&](int begin, int end) {
    kernel_->sampled_rows(call, rows.constants(), rows.data(), begin, end,
                          thread_workspace(call.batch.classes));
  });
  if (call.outputs.loss) reduce(call, rows);
}

void Driver::commit(const Commit& call) const {
  const bool checks_labels = call.table.check.labels && call.updates.labels;
  const auto for_each_update = [&call](bool is_reversed, auto step) {
    for (int count = 0; count < call.rows; ++count) {
      const int row = is_reversed ? call.rows - 1 - count : count;
      const int64_t sample = call.samples[row];
      // The pass has checked the range, but another thread may have edited the index since.
      if (call.updates.visits[row] != 0 && 0 <= sample && sample < call.table.samples)
        step(row, sample);
    }
  };
  for_each_update(false, [&](int row, int64_t sample) {
    if (!checks_labels || call.updates.labels[row] == kNoLabel) return;
    const int32_t label = call.updates.labels[row];
    compare_labels(call.table.check, sample, std::exchange(call.table.check.labels[sample], label),
                   label);
  });
  // Backwards, so that a sample's first row is the last to write.
  for_each_update(true, [&](int row, int64_t sample) {
    const int draws = call.table.draws;
    std::copy_n(call.updates.drawn + int64_t{row} * draws, draws,
                call.table.drawn + sample * draws);
    call.table.visits[sample] = call.updates.visits[row];
    if (checks_labels && call.updates.labels[row] != kNoLabel) {
      call.table.check.labels[sample] = call.updates.labels[row];
    }
  });
}

void Driver::backward(const Backward& call) const {
  if (!kernel_->needs_scaling(call)) return;
  if (call.result != call.gradient)
    prepare_output(call.result, call.rows, call.classes, call.dtype);
  threads_.split(call.rows, grain_for(65536, call.classes),
                 [&](int begin, int end) { kernel_->scale_rows(call, begin, end); });
}

void Driver::transpose(const Transposition& call) const {
  constexpr int kStrip = 64;  // whole squares in every instruction set
  const int length = std::max(call.rows, call.columns), width = std::min(call.rows, call.columns);
  const int strips = (length + kStrip - 1) / kStrip;
  prepare_output(call.to, call.matrices * length, width, call.dtype);
  threads_.split(call.matrices * strips, grain_for(65536 / kStrip, width), [&](int begin, int end) {
    for (int strip = begin; strip < end; ++strip) {
      const int first = strip % strips * kStrip;
      kernel_->transpose(call, strip / strips, first, std::min(first + kStrip, length));
    }
  });
}

void Driver::reduce(const Forward& call, CheckedRows& rows) const {
  const RowState* const states = rows.data();
  const auto sum_block = [=](int begin, int end) {
    RowTotals block = {};
    for (int row = begin; row < end; ++row) block.add({states[row].loss, states[row].share});
    return block;
  };
  RowTotals totals = {};
  for (const RowTotals block : threads_.map_blocks(call.batch.rows, sum_block)) totals.add(block);
  kernel_->write_loss(call, states, totals, rows.divisor());
}

}  // namespace softtarget::cpu
