// What the dense and the sampled pass both do with a row.
#pragma once

#include <cassert>

#include "primitives.cuh"

#ifdef NDEBUG
#error "NDEBUG would remove the assertions that report a label, index or draw out of range"
#endif

namespace softtarget::cuda {

// ---- Tiling -------------------------------------------------------------------------------------
// Which classes of a row each thread of a group holds.

// A kernel's configuration for a range of row lengths. kMinBlocks is the second argument of
// __launch_bounds__, which caps a thread's registers.
template <int kLaneCount, int kClassesPerThread, int kThreads, int kBlocks, bool kFits = true>
struct TileConfig {
  static constexpr int kLanes = kLaneCount, kPerThread = kClassesPerThread;
  static constexpr int kMaxGroupSize = kThreads, kMinBlocks = kBlocks;
  static constexpr bool kIsOneChunk = kFits, kIsStaged = false;
  static constexpr int kMaxClasses = kMaxGroupSize * kPerThread;
};

// 16-bit logits wait in shared memory: see StagedLogits.
template <typename Config>
struct Staged : Config {
  static constexpr bool kIsStaged = true;
};

// "Option" configs serve class weights and probability targets, which need more registers.
// clang-format off
//                                   lanes  classes a thread  group  blocks
using ShortRows =         TileConfig<8,     16,               8,     5>;         // to 128 classes
using ShortOptionRows =   TileConfig<8,     16,               8,     4>;
using WarpRows =          TileConfig<kWarp, 16,               32,    5>;         // to 512
using BlockRows =         TileConfig<kWarp, 32,               512,   1>;         // to 16,384
using BlockOptionRows =   TileConfig<kWarp, 16,               512,   1>;         // to 8,192
using StagedRows = Staged<TileConfig<kWarp, 32,               704,   1>>;        // to 22,528
using LongRows =          TileConfig<kWarp, 32,               512,   1, false>;  // any length
using LongOptionRows =    TileConfig<kWarp, 16,               512,   1, false>;
using SampledRows =       TileConfig<kWarp, 16,               384,   2, false>;  // any length
using SampledOptionRows = TileConfig<kWarp, 8,                384,   2, false>;
// clang-format on

// The sampled kernel has a thread for this many bytes of a row's logits. With fewer, the work that
// each thread does once a row would outweigh the sweeps.
constexpr int kSampledBytesPerThread = 256;
// The most logits that it keeps in shared memory. Two blocks then fit on an H100's multiprocessor,
// so that one computes while the other waits for memory.
constexpr int kMaxWindowBytes = 104 * 1024;

inline int divide_up(int count, int size) { return (count + size - 1) / size; }
inline int round_up(int count, int size) { return divide_up(count, size) * size; }

// A group processes a row in chunks of kPerThread classes a thread. Each warp, or part of one, has
// a contiguous range of the chunk, in which consecutive threads hold consecutive packs of kWidth
// classes. So accesses coalesce, and a thread's packs lie at constant offsets, which need no
// registers.
template <typename Config, int kPackWidth>
struct Tiling : Config {
  using Group = ThreadGroup<Config::kLanes>;
  static constexpr int kWidth = kPackWidth;
  static constexpr int kPacks = Config::kPerThread / kWidth;
  static constexpr int kMaxBlockSize =
      Config::kMaxGroupSize > kWarp ? Config::kMaxGroupSize : kSmallBlock;

  SOFTTARGET_INLINE static int chunk_size() { return Group::size() * Config::kPerThread; }

  // A thread's first class in the first chunk.
  SOFTTARGET_INLINE static int first_class(unsigned rank = Group::thread_rank()) {
    const int warp = rank / Config::kLanes, lane = rank % Config::kLanes;
    return warp * Config::kLanes * Config::kPerThread + lane * kWidth;
  }

  // The last chunk in which this thread's warp has a class, in a row of more than one chunk.
  SOFTTARGET_INLINE static int last_chunk_of_warp(int classes) {
    const int warp_first = first_class(Group::thread_rank() / Config::kLanes * Config::kLanes);
    return (classes - 1 - warp_first) / chunk_size();
  }

  // The `item`th of a thread's classes, counting on through the chunks.
  SOFTTARGET_INLINE static int class_of(int rank, unsigned item) {
    const int chunk = item / Config::kPerThread, pack = item % Config::kPerThread / kWidth;
    return first_class(rank) + chunk * chunk_size() + pack * Config::kLanes * kWidth +
           item % kWidth;
  }

