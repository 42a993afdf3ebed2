// Writes each sample's first update to a sampled table, with no sort.
//
// Rows claim their sample by an atomic minimum on its visit count. Claims are negative, so any
// claim replaces a count, and the lowest row's claim stays. That row then replaces it with the new
// count.
#pragma once

#include "../label_check.h"
#include "row_scan.cuh"

namespace softtarget::cuda {

// The threads that copy one row's draws.
constexpr int kCommitLanes = 8, kOneBlockCommitLanes = kMaxThreads / kFewRows;

SOFTTARGET_INLINE int32_t claim_of(int row) { return INT32_MIN + row; }

// The row's label, or kNoLabel if it has none or labels are not checked.
SOFTTARGET_INLINE int32_t checked_label(const Commit& call, int row) {
  return call.updates.labels && call.table.check.labels ? call.updates.labels[row] : kNoLabel;
}

SOFTTARGET_INLINE void claim_sample(const Commit& call, int row) {
  if (row >= call.rows || call.updates.visits[row] == 0) return;
  const int64_t sample = call.samples[row];
  atomicMin(&call.table.visits[sample], claim_of(row));
  // The table's label and the rows' labels form one chain, in whatever order the rows run. Unless
  // all of them are equal, two neighbours in it differ.
  const LabelCheck& check = call.table.check;
  if (const int32_t label = checked_label(call, row); label != kNoLabel) {
    compare_labels(check, sample, atomicExch(&check.labels[sample], label), label);
  }
}

template <typename Group>
SOFTTARGET_INLINE void write_if_claimed(const Commit& call) {
  const int row = Group::row(), rank = Group::thread_rank(), draws = call.table.draws;
  if (row >= call.rows) return;
  const int32_t visits = call.updates.visits[row];
  if (visits == 0) return;
  const int64_t sample = call.samples[row];
  const int32_t claim = claim_of(row);
  const bool has_claim = rank == 0 && atomicCAS(&call.table.visits[sample], claim, visits) == claim;
  if (!Group::any(has_claim)) return;
  for (int draw = rank; draw < draws; draw += Group::size()) {
    call.table.drawn[sample * draws + draw] = call.updates.drawn[int64_t{row} * draws + draw];
  }
  const int32_t label = checked_label(call, row);
  if (rank == 0 && label != kNoLabel) call.table.check.labels[sample] = label;
}

// One thread to a row.
__global__ void __launch_bounds__(kSmallBlock) claim_samples(const Commit call) {
  claim_sample(call, blockIdx.x * blockDim.x + threadIdx.x);
}

__global__ void __launch_bounds__(kSmallBlock) write_updates(const Commit call) {
  write_if_claimed<ThreadGroup<kCommitLanes>>(call);
}

// Both steps in one block, for at most kFewRows rows.
__global__ void __launch_bounds__(kMaxThreads) commit_few_rows(const Commit call) {
  using Group = ThreadGroup<kOneBlockCommitLanes>;
  if (Group::thread_rank() == 0) claim_sample(call, Group::row());
  __syncthreads();  // every row has claimed its sample and exchanged its label
  write_if_claimed<Group>(call);
}

}  // namespace softtarget::cuda
