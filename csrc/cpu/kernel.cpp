// The CPU kernels. This file is compiled once per instruction set, as SOFTTARGET_KERNEL.
#include "kernel.h"

#include "dense_rows.h"
#include "sampled_rows.h"
#include "scale_rows.h"
#include "short_rows.h"
#include "transpose.h"

namespace softtarget::cpu {

const Kernel SOFTTARGET_KERNEL = {dense_rows,    short_rows, sampled_rows, write_loss,
                                  needs_scaling, scale_rows, transpose};

}  // namespace softtarget::cpu
