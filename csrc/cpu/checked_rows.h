// What is worked out about a batch's rows before the pass visits them.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "kernel.h"
#include "threads.h"

namespace softtarget::cpu {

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

  // The message is that of check_draws in softtarget_ext/_checks.py.
  void check_draws(const SampledForward& call) const {
    const SampledTable& table = call.table;
    constexpr size_t kPrefetchDistance = 8;
    for (size_t row = 0; row < count_; ++row) {
      const int64_t sample = rows_[row].sample;
      const int64_t ahead = rows_[std::min(row + kPrefetchDistance, count_ - 1)].sample;
      if (ahead != kIgnored) {
        __builtin_prefetch(table.drawn + ahead * table.draws);
        __builtin_prefetch(table.visits + ahead);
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

}  // namespace softtarget::cpu