  // The rank of the thread that holds a class.
  SOFTTARGET_INLINE static int thread_of(unsigned at) {
    const int warp = at % chunk_size() / (Config::kLanes * Config::kPerThread);
    return warp * Config::kLanes + at / kWidth % Config::kLanes;
  }

  // Calls step(class) for a thread's classes of the chunk in which its first is `first`. It is a
  // loop, for paths that are seldom taken and must need few registers.
  template <typename Step>
  SOFTTARGET_INLINE static void for_each_class(int first, int classes, Step step) {
#pragma unroll 1
    for (unsigned item = 0; item < Config::kPerThread; ++item) {
      const int at = first + item / kWidth * Config::kLanes * kWidth + item % kWidth;
      if (at < classes) step(at);
    }
  }

  // Calls step(pack, its offset from the thread's first class).
  template <typename Step>
  SOFTTARGET_INLINE static void for_each_pack(Step step) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) step(pack, pack * Config::kLanes * kWidth);
  }
};

// ---- Assertions ---------------------------------------------------------------------------------
// Device-side assertions on the values that index memory. The host cannot check them without
// synchronising. A thread that fails one stops there, so each comes before that thread's access.

SOFTTARGET_INLINE void assert_sample(int64_t sample, int64_t samples) {
  const bool index_is_in_range = 0 <= sample && sample < samples;
  assert(index_is_in_range && "SoftTarget: index must be in [0, num_samples)");
}

SOFTTARGET_INLINE void assert_label(const Batch& batch, int64_t label) {
  const bool target_is_in_range = !batch.labels || (0 <= label && label < batch.classes);
  assert(target_is_in_range && "SoftTarget: target must be in [0, num_classes) or ignore_index");
}

// The next two are made in the middle of a kernel. The compiler assumes that a failed assertion
// returns, and would spill registers around it. The trap is never reached, but tells it otherwise.

SOFTTARGET_INLINE void assert_visits(int32_t visits) {
  assert(visits >= 0 && "SoftTarget: the table is damaged: visits must not be negative");
  if (visits < 0) __trap();
}

SOFTTARGET_INLINE void assert_draw(int32_t drawn, int classes) {
  const bool draw_is_in_range = 0 <= drawn && drawn < classes;
  assert(draw_is_in_range && "SoftTarget: the table is damaged: draws must be in [0, num_classes)");
  if (!draw_is_in_range) __trap();
}

// ---- Sums ---------------------------------------------------------------------------------------
// The sums of rule.h, across a row's chunks and across its thread group.

// The online softmax: a row's sums, over logits shifted by the largest seen so far.
struct RunningSums {
  RowSums<float> sums = {};
  float max = -FLT_MAX;  // not -inf, or a chunk of masked classes would give -inf - -inf

  SOFTTARGET_INLINE void raise_max(float to) {
    const float change = max - to, decay = __expf(change);
    sums.exp *= decay;
    sums.fixed_dot += weighted(sums.fixed_mass, change);
    sums.live_mass *= decay;
    sums.live_dot = weighted(decay, sums.live_dot) + weighted(sums.live_mass, change);
    max = to;
  }
};

template <typename Group>
SOFTTARGET_INLINE RowResult finish_in_group(const Mix& target, const RowSums<float>& own) {
  float all[] = {own.exp, own.fixed_mass, own.fixed_dot, own.live_mass, own.live_dot};
  Group::sum(all);
  return finish_row(target, {all[0], all[1], all[2], all[3], all[4]});
}

// This thread's sums of a row in which a masked class has mass. The sweeps cannot leave one out,
// since they know the row's largest logit only at their end. shifted_logit(at) and column(at, that)
// give each class. A sum for each chunk keeps small terms from rounding away.
template <typename Tiling, typename ShiftedLogit, typename ColumnAt>
SOFTTARGET_INLINE RowSums<float> masked_sums(const Visit& visit, int classes,
                                             ShiftedLogit shifted_logit, ColumnAt column) {
  RowSums<float> sums = {};
#pragma unroll 1
  for (int first = opaque(Tiling::first_class()); first < classes; first += Tiling::chunk_size()) {
    RowSums<float> chunk = {};
    Tiling::for_each_class(first, classes, [&](int at) {
      const float shifted = shifted_logit(at);
      chunk.add(target_at(visit, shifted), column(at, shifted), shifted);
    });
    sums.add(chunk);
  }
  return sums;
}

// ---- Argmax -------------------------------------------------------------------------------------
// The label that the label check remembers of a probability target: its first largest class.

class ArgMax {
 public:
  SOFTTARGET_INLINE void add(float probability, int at) {
    if (probability > max_ || (probability == max_ && at < at_)) max_ = probability, at_ = at;
  }

