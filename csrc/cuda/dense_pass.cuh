// The fused pass over a dense table: update, blend, loss and gradient, one thread group to a row.
//
// A group sweeps its row twice, for the sums of rule.h and then to write. It holds the row's first
// chunk between the sweeps, so only later chunks are read again, mostly from the cache.
#pragma once

#include "batch.cuh"
#include "row.cuh"

namespace softtarget::cuda {

// ---- A chunk's logits ---------------------------------------------------------------------------
// Where a chunk keeps its logits between the two sweeps, and how its gradient leaves.
// Both classes give a thread the same classes, whatever the row's address.

// In registers, where their exponentials then replace them. `logits` and `remaining` count from the
// thread's first class. Past the row's end a logit is -inf.
template <typename T, typename Tiling>
class RegisterLogits {
  static constexpr int kWidth = Tiling::kWidth;

 public:
  SOFTTARGET_INLINE void start_loading(const T* logits, int remaining) {
    Tiling::for_each_pack([&](int pack, int offset) {
      logits_[pack] = filled_pack<kWidth, T>(-INFINITY);
      if (offset < remaining) logits_[pack] = load_pack<kWidth>(logits + offset);
    });
  }
  SOFTTARGET_INLINE void finish_loading(const T*, int) {}

  SOFTTARGET_INLINE void start_sweep() {}
  SOFTTARGET_INLINE Pack<T, kWidth> logits(int pack, int) const { return logits_[pack]; }

  SOFTTARGET_INLINE void keep_exps(int pack, const Pack<float, kWidth>& exps) {
    exps_[pack] = exps;
  }
  SOFTTARGET_INLINE Pack<float, kWidth> exps(int pack, int, float) const { return exps_[pack]; }

  // `remaining` is 0 where there is no gradient.
  SOFTTARGET_INLINE void store_gradient(GradientOf<T>* gradient, int remaining, int offset,
                                        const Pack<GradientOf<T>, kWidth>& values) {
    if (offset < remaining) store_pack(gradient + offset, values);
  }
  SOFTTARGET_INLINE void finish_storing(GradientOf<T>*, int) {}

 private:
  Pack<T, kWidth> logits_[Tiling::kPacks];
  Pack<float, kWidth> exps_[Tiling::kPacks];
};

// In shared memory, for 16-bit types. A warp copies its part of the chunk in, and a gradient of the
// same type out, 16 bytes at a time at any alignment. Exponentials are computed again, which frees
// a register for each class. The whole warp must call each function.
template <typename T, typename Tiling>
class StagedLogits {
  static constexpr int kWidth = Tiling::kWidth, kCopyWidth = kMaxPackBytes / sizeof(T);
  static constexpr int kWarpClasses = kWarp * Tiling::kPerThread;
  static constexpr bool kStagesGradient = std::is_same_v<T, GradientOf<T>>;

 public:
  // A pack more than its classes, so that they can be aligned as they are in global memory.
  static constexpr int kWarpBytes = kWarpClasses * sizeof(T) + kMaxPackBytes;

  SOFTTARGET_INLINE void start_loading(const T* logits, int remaining) {
    const T* const from = logits - lane_offset();
    const int warp = (threadIdx.y * blockDim.x + threadIdx.x) / kWarp;
    own_ = warp * (kWarpBytes / sizeof(T)) + misalignment<kCopyWidth>(from) + lane_offset();
    T* const to = own() - lane_offset();
    Warp::sync();  // other lanes may still be reading the previous chunk
    peel<kCopyWidth>(from, warp_count(remaining))
        .template for_each_pack<Warp, kCopyWidth>(
            [&](int at) { __pipeline_memcpy_async(to + at, from + at, kMaxPackBytes); });
    __pipeline_commit();
  }

  SOFTTARGET_INLINE void finish_loading(const T* logits, int remaining) {
    const T* const from = logits - lane_offset();
    T* const to = own() - lane_offset();
    const int count = warp_count(remaining);
    peel<kCopyWidth>(from, count).template for_each_scalar<Warp>([&](int at) {
      to[at] = from[at];
    });
#pragma unroll 1
    for (int at = count + Warp::thread_rank(); at < kWarpClasses; at += kWarp) to[at] = -INFINITY;
    __pipeline_wait_prior(0);
    Warp::sync();
  }

  // Or the compiler would keep what the last sweep read in registers.
  SOFTTARGET_INLINE void start_sweep() { own_ = opaque(own_); }
  SOFTTARGET_INLINE Pack<T, kWidth> logits(int, int offset) const {
    return load_pack<kWidth>(own() + offset);
  }

