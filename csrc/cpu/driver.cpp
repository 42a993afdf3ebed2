#include "driver.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>

#include "../huge_pages.h"

namespace softtarget::cpu {
namespace {

// Runs work on torch's thread pool.
class Threads {
 public:
  explicit Threads(ParallelFor parallel_for) : parallel_for_(parallel_for) {}

  // Calls task(begin, end) on parts of [0, count). Up to `grain` are not worth another thread.
  template <typename Task>
  void split(int count, int grain, Task task) const {
    if (count <= grain) return task(0, count);
    const auto run = [](int64_t begin, int64_t end, void* context) {
      (*static_cast<Task*>(context))(static_cast<int>(begin), static_cast<int>(end));
    };
    if (parallel_for_(0, count, grain, run, &task) != 0) {
      throw std::runtime_error("the SoftTarget kernel failed on torch's thread pool");
    }
  }

  // Gives task(begin, end) of each block of rows, in order, or throws the earliest exception.
  // Blocks have a fixed size, so a sum over them has the same bits with any number of threads.
  template <typename Task>
  auto map_blocks(int rows, Task task) const {
    constexpr int kBlockRows = 8192;
    using Results = std::vector<decltype(task(0, 0))>;
    if (rows <= kBlockRows) return Results{task(0, rows)};
    const int blocks = (rows - 1) / kBlockRows + 1;
    Results results(blocks);
    std::vector<std::exception_ptr> errors(blocks);
    split(blocks, 1, [&](int first, int last) {
      for (int block = first; block < last; ++block) {
        const int begin = block * kBlockRows;
        try {
          results[block] = task(begin, begin + std::min(kBlockRows, rows - begin));
        } catch (...) {
          errors[block] = std::current_exception();
        }
      }
    });
    for (const std::exception_ptr& error : errors) {
      if (error) std::rethrow_exception(error);
    }
    return results;
  }

 private:
  ParallelFor parallel_for_;
};

// What is worked out about a batch's rows before the pass visits them.
class CheckedRows {
 public:
  CheckedRows(const Forward& call, int64_t num_samples, Threads threads)
      : count_(call.batch.rows), rows_(new RowState[count_]), threads_(threads) {
    const auto check_block = [&](int begin, int end) {
      return check(call, num_samples, begin, end);
    };
    double shares = 0;
    for (const double block : threads_.map_blocks(count_, check_block)) shares += block;
    const bool is_mean = call.outputs.reduction == Reduction::kMean;
    divisor_ = is_mean && std::isnormal(static_cast<float>(1 / shares)) ? shares : 1;
    constants_ = constants_of(call);
    constants_.scale = static_cast<float>(1 / divisor_);
  }

  RowState* data() { return rows_.get(); }
  // What the pass divides the gradient by: the mean's divisor, unless confidence will change it.
  double divisor() const { return divisor_; }
  Constants constants() const { return constants_; }

  // The message is that of check_table_rows in softtarget_ext/_checks.py.
  void check_draws(const SampledForward& call) const {
    const SampledTable& table = call.table;
    constexpr size_t kPrefetchDistance = 8;
    for (size_t row = 0; row < count_; ++row) {
      const int64_t sample = rows_[row].sample;
      const int64_t ahead = rows_[std::min(row + kPrefetchDistance, count_ - 1)].sample;
      if (ahead != kIgnored) {
        __builtin_prefetch(table.drawn + ahead * table.draws);
        __builtin_prefetch(table.visits + ahead);
        if (table.check.labels) __builtin_prefetch(table.check.labels + ahead);
      }
      if (sample == kIgnored) continue;
      uint32_t largest = 0;  // a negative draw wraps around
      for (int draw = 0; draw < table.draws; ++draw) {
        largest = std::max<uint32_t>(largest, table.drawn[sample * table.draws + draw]);
      }
      const bool is_outside = largest >= static_cast<uint32_t>(call.batch.classes);
      if (table.visits[sample] < 0 || (is_outside && table.visits[sample] > call.rule.burn_in)) {
        throw std::out_of_range(
            "the table is damaged: sample " + std::to_string(call.seeds[row]) +
            " has negative visits, or a draw that is out of range for num_classes=" +
            std::to_string(call.batch.classes) + ". Load a checkpoint, or call reset()");
      }
    }
  }

