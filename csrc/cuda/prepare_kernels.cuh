// What runs before a pass of more than kFewRows rows: the links and the mean's divisor, side by
// side. In both kernels the first `link_blocks` blocks link, and any others count.
#pragma once

#include "divisor.cuh"
#include "link_kernel.cuh"

namespace softtarget::cuda {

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

}  // namespace softtarget::cuda
