// Operands in heap buffers of the exact size, so that AddressSanitizer sees any step outside them.
#pragma once

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <new>
#include <random>
#include <stdexcept>
#include <vector>

#include "../../../csrc/rule.h"

namespace softtarget {

inline size_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// One batch with its table. The seed chooses every option, the padding of a sampled call's rows,
// and which buffer is misaligned.
class Problem {
 public:
  // With `draws` of 0 the table is dense.
  Problem(int rows, int classes, int draws, DType dtype, unsigned seed) : random_(seed) {
    misaligned_buffer_ = is_one_in(2) ? below(24) : -1;
    const int padding = draws == 0 || is_one_in(2) ? 0 : is_one_in(2) ? -classes & 7 : 1 + below(9);
    call.batch = {nullptr, nullptr, nullptr, nullptr, rows, classes, dtype, classes + padding};
    make_table(1 + below(rows + 1), classes, draws);
    make_rule(classes);
    make_batch(call.batch);
    const bool only_updates = call.rule.action == Action::kObserve ||
                              (call.rule.action == Action::kRecord && is_one_in(4));
    if (!only_updates) make_outputs(rows, classes, dtype);
    if (is_sampled() && call.rule.action != Action::kRead) {
      updates = {allocate<int32_t>(size_t(rows) * draws), allocate<int32_t>(rows),
                 table.check.labels ? allocate<int32_t>(rows) : nullptr};
    }
  }

  bool is_sampled() const { return table.draws > 0; }
  DenseForward dense_pass() const { return {call, dense}; }
  SampledForward sampled_pass() const { return {call, table, call.batch.samples, updates}; }
  Commit commit() const { return {call.batch.samples, call.batch.rows, updates, table}; }

  template <typename T>
  T* allocate(size_t count, T value = {}) {
    T* const values = static_cast<T*>(allocate_bytes(count, sizeof(T)));
    std::fill_n(values, count, value);
    return values;
  }

  // Each row that is not ignored must have counted as a visit, unless the call only reads. In a
  // sampled table, only a sample's first row does. Another label starts the count again.
  void check_table() const {
    std::vector<int32_t> expected = first_visits_, labels = first_labels_;
    std::vector<bool> was_visited(table.samples);
    const auto& [batch, rule, outputs] = call;
    for (int row = 0; row < batch.rows && rule.action != Action::kRead; ++row) {
      if (batch.labels && batch.labels[row] == rule.ignore_index) continue;
      const int64_t sample = batch.samples[row];
      if (is_sampled() && was_visited[sample]) continue;
      was_visited[sample] = true;
      int32_t& visits = expected[sample];
      if (table.check.labels && rule.action == Action::kRecord) {
        const int32_t label = batch.labels ? batch.labels[row] : 0;  // of equal probabilities
        if (labels[sample] != kNoLabel && labels[sample] != label) visits = 0;
        if (table.check.changes) labels[sample] = label;
      }
      visits = 1 + (rule.action == Action::kObserve ? std::max(visits, rule.burn_in) : visits);
    }
    for (int64_t sample = 0; sample < table.samples; ++sample) {
      if (expected[sample] != (is_sampled() ? table.visits[sample] : visits_of(dense, sample))) {
        throw std::logic_error("the visits were miscounted");
      }
      if (table.check.labels && labels[sample] != (is_sampled() ? table.check.labels[sample]
                                                                : last_label(dense, sample))) {
        throw std::logic_error("a label is wrong");
      }
    }
    if (std::any_of(table.drawn, table.drawn + table.samples * table.draws,
                    [this](int32_t drawn) { return drawn < 0 || drawn >= call.batch.classes; })) {
      throw std::logic_error("a draw is out of range");
    }
  }

  Forward call = {};
  SampledTable table = {};  // with no draws, what the dense one starts from
  DenseTable dense = {};
  Updates updates = {};    // where a sampled call records
  Backward backward = {};  // where the call has outputs

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(char* bytes) const { operator delete(bytes, kAlignment); }
  };