  // Chains the rows of each sample, through an open-addressed table of each sample's latest row.
  void link() {
    if (count_ > 4096 && are_distinct_runs()) return;  // the table would not fit in cache
    int bits = 1;
    while ((size_t{1} << bits) < 4 * count_) ++bits;
    std::vector<int32_t> latest(size_t{1} << bits, kNoRow);
    for (int row = 0; row < static_cast<int>(count_); ++row) {
      const int64_t sample = rows_[row].sample;
      if (sample == kIgnored) continue;
      size_t slot = hash_sample(sample, bits);
      while (latest[slot] != kNoRow && rows_[latest[slot]].sample != sample) {
        slot = (slot + 1) & (latest.size() - 1);
      }
      rows_[row].previous = std::exchange(latest[slot], row);
      if (rows_[row].previous != kNoRow) rows_[rows_[row].previous].next = row;
    }
  }

 private:
  struct Run {
    int64_t first, last;
  };

  // Fills in these rows, and gives the sum of their shares.
  double check(const Forward& call, int64_t num_samples, int begin, int end) {
    const auto [batch, rule, outputs] = call;
    double shares = 0;
    for (int row = begin; row < end; ++row) {
      const int64_t label = batch.labels ? batch.labels[row] : 0, sample = batch.samples[row];
      if (batch.labels && label == rule.ignore_index) {
        rows_[row] = {kIgnored, kNoRow, kNoRow, 0, 0};
        continue;
      }
      if (label < 0 || label >= batch.classes) refuse_label(call, label);
      if (sample < 0 || sample >= num_samples) refuse_sample(sample, num_samples);
      const float share = batch.labels && rule.weight ? rule.weight[label] : 1;
      rows_[row] = {sample, kNoRow, kNoRow, share, 0};
      shares += share;
    }
    return shares;
  }

  // These two messages are those of check_ranges in softtarget_ext/_checks.py.
  [[noreturn]] static void refuse_label(const Forward& call, int64_t label) {
    using std::to_string;
    throw std::out_of_range("target " + to_string(label) +
                            " is out of range for num_classes=" + to_string(call.batch.classes) +
                            " and is not ignore_index=" + to_string(call.rule.ignore_index));
  }

  [[noreturn]] static void refuse_sample(int64_t sample, int64_t num_samples) {
    using std::to_string;
    throw std::out_of_range("index " + to_string(sample) +
                            " is out of range for num_samples=" + to_string(num_samples) +
                            ": number the samples from 0, and wrap a data set in IndexedDataset "
                            "after splitting it");
  }

  // Whether the samples are a few rising runs that do not overlap, as the pixels of images are.
  bool are_distinct_runs() const {
    const auto find = [this](int begin, int end) { return few_runs(begin, end); };
    std::vector<Run> runs;
    for (const auto& block : threads_.map_blocks(count_, find)) {
      if (!block) return false;
      runs.insert(runs.end(), block->begin(), block->end());
    }
    std::sort(runs.begin(), runs.end(), [](Run one, Run other) { return one.first < other.first; });
    const auto overlap = [](Run one, Run next) { return one.last >= next.first; };
    return std::adjacent_find(runs.begin(), runs.end(), overlap) == runs.end();
  }

  // The rising runs of samples in these rows, unless there are many.
  std::optional<std::vector<Run>> few_runs(int begin, int end) const {
    constexpr int64_t kLargestGap = 4096;  // as ignored pixels or a crop's edge leave
    constexpr size_t kMostRuns = 512;
    std::vector<Run> runs;
    int64_t first = kIgnored, last = -kLargestGap - 1;
    for (int row = begin; row < end; ++row) {
      const int64_t sample = rows_[row].sample;
      if (sample == kIgnored) continue;
      if (sample <= last || sample > last + kLargestGap) {
        if (runs.size() == kMostRuns) return {};
        if (first != kIgnored) runs.push_back({first, last});
        first = sample;
      }
      last = sample;
    }
    if (first != kIgnored) runs.push_back({first, last});
    return runs;
  }

