// The kernels that relate a batch's rows to each other. Before a pass they count the mean's divisor
// and link repeated samples. After it they reduce the loss, and commit a sampled table's updates.
#pragma once

#include "primitives.cuh"

namespace softtarget::cuda {

// ---- Scan ---------------------------------------------------------------------------------------
// Reads the labels or the samples of a range of rows.

// Up to this many rows, each group of a pass scans the batch itself for its links and the mean's
// divisor. That is a few loads for each thread, in place of a launch.
constexpr int kFewRows = 256;

struct RowRange {
  int begin, end;
};

SOFTTARGET_INLINE RowRange rows_of_span(int span, int rows) {
  const int begin = span * kSpanRows;
  return {begin, rows - begin < kSpanRows ? rows : begin + kSpanRows};
}

SOFTTARGET_INLINE bool is_ignored(const Forward& call, int row) {
  return call.batch.labels && call.batch.labels[row] == call.rule.ignore_index;
}

// The group's threads take turns, and call step(row, values[row]) in ascending order. They load in
// batches, so that several loads are in flight.
template <typename Group, typename Step>
SOFTTARGET_INLINE void scan_rows(const int64_t* values, RowRange range, Step step) {
  constexpr int kInFlight = 8;
  const int count = range.end - range.begin, stride = Group::size();
#pragma unroll 1
  for (int first = Group::thread_rank(); first < count; first += kInFlight * stride) {
    int64_t loaded[kInFlight];
#pragma unroll
    for (int i = 0, at = first; i < kInFlight; ++i, at += stride) {
      loaded[i] = at < count ? values[range.begin + at] : 0;
    }
#pragma unroll
    for (int i = 0, at = first; i < kInFlight; ++i, at += stride) {
      if (at < count) step(range.begin + at, loaded[i]);
    }
  }
}

// ---- Count --------------------------------------------------------------------------------------
// The mean's divisor, counted from the labels before the pass. The pass divides the gradient by it,
// so that ignored rows and class weights leave backward nothing to do.
//
// Nothing depends on the count being right: reduce_rows compares it with the sum of the rows'
// shares, and puts any difference in their scales.

// With probability targets the divisor is the row count. Confidences come only from the pass.
__host__ __device__ inline bool counts_divisor(const Forward& call) {
  return call.outputs.reduction == Reduction::kMean && call.batch.rows > 0 && call.batch.labels &&
         !call.rule.weighs_by_confidence;
}

template <typename Group>
SOFTTARGET_INLINE double count_shares(const Forward& call, RowRange range) {
  double sum[1] = {};
  scan_rows<Group>(call.batch.labels, range, [&](int, int64_t label) {
    // The pass asserts on a label out of range.
    if (label == call.rule.ignore_index || label < 0 || label >= call.batch.classes) return;
    sum[0] += call.rule.weight ? call.rule.weight[label] : 1.0f;
  });
  Group::sum(sum);
  return sum[0];
}

// By a whole block.
SOFTTARGET_INLINE void count_span(const Forward& call, const Workspace& workspace, int span) {
  using Group = ThreadGroup<kWarp>;
  const double count = count_shares<Group>(call, rows_of_span(span, call.batch.rows));
  if (Group::thread_rank() == 0) workspace.divisors[span] = count;
}

// By a whole block. The first span's count becomes the batch's.
SOFTTARGET_INLINE void count_across_spans(const Workspace& workspace, int spans) {
  using Group = ThreadGroup<kWarp>;
  double sum[1] = {};
  for (int span = Group::thread_rank(); span < spans; span += Group::size()) {
    sum[0] += workspace.divisors[span];
  }
  Group::sum(sum);
  if (Group::thread_rank() == 0) workspace.divisors[0] = sum[0];
}

// The row count stands in for a count that is 0, not finite, or so far from 1 that its reciprocal
// could make the gradient's terms overflow or underflow.
SOFTTARGET_INLINE double usable_divisor(double count, int rows) {
  return 0x1p-40 <= count && count <= 0x1p40 ? count : rows;
}

// What the pass multiplies the gradient by. Every thread of every group that has a row calls it.
template <typename Group>
SOFTTARGET_INLINE float gradient_scale(const Forward& call, const Constants& constants,
                                       const Workspace& workspace) {
  if (!counts_divisor(call)) return constants.scale;
  const int rows = call.batch.rows;
  double count;
  if (rows <= kFewRows) {
    count = count_shares<Group>(call, {0, rows});  // the same bits in every group
    if (Group::row() == 0 && Group::thread_rank() == 0) workspace.divisors[0] = count;
  } else {
    count = workspace.divisors[0];
  }
  return 1 / static_cast<float>(usable_divisor(count, rows));
}

// What the pass of a mean has divided the gradient by.
SOFTTARGET_INLINE double assumed_divisor(const Forward& call, const Workspace& workspace) {
  const int rows = call.batch.rows;
  return counts_divisor(call) ? usable_divisor(workspace.divisors[0], rows) : rows;
}

// ---- Link ---------------------------------------------------------------------------------------
// Links each row to the next row of its sample (see rule.h). Ignored rows link to nothing, or a
// batch full of padding would be one long serial chain.
//
// A block puts the samples of its own rows in a hash set in shared memory, then looks up the rest
// of its span there. That needs no zeroed global memory. A second launch joins the chains of
// several spans through a hash table. Integer atomics give the same links in any order.

constexpr int kLinkBlockRows = 256;
static_assert(kSpanRows % kLinkBlockRows == 0);

class SampleSet {
 public:
  static constexpr int kBits = 11, kSlots = 1 << kBits;  // sparse, so that a miss is one probe
  static constexpr int kAbsent = -1;