  int below(int limit) { return random_() % limit; }
  bool is_one_in(int chances) { return below(chances) == 0; }

  void* allocate_bytes(size_t count, size_t size) {
    const size_t offset = static_cast<int>(buffers_.size()) == misaligned_buffer_ ? size : 0;
    buffers_.emplace_back(static_cast<char*>(operator new(offset + count * size, kAlignment)));
    return buffers_.back().get() + offset;
  }

  // Bytes in this range spell a modest finite number in each of the three types.
  void* allocate_floats(size_t count, DType dtype) {
    auto* const bytes = static_cast<char*>(allocate_bytes(count, size_of(dtype)));
    for (size_t at = 0; at < count * size_of(dtype); ++at) bytes[at] = 0x3c + at % 5;
    return bytes;
  }

  // Like the logits. The last row has no padding, and the others' is out of bounds too, as far as
  // the sanitizer's granules of 8 bytes allow.
  void* allocate_rows(DType dtype) {
    const Batch& batch = call.batch;
    const size_t stride = batch.row_stride, padding = stride - batch.classes, size = size_of(dtype);
    const size_t count = batch.rows > 0 ? batch.rows * stride - padding : 0;
    auto* const bytes = static_cast<char*>(allocate_floats(count, dtype));
    for (int row = 1; row < batch.rows; ++row) {
      ASAN_POISON_MEMORY_REGION(bytes + (row * stride - padding) * size, padding * size);
    }
    return bytes;
  }

  void make_table(int samples, int classes, int draws) {
    table = {
        allocate<int32_t>(size_t(samples) * draws), allocate<int32_t>(samples), samples, draws, {}};
    if (!is_one_in(4)) {
      table.check = {allocate<int32_t>(samples),
                     is_one_in(4) ? nullptr : allocate<LabelChanges>(1)};
      for (int sample = 0; sample < samples; ++sample) {
        table.check.labels[sample] = is_one_in(4) ? kNoLabel : is_one_in(2) ? classes - 1 : 0;
      }
      first_labels_.assign(table.check.labels, table.check.labels + samples);
    }
    for (int at = 0; at < samples * draws; ++at) {
      table.drawn[at] = is_one_in(4) ? classes - 1 : below(classes);
    }
    for (int sample = 0; sample < samples; ++sample) table.visits[sample] = below(4);
    first_visits_.assign(table.visits, table.visits + samples);
    if (draws == 0) make_dense_table(samples, classes);
  }

  void make_dense_table(int samples, int classes) {
    const bool has_labels = table.check.labels != nullptr;
    const int stride = has_labels || is_one_in(2) ? 2 : 1;
    // A view of the words' low halves ends before the last label.
    dense = {allocate<float>(size_t(samples) * classes, 1.0f / classes),
             allocate<int32_t>((samples - 1) * stride + 1 + has_labels),
             samples,
             stride,
             has_labels,
             table.check.changes};
    for (int sample = 0; sample < samples; ++sample) {
      visits_of(dense, sample) = table.visits[sample];
      if (has_labels) store_label(dense, sample, table.check.labels[sample]);
    }
  }

  void make_rule(int classes) {
    call.rule = {allocate<float>(2, 0.5f),
                 is_one_in(2) ? allocate<float>(classes, 2) : nullptr,
                 /*burn_in=*/below(2),
                 /*update_every=*/1 + below(2),
                 /*ignore_index=*/-100,
                 /*label_smoothing=*/0.1f * below(2),
                 /*starts_at_label=*/is_one_in(2),
                 /*lagged=*/is_one_in(2),
                 /*weighs_by_confidence=*/is_one_in(2),
                 is_one_in(2) ? Action::kRecord : static_cast<Action>(1 + below(2))};
  }