  const size_t count_;
  const std::unique_ptr<RowState[]> rows_;
  const Threads threads_;
  double divisor_;
  Constants constants_;
};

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

void reduce(const Kernel& kernel, Threads threads, const Forward& call, CheckedRows& rows) {
  const RowState* const states = rows.data();
  const auto sum_block = [=](int begin, int end) {
    RowTotals block = {};
    for (int row = begin; row < end; ++row) block.add({states[row].loss, states[row].share});
    return block;
  };
  RowTotals totals = {};
  for (const RowTotals block : threads.map_blocks(call.batch.rows, sum_block)) totals.add(block);
  kernel.write_loss(call, states, totals, rows.divisor());
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernel] : supported_kernels()) names.push_back(name);
  return names;
}

Driver::Driver(const std::string& instruction_set, ParallelFor parallel_for, bool tiles_short_rows)
    : parallel_for_(parallel_for), tiles_short_rows_(tiles_short_rows) {
  for (const auto& [name, kernel] : supported_kernels()) {
    if (name == instruction_set) kernel_ = kernel;
  }
  if (!kernel_) throw std::invalid_argument("this processor cannot run " + instruction_set);
}

void Driver::dense_pass(const DenseForward& call) const {
  const Threads threads(parallel_for_);
  CheckedRows rows(call, call.table.samples, threads);
  prepare_output(call.outputs.gradient, call.batch.rows, call.batch.classes, call.batch.dtype);
  const int grain = grain_for(16384, call.batch.classes);
  const bool is_tiled = tiles_short_rows_ && call.batch.classes <= kMaxShortRow;
  // One thread that takes a row at a time is in order anyway, and readers cannot collide.
  if ((is_tiled || call.batch.rows > grain) && call.rule.action != Action::kRead) rows.link();
  threads.split(call.batch.rows, grain, [&](int begin, int end) {
    if (is_tiled) return kernel_->short_rows(call, rows.constants(), rows.data(), begin, end);
    kernel_->dense_rows(call, rows.constants(), rows.data(), begin, end,
                        thread_workspace(call.batch.classes));
  });
  if (call.outputs.loss) reduce(*kernel_, threads, call, rows);
}

void Driver::sampled_pass(const SampledForward& call) const {
  const Threads threads(parallel_for_);
  CheckedRows rows(call, call.table.samples, threads);
  rows.check_draws(call);
  prepare_output(call.outputs.gradient, call.batch.rows, call.batch.classes, call.batch.dtype);
  const int grain = grain_for(16384, call.batch.classes + 8 * call.table.draws);
  threads.split(call.batch.rows, grain, [&](int begin, int end) {
    kernel_->sampled_rows(call, rows.constants(), rows.data(), begin, end,
                          thread_workspace(call.batch.classes));
  });
  if (call.outputs.loss) reduce(*kernel_, threads, call, rows);
}

void Driver::commit(const Commit& call) const {
  const bool checks_labels = call.table.check.changes && call.updates.labels;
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
    compare_labels(*call.table.check.changes, sample,
                   std::exchange(call.table.check.labels[sample], label), label);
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
  Threads(parallel_for_).split(call.rows, grain_for(65536, call.classes), [&](int begin, int end) {
    kernel_->scale_rows(call, begin, end);
  });
}

void Driver::transpose(const Transposition& call) const {
  constexpr int kStrip = 64;  // whole squares in every instruction set
  const int length = std::max(call.rows, call.columns), width = std::min(call.rows, call.columns);
  const int strips = (length + kStrip - 1) / kStrip;
  prepare_output(call.to, call.matrices * length, width, call.dtype);
  Threads(parallel_for_)
      .split(call.matrices * strips, grain_for(65536 / kStrip, width), [&](int begin, int end) {
        for (int strip = begin; strip < end; ++strip) {
          const int first = strip % strips * kStrip;
          kernel_->transpose(call, strip / strips, first, std::min(first + kStrip, length));
        }
      });
}

}  // namespace softtarget::cpu