  SOFTTARGET_INLINE void clear(int slot) { keys_[slot] = kEmpty; }

  // The sample's slot. `was_present` is set if another row has it too.
  SOFTTARGET_INLINE int insert(int64_t sample, bool& was_present) {
    const unsigned long long key = sample;
    for (int slot = hash_sample(sample, kBits);; slot = (slot + 1) % kSlots) {
      const unsigned long long held = atomicCAS(&keys_[slot], kEmpty, key);
      was_present = held == key;
      if (held == kEmpty || was_present) return slot;
    }
  }

  SOFTTARGET_INLINE int find(int64_t sample) const {
    for (int slot = hash_sample(sample, kBits);; slot = (slot + 1) % kSlots) {
      if (keys_[slot] == kEmpty) return kAbsent;
      if (keys_[slot] == static_cast<unsigned long long>(sample)) return slot;
    }
  }

 private:
  static constexpr unsigned long long kEmpty = ~0ull;
  unsigned long long keys_[kSlots];
};

// The pass asserts on a negative sample.
SOFTTARGET_INLINE bool is_linkable(const Forward& call, int row, int64_t sample) {
  return !is_ignored(call, row) && sample >= 0;
}

// By a block of at least kLinkBlockRows threads. It also empties its rows' part of the hash table.
SOFTTARGET_INLINE void link_in_span(const Forward& call, const Workspace& workspace) {
  constexpr int kSlots = SampleSet::kSlots;
  __shared__ SampleSet own_samples;
  __shared__ int last_before[kSlots], first_after[kSlots], last_after[kSlots];
  __shared__ int slot_of[kLinkBlockRows];
  const int rows = call.batch.rows, threads = blockDim.x, thread = threadIdx.x;
  const int begin = blockIdx.x * kLinkBlockRows;
  const bool has_row = thread < kLinkBlockRows && thread < rows - begin;
  const int row = has_row ? begin + thread : kNoRow;

  // Loaded first, so that clearing the set hides the latency.
  const int64_t sample = has_row ? call.batch.samples[row] : -1;
  const bool links = has_row && is_linkable(call, row, sample);
  for (int slot = thread; slot < kSlots; slot += threads) {
    own_samples.clear(slot);
    last_before[slot] = last_after[slot] = kNoRow;
    first_after[slot] = rows;
  }
  __syncthreads();

  bool was_present = false;
  const int slot = links ? own_samples.insert(sample, was_present) : SampleSet::kAbsent;
  if (thread < kLinkBlockRows) slot_of[thread] = slot;
  const bool block_has_repeats = __syncthreads_or(was_present);

  const RowRange span = rows_of_span(begin / kSpanRows, rows);
  scan_rows<ThreadGroup<kWarp>>(call.batch.samples, span, [&](int other, int64_t its_sample) {
    if (its_sample < 0 || (other >= begin && other - begin < kLinkBlockRows)) return;
    const int found = own_samples.find(its_sample);
    if (found == SampleSet::kAbsent || is_ignored(call, other)) return;
    if (other < begin) {
      atomicMax(&last_before[found], other);
    } else {
      atomicMin(&first_after[found], other);
      atomicMax(&last_after[found], other);
    }
  });
  __syncthreads();

  if (!has_row) return;
  bool has_earlier = links && last_before[slot] != kNoRow;
  int next = links ? first_after[slot] : rows;
  int last = links && last_after[slot] != kNoRow ? last_after[slot] : row;
  if (links && block_has_repeats) {
    for (int other = 0; other < kLinkBlockRows; ++other) {
      if (slot_of[other] != slot) continue;
      if (other < thread) has_earlier = true;
      if (other > thread && begin + other < next) next = begin + other;
      if (begin + other > last) last = begin + other;
    }
  }
  workspace.is_repeat[row] = has_earlier;
  workspace.next[row] = next < rows ? next : kNoRow;
  if (rows <= kSpanRows) return;
  workspace.last_in_span[row] = last;
  for (int i = 0; i < kSlotsPerRow; ++i) workspace.first_rows[int64_t{rows} * i + row] = kNoRow;
}

// The slot of the row's sample in the hash table, or null if the row has just taken an empty one. A
// slot holds a row, whose sample is its key. Its row may change, but never its key.
SOFTTARGET_INLINE int32_t* find_or_insert(const Batch& batch, int32_t* first_rows, int row) {
  const int64_t sample = batch.samples[row];
  const uint32_t slots = static_cast<uint32_t>(batch.rows) * kSlotsPerRow;
  uint32_t slot = uint64_t{hash_sample(sample, 32)} * slots >> 32;
  for (;; slot = slot + 1 < slots ? slot + 1 : 0) {
    const int32_t held = atomicCAS(&first_rows[slot], kNoRow, row);
    if (held == kNoRow) return nullptr;
    if (batch.samples[held] == sample) return &first_rows[slot];
  }
}

// By a thread for each row. A sample's first row in each span inserts that span's chain into the
// sample's sorted list: a link keeps the lower of two rows, and the higher moves on to the end of
// the lower's chain. Each chain is always held by one link or one thread, and links point only
// forwards, so any order of steps gives the same list. A thread takes at most a step for each span,
// and reads what others write only through atomics, so it needs no fence.
SOFTTARGET_INLINE void link_across_spans(const Forward& call, const Workspace& workspace) {
  int row = blockIdx.x * kLinkBlockRows + threadIdx.x;
  if (row >= call.batch.rows) return;
  // No other thread marks this row as a repeat before this one has inserted it.
  if (workspace.is_repeat[row] || !is_linkable(call, row, call.batch.samples[row])) return;
  int32_t* link = find_or_insert(call.batch, workspace.first_rows, row);
  while (link) {
    // As an unsigned number, kNoRow is higher than any row.
    const int held = atomicMin(reinterpret_cast<unsigned*>(link), static_cast<unsigned>(row));
    if (held == kNoRow) return;
    link = &workspace.next[workspace.last_in_span[held < row ? held : row]];
    if (held > row) row = held;
    atomicExch(&workspace.is_repeat[row], 1);
  }
}

// The links as a group of the pass reads them. A batch of few rows has none, and is scanned.

template <typename Group>
SOFTTARGET_INLINE int find_first_row(const Forward& call, int64_t sample, RowRange range) {
  int first = INT32_MAX;
  scan_rows<Group>(call.batch.samples, range, [&](int row, int64_t its_sample) {
    if (its_sample == sample && row < first && !is_ignored(call, row)) first = row;
  });
  first = Group::min(first);
  return first == INT32_MAX ? kNoRow : first;
}

template <typename Group>
SOFTTARGET_INLINE bool is_repeat(const Forward& call, const Workspace& workspace, int row,
                                 int64_t sample) {
  if (call.batch.rows > kFewRows) return workspace.is_repeat[row];
  return find_first_row<Group>(call, sample, {0, row}) != kNoRow;
}

template <typename Group>
SOFTTARGET_INLINE int next_row(const Forward& call, const Workspace& workspace, int row,
                               int64_t sample) {
  if (call.batch.rows > kFewRows) return workspace.next[row];
  return find_first_row<Group>(call, sample, {row + 1, call.batch.rows});
}

// ---- Prepare ------------------------------------------------------------------------------------
// What runs before a pass of more than kFewRows rows: the links and the mean's divisor, side by
// side. In both kernels the first `link_blocks` blocks link, and any others count.

__global__ void __launch_bounds__(kMaxThreads, 1)
    prepare_spans(const Forward call, const Workspace workspace, int link_blocks) {
  const int block = blockIdx.x;
  if (block < link_blocks) return link_in_span(call, workspace);
  count_span(call, workspace, block - link_blocks);
}

// Only for a batch of several spans.
__global__ void __launch_bounds__(kLinkBlockRows)
    join_spans(const Forward call, const Workspace workspace, int link_blocks, int spans) {
  const int block = blockIdx.x;
  if (block < link_blocks) return link_across_spans(call, workspace);
  count_across_spans(workspace, spans);
}

// ---- Reduce -------------------------------------------------------------------------------------
// The loss's reduction over rows, in a fixed order. Floating-point atomics would have none.

// Publishes this block's sums. In the last block to do so it returns true, and replaces them with
// the sums of all spans. The pass has zeroed the counter.
SOFTTARGET_INLINE bool sum_across_spans(const Workspace& workspace, int spans, double (&sums)[2]) {
  using Group = ThreadGroup<kWarp>;
  bool is_last = false;
  if (Group::thread_rank() == 0) {
    for (int i = 0; i < 2; ++i) workspace.span_sums[2 * blockIdx.x + i] = sums[i];
    __threadfence();  // a block that sees this one counted also sees its sums
    is_last = atomicAdd(workspace.finished_spans, 1u) == spans - 1u;
    __threadfence();  // and reads them only after the count
  }
  if (!__syncthreads_or(is_last)) return false;
  sums[0] = sums[1] = 0;
  for (int span = Group::thread_rank(); span < spans; span += Group::size()) {
    // From L2, since a multiprocessor's L1 does not see what the others write.
    for (int i = 0; i < 2; ++i) sums[i] += __ldcg(&workspace.span_sums[2 * span + i]);
  }
  Group::sum(sums);
  return true;
}

// A block for each span.
__global__ void __launch_bounds__(kMaxThreads)
    reduce_rows(const Forward call, const Workspace workspace, int spans) {
  using Group = ThreadGroup<kWarp>;
  const Outputs& outputs = call.outputs;
  const bool is_mean = outputs.reduction == Reduction::kMean;
  const double assumed = assumed_divisor(call, workspace);
  const RowRange span = rows_of_span(blockIdx.x, call.batch.rows);
  double sums[2] = {};
#pragma unroll 8
  for (int row = span.begin + Group::thread_rank(); row < span.end; row += Group::size()) {
    sums[0] += workspace.losses[row];
    sums[1] += workspace.shares[row];
  }
  Group::sum(sums);
  if (spans > 1 && !sum_across_spans(workspace, spans, sums)) return;

  const double total = sums[0], divisor = is_mean ? sums[1] : 1;
  if (Group::thread_rank() == 0) {
    store_value(outputs.loss, outputs.loss_dtype, 0, static_cast<float>(total / divisor));
  }
  // The two divisors may have been summed in different orders, which the rounding hides.
  const float correction = static_cast<float>(assumed / divisor);
  if (!is_mean || correction == 1) return;
  for (int row = Group::thread_rank(); row < call.batch.rows; row += Group::size()) {
    outputs.factors[row] = weighted(outputs.factors[row], correction);
  }
}

// ---- Commit -------------------------------------------------------------------------------------
// Writes each sample's first update to a sampled table, with no sort.
//
// The rows of a sample elect their first by an atomic minimum on its visit count. Their keys are
// negative, so any key replaces a count, and the lowest row's key stays. That row then replaces it
// with the new count.

// The threads that copy one row's draws.
constexpr int kCommitLanes = 8, kOneBlockCommitLanes = kMaxThreads / kFewRows;

SOFTTARGET_INLINE int32_t election_key(int row) { return INT32_MIN + row; }

// The row's label, or kNoLabel if it has none or the table's labels are not to be written.
SOFTTARGET_INLINE int32_t checked_label(const Commit& call, int row) {
  return call.updates.labels && call.table.check.changes ? call.updates.labels[row] : kNoLabel;
}

SOFTTARGET_INLINE void enter_election(const Commit& call, int row) {
  if (row >= call.rows || call.updates.visits[row] == 0) return;
  const int64_t sample = call.samples[row];
  atomicMin(&call.table.visits[sample], election_key(row));
  // The table's label and the rows' labels form one chain, in whatever order the rows run. Unless
  // all of them are equal, two neighbours in it differ.
  const LabelCheck& check = call.table.check;
  if (const int32_t label = checked_label(call, row); label != kNoLabel) {
    compare_labels(*check.changes, sample, atomicExch(&check.labels[sample], label), label);
  }
}

template <typename Group>
SOFTTARGET_INLINE void write_if_elected(const Commit& call) {
  const int row = Group::row(), rank = Group::thread_rank(), draws = call.table.draws;
  if (row >= call.rows) return;
  const int32_t visits = call.updates.visits[row];
  if (visits == 0) return;
  const int64_t sample = call.samples[row];
  const int32_t key = election_key(row);
  const bool is_elected = rank == 0 && atomicCAS(&call.table.visits[sample], key, visits) == key;
  if (!Group::any(is_elected)) return;
  for (int draw = rank; draw < draws; draw += Group::size()) {
    call.table.drawn[sample * draws + draw] = call.updates.drawn[int64_t{row} * draws + draw];
  }
  const int32_t label = checked_label(call, row);
  if (rank == 0 && label != kNoLabel) call.table.check.labels[sample] = label;
}

// One thread to a row.
__global__ void __launch_bounds__(kSmallBlock) elect_rows(const Commit call) {
  enter_election(call, blockIdx.x * blockDim.x + threadIdx.x);
}

__global__ void __launch_bounds__(kSmallBlock) write_updates(const Commit call) {
  write_if_elected<ThreadGroup<kCommitLanes>>(call);
}

// Both steps in one block, for at most kFewRows rows.
__global__ void __launch_bounds__(kMaxThreads) commit_few_rows(const Commit call) {
  using Group = ThreadGroup<kOneBlockCommitLanes>;
  if (Group::thread_rank() == 0) enter_election(call, Group::row());
  __syncthreads();  // every row has entered its election and exchanged its label
  write_if_elected<Group>(call);
}

}  // namespace softtarget::cuda