  template <typename Group>
  SOFTTARGET_INLINE int reduce() const {
    return Group::min(Group::max(max_) == max_ ? at_ : INT32_MAX);
  }

 private:
  float max_ = -FLT_MAX;
  int at_ = 0;
};

// ---- Outputs ------------------------------------------------------------------------------------
// What a pass writes for each row, for reduce_rows and for backward.

SOFTTARGET_INLINE void report_row(const Forward& call, const Workspace& workspace, int row,
                                  float loss, float share, float scale, float mass) {
  const Outputs& outputs = call.outputs;
  if (threadIdx.x != 0 || !outputs.factors) return;
  if (outputs.reduction == Reduction::kNone) {
    store_value(outputs.loss, outputs.loss_dtype, row, loss);
  }
  if (row == 0) *workspace.finished_spans = 0;
  workspace.losses[row] = loss;
  workspace.shares[row] = share;
  outputs.factors[row] = scale;
  outputs.factors[call.batch.rows + row] = mass;
}

// Reports a row that is not ignored. `scale` is what its gradient was multiplied by, and
// `max_average` is this thread's largest average.
template <typename Group, bool kHasClassInputs>
SOFTTARGET_INLINE void report_visit(const Forward& call, const Workspace& workspace, int row,
                                    int label, float scale, const Visit& visit,
                                    const RowResult& result, float max_average) {
  const Rule& rule = call.rule;
  const bool is_weighted = rule.weighs_by_confidence && visit.has_average && result.is_finite;
  const float confidence = is_weighted ? Group::max(max_average) : 1;
  const float share = kHasClassInputs && call.batch.labels && rule.weight ? rule.weight[label] : 1;
  report_row(call, workspace, row, confidence * result.loss(), confidence * share, confidence,
             scale * result.mass);
}

// It reads the logits, and the group has finished with them when it returns. So it may come right
// before a gradient is written over them.
template <typename T, typename Group, bool kHasClassInputs>
SOFTTARGET_INLINE void write_metrics(const Forward& call, int row, int label,
                                     const RowSummary& summary) {
  const Batch& batch = call.batch;
  const T* const logits = static_cast<const T*>(batch.logits) + int64_t{row} * batch.row_stride;
  const int rank = opaque(Group::thread_rank());
  MetricSums<float> sums = {};
  if constexpr (kHasClassInputs) {
    ArgMax argmax;
#pragma unroll 1
    for (int at = rank; at < batch.classes; at += Group::size()) {
      const float* const given = batch.probabilities;
      const float probability = given ? given[int64_t{row} * batch.classes + at] : at == label;
      const float shifted = static_cast<float>(logits[at]) - summary.largest;
      sums.add(__expf(shifted), probability, shifted);
      argmax.add(probability, at);
    }
    label = argmax.reduce<Group>();
    // One at a time, since each count of values has static shared memory of its own.
    sums = {Group::sum(sums.exp_dot), Group::sum(sums.target_mass), Group::sum(sums.target_dot)};
  }
  const float label_logit = logits[label];
  if constexpr (!kHasClassInputs) sums = {summary.live_dot, 1, label_logit - summary.largest};

  const Rivals rivals = rivals_of(summary, label, label_logit, batch.classes);
  bool is_outranked = !rivals.may_be_correct;
#pragma unroll 4
  for (int at = rank; at < rivals.count; at += Group::size()) {
    is_outranked |= outranks(static_cast<float>(logits[at]), at < label, label_logit);
  }
  is_outranked = Group::any(is_outranked);
  Group::sync();
  if (rank == 0) store_metrics(call, row, summary, sums, !is_outranked);
}

// Reports an ignored row, and zeroes its gradient. Backward knows it by its scale and mass of 0.
template <typename T, typename Group>
SOFTTARGET_INLINE void skip_row(const Forward& call, const Workspace& workspace, int row) {
  report_row(call, workspace, row, 0, 0, 0, 0);
  if (call.outputs.metrics && Group::thread_rank() == 0) clear_metrics(call, row);
  if (!call.outputs.gradient) return;
  constexpr int kWidth = kGradientPack<T>;
  auto* const gradient =
      static_cast<GradientOf<T>*>(call.outputs.gradient) + int64_t{row} * call.batch.row_stride;
  const PeeledRange range = peel<kWidth>(gradient, call.batch.classes);
  range.for_each_scalar<Group>([&](int at) { gradient[at] = 0.0f; });
  range.for_each_pack<Group, kWidth>(
      [&](int at) { store_pack(gradient + at, filled_pack<kWidth, GradientOf<T>>(0.0f)); });
}

}  // namespace softtarget::cuda