  void make_batch(Batch& batch) {
    const size_t elements = size_t(batch.rows) * batch.classes;
    auto* const logits = static_cast<unsigned char*>(allocate_rows(batch.dtype));
    for (int row = 0; row < batch.rows; ++row) {
      // With this high byte a logit is below -1000 in each of the three types, and so masked.
      const size_t at = size_t(row) * batch.row_stride + below(batch.classes);
      if (is_one_in(3)) logits[(at + 1) * size_of(batch.dtype) - 1] = 0xe8;
    }
    batch.logits = logits;
    int64_t* const samples = allocate<int64_t>(batch.rows);
    for (int row = 0; row < batch.rows; ++row) samples[row] = below(table.samples);
    // The table's last row is the one with nothing behind it.
    if (batch.rows > 0) samples[below(batch.rows)] = table.samples - 1;
    batch.samples = samples;
    if (call.rule.action == Action::kObserve) return;
    if (is_one_in(3)) {
      batch.probabilities = allocate<float>(elements, 1.0f / batch.classes);
      return;
    }
    int64_t* const labels = allocate<int64_t>(batch.rows);
    for (int row = 0; row < batch.rows; ++row) {
      labels[row] = is_one_in(2) ? batch.classes - 1 : below(batch.classes);
      if (!is_one_in(6)) continue;
      labels[row] = call.rule.ignore_index;
      samples[row] = is_one_in(2) ? INT64_MAX : INT64_MIN;  // not to be looked at
    }
    batch.labels = labels;
  }

  void make_outputs(int rows, int classes, DType dtype) {
    const DType kept = dtype == DType::kFloat16 ? DType::kFloat32 : dtype;
    const DType loss_dtype = is_one_in(2) ? dtype : DType::kFloat32;
    const auto reduction = static_cast<Reduction>(below(3));
    const bool is_per_row = reduction == Reduction::kNone;
    const size_t losses = is_per_row ? rows : 1;
    const bool overwrites_logits = is_sampled() && kept == dtype && is_one_in(2);
    void* const gradient =
        overwrites_logits ? const_cast<void*>(call.batch.logits) : allocate_rows(kept);
    float* const factors = allocate<float>(2 * rows);
    float* const metrics = is_one_in(2) ? allocate<float>(4 * rows) : nullptr;
    void* const result = kept == dtype && is_one_in(2) ? gradient : allocate_rows(dtype);
    call.outputs = {
        allocate_floats(losses, loss_dtype), gradient, factors, loss_dtype, reduction, metrics};
    backward = {gradient,
                factors,
                allocate_floats(losses, loss_dtype),
                result,
                rows,
                classes,
                dtype,
                loss_dtype,
                is_per_row,
                call.batch.row_stride};
  }

  std::mt19937 random_;
  int misaligned_buffer_;
  std::vector<std::unique_ptr<char, Free>> buffers_;
  std::vector<int32_t> first_visits_, first_labels_;
};

// Calls solve(problem) for many shapes and options, and prints each shape before it.
template <typename Solve>
void sweep(Solve solve) {
  unsigned seed = 0;
  const auto try_shape = [&](int rows, int classes, int repeats) {
    std::fprintf(stderr, "%d rows of %d classes\n", rows, classes);
    for (int trial = 0; trial < 3 * repeats; ++trial) {
      constexpr int kDraws[] = {1, 16, 5, 33, 16, kMaxDraws, 2};
      for (const int draws : {0, kDraws[seed % 7]}) {
        // Many rows of many draws would take long, and show nothing new.
        Problem problem(rows, classes, rows > 16 ? std::min(draws, 5) : draws,
                        static_cast<DType>(trial % 3), ++seed);
        solve(problem);
        problem.check_table();
      }
    }
  };
  // Vectors, thread groups and chunks all come in powers of two, so each edge lies at one of them.
  for (int edge = 1; edge <= 32768; edge *= 2) {
    for (const int classes : {edge - 4, edge - 1, edge, edge + 1, edge + 4}) {
      if (classes > 0) try_shape(edge <= 1024 ? 5 : 2, classes, edge <= 1024 ? 8 : 3);
    }
  }
  for (const int rows : {0, 1, 16, 17, 255, 256, 257}) try_shape(rows, 3, 8);
  for (const int rows : {1025, 8200}) try_shape(rows, 3, 1);
}

}  // namespace softtarget