  SOFTTARGET_INLINE void keep_exps(int, const Pack<float, kWidth>&) {}
  SOFTTARGET_INLINE Pack<float, kWidth> exps(int pack, int offset, float shift) const {
    const Pack<T, kWidth> values = logits(pack, offset);
    Pack<float, kWidth> exps;
    for (int i = 0; i < kWidth; ++i) {
      exps.values[i] = __expf(static_cast<float>(values.values[i]) - shift);
    }
    return exps;
  }

  // A thread overwrites only the logits that it has just read.
  SOFTTARGET_INLINE void store_gradient(GradientOf<T>* gradient, int remaining, int offset,
                                        const Pack<GradientOf<T>, kWidth>& values) {
    if constexpr (kStagesGradient) {
      store_pack(own() + offset, values);
    } else if (offset < remaining) {
      store_pack(gradient + offset, values);
    }
    // Only to keep the compiler from reading every logit before it stores any, which would spill.
    if (offset > 0 && offset % (kWarpClasses / 4) == 0) Warp::sync();
  }

  SOFTTARGET_INLINE void finish_storing(GradientOf<T>* gradient, int remaining) {
    if constexpr (kStagesGradient) {
      if (!gradient) return;
      Warp::sync();
      const T* const from = own() - lane_offset();
      T* const to = gradient - lane_offset();
      const int count = warp_count(remaining);
      // Logits that are a view may be aligned differently from the gradient.
      const bool is_alike = misalignment<kCopyWidth>(from) == misalignment<kCopyWidth>(to);
      const PeeledRange range = is_alike ? peel<kCopyWidth>(to, count) : PeeledRange{0, 0, count};
      range.for_each_scalar<Warp>([&](int at) { to[at] = from[at]; });
      range.for_each_pack<Warp, kCopyWidth>([&](int at) {
        *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(from + at);
      });
    }
  }

 private:
  // Of the thread's first class from the warp's.
  SOFTTARGET_INLINE static int lane_offset() { return Warp::thread_rank() * kWidth; }

  // How many of the warp's classes are inside the row. Its first one is.
  SOFTTARGET_INLINE static int warp_count(int remaining) {
    const int count = remaining + lane_offset();
    return count < kWarpClasses ? count : kWarpClasses;
  }

  SOFTTARGET_INLINE T* own() const { return reinterpret_cast<T*>(dynamic_shared_memory()) + own_; }

  int own_;  // where the thread's first class lies in shared memory
};

template <typename T, typename Tiling>
using ChunkLogits =
    std::conditional_t<Tiling::kIsStaged, StagedLogits<T, Tiling>, RegisterLogits<T, Tiling>>;

// ---- A chunk ------------------------------------------------------------------------------------
// One thread's part of a chunk of a row.

// One visit to one row.
struct RowView {
  const Forward& call;
  const Constants& constants;
  float scale;  // of the gradient
  Visit visit;
  int64_t batch_offset;  // where the row starts in the logits, probabilities and gradient
  float* average;
  int label;
  int number;  // in the batch
};

// Without kHasClassInputs there are no class weights or probability targets, and the arithmetic has
// no branch at all: packs past the row's end hold values that add nothing, and are never stored.
template <typename T, typename Tiling, bool kHasClassInputs>
class Chunk {
 public:
  // All of the chunk's loads are in flight before any is waited for.
  SOFTTARGET_INLINE Chunk(const RowView& row, int first)
      : row_(row), first_(first), remaining_(row.call.batch.classes - first) {
    const T* const logits = static_cast<const T*>(row.call.batch.logits) + row.batch_offset + first;
    logits_.start_loading(logits, remaining_);
    const int stored_remaining = row.visit.reads_table ? remaining_ : 0;
    Tiling::for_each_pack([&](int pack, int offset) {
      stored_[pack] = {};
      if (offset < stored_remaining)
        stored_[pack] = load_pack<kWidth>(row.average + first + offset);
    });
    logits_.finish_loading(logits, remaining_);
  }

  SOFTTARGET_INLINE float max_logit() const {
    float largest = -FLT_MAX;
    Tiling::for_each_pack([&](int pack, int offset) {
      const Pack<T, kWidth> logits = logits_.logits(pack, offset);
      for (const T logit : logits.values) largest = fmaxf(largest, logit);
    });
    return largest;
  }

