// Writes each sample's first update to a sampled table, in two launches and with no sort.
//
// Rows claim their sample by an atomic minimum on its visit count. Claims are negative, so any
// claim replaces a count, and the lowest row's claim stays. That row then replaces it with the new
// count.
#pragma once

#include "../label_check.h"
#include "thread_group.cuh"

namespace softtarget::cuda {

constexpr int kCommitLanes = 8;  // threads that copy one row's draws

SOFTTARGET_INLINE int32_t claim_of(int row) { return INT32_MIN + row; }

// The row's label, or kNoLabel if it has none or labels are not checked.
SOFTTARGET_INLINE int32_t checked_label(const Commit& call, int row) {
  return call.updates.labels && call.table.check.labels ? call.updates.labels[row] : kNoLabel;
}

// One thread to a row.
__global__ void __launch_bounds__(kSmallBlock) claim_samples(const Commit call) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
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

__global__ void __launch_bounds__(kSmallBlock) write_updates(const Commit call) {
  using Group = ThreadGroup<kCommitLanes>;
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

}  // namespace softtarget::cuda