  // The sums of rule.h over `logit - shift`. It must come before write(). `lowest` is lowered to
  // the least logit of a class that has mass.
  SOFTTARGET_INLINE RowSums<float> exponentiate(float shift, float& lowest) {
    shift_ = shift;
    logits_.start_sweep();
    RowSums<float> sums = {};
    Tiling::for_each_pack([&](int pack, int offset) {
      const Pack<T, kWidth> logits = logits_.logits(pack, offset);
      Pack<float, kWidth> shifted, exps;
      for (int i = 0; i < kWidth; ++i) {
        shifted.values[i] = static_cast<float>(logits.values[i]) - shift;
        exps.values[i] = __expf(shifted.values[i]);
      }
      logits_.keep_exps(pack, exps);
      for_each_column(pack, offset, offset < remaining_, exps, [&](int i, auto column) {
        const float mass = sums.add(row_.visit.target, column, shifted.values[i]);
        if (mass != 0) lowest = fminf(lowest, logits.values[i]);
      });
    });
    lowest = computed_now(lowest);
    return sums;
  }

  // Writes the average and the gradient. Returns this thread's largest average.
  SOFTTARGET_INLINE float write(const RowResult& result) {
    first_ = opaque(first_);
    remaining_ = opaque(remaining_);
    logits_.start_sweep();
    auto* const gradients = static_cast<GradientOf<T>*>(row_.call.outputs.gradient);
    const float scale = result.is_finite ? row_.scale : NAN;
    const int average_remaining = row_.visit.writes_table && result.is_finite ? remaining_ : 0;
    const int gradient_remaining = gradients ? remaining_ : 0;
    auto* const own_gradient = gradients ? gradients + row_.batch_offset + first_ : nullptr;
    float max_average = 0;
    Tiling::for_each_pack([&](int pack, int offset) {
      Pack<float, kWidth> average;
      float gradient[kWidth];
      // Without options, a class past the end can pass for one of probability 0, which has the
      // least average. That saves a test for each pack.
      const bool is_inside = !kHasClassInputs || offset < remaining_;
      for_each_column(pack, offset, is_inside, logits_.exps(pack, offset, shift_),
                      [&](int i, auto column) {
                        average.values[i] = result.mix(row_.visit.average, column);
                        gradient[i] = result.gradient(row_.visit.target, scale, column);
                        max_average = fmaxf(max_average, average.values[i]);
                      });
      logits_.store_gradient(own_gradient, gradient_remaining, offset,
                             round_to_pack<GradientOf<T>>(gradient));
      if (offset < average_remaining) store_pack(row_.average + first_ + offset, average);
    });
    max_average = computed_now(max_average);
    logits_.finish_storing(own_gradient, gradient_remaining);
    return max_average;
  }

 private:
  static constexpr int kWidth = Tiling::kWidth;

  template <typename Step>
  SOFTTARGET_INLINE void for_each_column(int pack, int offset, bool is_inside,
                                         const Pack<float, kWidth>& exps, Step step) const {
    const float floor = row_.constants.floor, label_scale = row_.constants.label_scale;
    Pack<float, kWidth> label, weight = filled_pack<kWidth>(1.0f);
    for (int i = 0; i < kWidth; ++i) {
      label.values[i] = row_.label - first_ == offset + i ? floor + label_scale
                        : is_inside                       ? floor
                                                          : 0;
    }
    if (const float* given = row_.call.batch.probabilities; kHasClassInputs && given && is_inside) {
      label = load_pack<kWidth>(given + row_.batch_offset + first_ + offset);
      for (float& value : label.values) value = floor + label_scale * value;
    }
    if (const float* weights = row_.call.rule.weight; kHasClassInputs && weights && is_inside) {
      weight = load_pack<kWidth>(weights + first_ + offset);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float exp = exps.values[i], stored = stored_[pack].values[i];
      if constexpr (kHasClassInputs) {
        step(i, Column<float, float>{exp, stored, label.values[i], weight.values[i]});
      } else {
        step(i, Column<float, Unweighted>{exp, stored, label.values[i], {}});
      }
    }
  }

  const RowView& row_;
  int first_, remaining_;
  float shift_;
  ChunkLogits<T, Tiling> logits_;
  Pack<float, kWidth> stored_[Tiling::kPacks];
};

// ---- Kernel -------------------------------------------------------------------------------------

// The label of a probability target. It decides whether the row reads its average, so it comes
// before the sweeps, which then find the probabilities in the cache.
template <typename Tiling>
SOFTTARGET_INLINE int first_largest(const float* probabilities, int classes) {
  using Group = typename Tiling::Group;
  constexpr int kWidth = Tiling::kWidth;
  ArgMax argmax;
#pragma unroll 4
  for (int at = Group::thread_rank() * kWidth; at < classes; at += Group::size() * kWidth) {
    const Pack<float, kWidth> pack = load_pack<kWidth>(probabilities + at);
    for (int i = 0; i < kWidth; ++i) argmax.add(pack.values[i], at + i);
  }
  return argmax.reduce<Group>();
}

// Finishes the first sweep. A thread that has met a masked class with mass spoils the row's mass,
// which tells the group without another reduction. The row then passes for one that is not finite,
// leaves its average unwritten, and goes to sweep_masked_row.
template <typename Group>
SOFTTARGET_INLINE RowResult finish_sweep(const Mix& target, RowSums<float> sums,
                                         float lowest_shifted) {
  if (is_masked(lowest_shifted)) sums.fixed_mass = NAN;
  return finish_in_group<Group>(target, sums);
}

// The second sweep has no registers for what only the metrics need, so it waits in their memory.
template <typename Group>
SOFTTARGET_INLINE void save_for_metrics(const RowView& row, float largest,
                                        const RowResult& result) {
  if (!row.call.outputs.metrics || Group::thread_rank() != 0) return;
  metric(row.call, 0, row.number) = largest;
  metric(row.call, 1, row.number) = result.live_dot;
}

template <typename Group>
SOFTTARGET_INLINE RowSummary saved_summary(const Forward& call, int row, const Visit& visit,
                                           RowResult result) {
  Group::sync();
  result.live_dot = metric(call, 1, row);
  return summary_of(visit, result, metric(call, 0, row));
}

// Processes one row. `max_average` is set to this thread's largest average.
template <typename T, typename Tiling, bool kHasClassInputs>
SOFTTARGET_INLINE RowResult sweep_row(const RowView& row, float& max_average) {
  using Group = typename Tiling::Group;
  using RowChunk = Chunk<T, Tiling, kHasClassInputs>;
  const int first = opaque(Tiling::first_class());
  float lowest = INFINITY;
  if constexpr (Tiling::kIsOneChunk) {
    RowChunk whole(row, first);
    const float shift = Group::max(whole.max_logit());
    const RowSums<float> sums = whole.exponentiate(shift, lowest);
    const RowResult result = finish_sweep<Group>(row.visit.target, sums, lowest - shift);
    save_for_metrics<Group>(row, shift, result);
    max_average = whole.write(result);
    return result;
  } else {
    // Backwards and then forwards, because what was read last is the likeliest to be in L2.
    const int last = Tiling::last_chunk_of_warp(row.call.batch.classes);
    RunningSums running;
#pragma unroll 1
    for (int number = last; number > 0; --number) {
      RowChunk chunk(row, first + number * Tiling::chunk_size());
      running.raise_max(fmaxf(running.max, chunk.max_logit()));
      running.sums.add(chunk.exponentiate(running.max, lowest));
    }
    RowChunk held(row, first);
    running.raise_max(Group::max(fmaxf(running.max, held.max_logit())));
    running.sums.add(held.exponentiate(running.max, lowest));
    const RowResult result =
        finish_sweep<Group>(row.visit.target, running.sums, lowest - running.max);
    save_for_metrics<Group>(row, running.max, result);
    max_average = held.write(result);
    // Worked out again, since there was no register to keep it in.
    const int end = Tiling::last_chunk_of_warp(opaque(row.call.batch.classes));
#pragma unroll 1
    for (int number = 1; number <= end; ++number) {
      RowChunk chunk(row, first + number * Tiling::chunk_size());
      chunk.exponentiate(running.max, lowest);
      max_average = fmaxf(max_average, chunk.write(result));
    }
    return result;
  }
}

// The same, class by class, with masked classes left out of the average's part of the target. Each
// thread has the classes that it has in a Chunk.
template <typename T, typename Tiling, bool kHasClassInputs>
SOFTTARGET_INLINE RowResult sweep_masked_row(const RowView& row, float& max_average) {
  using Group = typename Tiling::Group;
  const Forward& call = row.call;
  const int classes = call.batch.classes;
  const T* const logits = static_cast<const T*>(call.batch.logits) + row.batch_offset;
  float shift = -FLT_MAX;
#pragma unroll 1
  for (int at = opaque(Group::thread_rank()); at < classes; at += Group::size()) {
    shift = fmaxf(shift, logits[at]);
  }
  shift = Group::max(shift);
  const auto shifted_logit = [&](int at) { return static_cast<float>(logits[at]) - shift; };
  const auto column_at = [&](int at, float shifted) {
    const float* const given = kHasClassInputs ? call.batch.probabilities : nullptr;
    const float label = given ? given[row.batch_offset + at] : at == row.label;
    return Column<float, float>{__expf(shifted), row.visit.reads_table ? row.average[at] : 0,
                                row.constants.floor + row.constants.label_scale * label,
                                kHasClassInputs && call.rule.weight ? call.rule.weight[at] : 1};
  };
  const RowResult result = finish_in_group<Group>(
      row.visit.target, masked_sums<Tiling>(row.visit, classes, shifted_logit, column_at));

  Group::sync();  // other threads have stored NaN in this one's part of the gradient
  auto* const gradients = static_cast<GradientOf<T>*>(call.outputs.gradient);
  max_average = 0;
  if (!result.is_finite) return result;
#pragma unroll 1
  for (int first = opaque(Tiling::first_class()); first < classes; first += Tiling::chunk_size()) {
    Tiling::for_each_class(first, classes, [&](int at) {
      const float shifted = shifted_logit(at);
      const Column<float, float> column = column_at(at, shifted);
      const float average = result.mix(row.visit.average, column);
      max_average = fmaxf(max_average, average);
      if (row.visit.writes_table) row.average[at] = average;
      if (!gradients) return;
      gradients[row.batch_offset + at] =
          result.gradient(target_at(row.visit, shifted), row.scale, column);
    });
  }
  return result;
}

// With `is_chained`, the group of a sample's first row processes all of that sample's rows in order
// (see rule.h). Without it the links are not read, and rows are independent.
template <typename T, typename Tiling, bool kHasClassInputs>
__global__ void __launch_bounds__(Tiling::kMaxBlockSize, Tiling::kMinBlocks)
    dense_rows(const DenseForward call, const Constants constants, const Workspace workspace,
               bool is_chained) {
  using Group = typename Tiling::Group;
  const Batch& batch = call.batch;
  int row = Group::row();
  if (row >= batch.rows) return;
  int64_t sample = batch.samples[row];
  int64_t label = batch.labels ? batch.labels[row] : kNoLabel;
  const float scale = gradient_scale<Group>(call, constants, workspace);
  if (batch.labels && label == call.rule.ignore_index)
    return skip_row<T, Group>(call, workspace, row);
  if (is_chained && is_repeat<Group>(call, workspace, row, sample)) return;

  assert_sample(sample, call.table.samples);
  const DenseTable& table = call.table;
  int32_t visits = visits_of(table, sample), before = last_label(table, sample);
  const bool writes_labels = table.changes && call.rule.action == Action::kRecord;
#pragma unroll 1
  while (true) {
    assert_label(batch, label);
    // Without the barrier the test is hoisted out of the loop, and takes a register.
    const int next = opaque(is_chained) ? next_row<Group>(call, workspace, row, sample) : kNoRow;
    const int64_t start = int64_t{row} * batch.classes;
    const int32_t own_label =
        kHasClassInputs && table.has_labels && batch.probabilities
            ? first_largest<Tiling>(batch.probabilities + start, batch.classes)
            : static_cast<int32_t>(label);
    const Visit visit = plan_visit(call.rule, visits, is_relabelled(before, own_label));
    // A thread rereads only what it wrote itself for the row before, so it needs no fence.
    float* const average = call.table.ema + sample * batch.classes;
    const RowView view = {call, constants, scale, visit, start, average, own_label, row};
    float max_average = 0;
    RowResult result = sweep_row<T, Tiling, kHasClassInputs>(view, max_average);

    // Worked out again, so that the sweeps need no registers for what only the rest reads.
    row = opaque(row);
    sample = batch.samples[row];
    const Visit made =
        plan_visit(call.rule, opaque(visits), is_relabelled(opaque(before), own_label));
    if (!result.is_finite) {
      const int64_t classes = opaque(batch.classes);
      result = sweep_masked_row<T, Tiling, kHasClassInputs>(
          {call, constants, scale, made, row * classes, call.table.ema + sample * classes,
           own_label, row},
          max_average);
    }
    report_visit<Group, kHasClassInputs>(call, workspace, row, own_label, scale, made, result,
                                         max_average);
    if (call.outputs.metrics) {
      write_metrics<T, Group, kHasClassInputs>(call, row, own_label,
                                               saved_summary<Group>(call, row, made, result));
    }
    if (result.is_finite) visits = made.visits_after;
    if (writes_labels && result.is_finite) {
      if (Group::thread_rank() == 0) compare_labels(*table.changes, sample, before, own_label);
      before = own_label;
    }
    if (next == kNoRow) break;
    row = next;
    label = batch.labels ? batch.labels[row] : kNoLabel;
  }
  if (call.rule.action == Action::kRead) return;
  Group::sync();  // every thread has read the count and the label before one overwrites them
  if (Group::thread_rank() != 0) return;
  visits_of(table, sample) = visits;
  if (writes_labels) store_label(table, sample, before);
}

}  // namespace softtarget::cuda
