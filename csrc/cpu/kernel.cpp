// The CPU kernels: the two passes, and the small ones that write the loss, scale the gradient and
// transpose. This file is compiled once per instruction set, as SOFTTARGET_KERNEL.
#include "dense_pass.h"
#include "sampled_pass.h"

namespace softtarget::cpu {
namespace {

void write_loss(const Forward& call, const RowState* rows, RowTotals totals,
                double expected_divisor) {
  const Outputs& outputs = call.outputs;
  const int count = call.batch.rows;
  with_type(outputs.loss_dtype, [&](auto type) {
    auto* const loss = static_cast<decltype(type)*>(outputs.loss);
    if (outputs.reduction == Reduction::kNone) {
      for (int row = 0; row < count; ++row) store(loss + row, broadcast(rows[row].loss), 1);
      return;
    }
    const bool is_mean = outputs.reduction == Reduction::kMean;
    if (is_mean && totals.shares != expected_divisor) {
      const float correction = static_cast<float>(expected_divisor / totals.shares);
      for (int row = 0; row < count; ++row) {
        outputs.factors[row] = weighted(outputs.factors[row], correction);
      }
    }
    const double total = is_mean ? totals.loss / totals.shares : totals.loss;
    store(loss, broadcast(static_cast<float>(total)), 1);
  });
}

float factor_of(const Backward& call, int row) {
  float upstream = 0;
  with_type(call.upstream_dtype, [&](auto type) {
    const auto* const values = static_cast<const decltype(type)*>(call.upstream);
    upstream = load(values + (call.upstream_is_per_row ? row : 0), 1)[0];
  });
  return weighted(call.scale[row], upstream);
}

// An ignored row has neither scale nor mass, and forward has filled it with zeros.
bool is_ignored(const Backward& call, int row) {
  return call.scale[row] == 0 && call.scale[call.rows + row] == 0;
}

bool needs_scaling(const Backward& call) {
  if (call.result != call.gradient) return true;
  float scale_of_one = NAN;  // one that is known to give a factor of 1
  for (int row = 0; row < call.rows; ++row) {
    if (call.scale[row] == scale_of_one || is_ignored(call, row)) continue;
    if (factor_of(call, row) != 1) return true;
    if (!call.upstream_is_per_row) scale_of_one = call.scale[row];
  }
  return false;
}

void scale_rows(const Backward& call, int begin, int end) {
  [[maybe_unused]] const FlushSubnormals flush;
  for (int row = begin; row < end; ++row) {
    const float factor = factor_of(call, row);
    if (call.result == call.gradient && (factor == 1 || is_ignored(call, row))) continue;
    with_type(call.dtype, [&](auto type) {
      using T = decltype(type);
      const int64_t offset = int64_t{row} * call.row_stride;
      const auto* const from = static_cast<const GradientOf<T>*>(call.gradient) + offset;
      T* const to = static_cast<T*>(call.result) + offset;
      for_each_vector(0, call.classes, [=](int at, int count) {
        store(to + at, factor * load(from + at, count), count);
      });
    });
  }
}

__attribute__((flatten)) void transpose(const Transposition& call, int matrix, int begin, int end) {
  const int rows = call.rows, columns = call.columns;
  with_type(call.dtype, [&](auto type) {
    const int64_t start = int64_t{matrix} * rows * columns;
    const auto* const from = static_cast<const decltype(type)*>(call.from) + start;
    auto* const to = static_cast<decltype(type)*>(call.to) + start;
    const bool is_tall = rows > columns;
    for (int along = begin; along < end; along += kLanes) {
      for (int across = 0; across < (is_tall ? columns : rows); across += kLanes) {
        const int64_t top = is_tall ? along : across, left = is_tall ? across : along;
        const int height = smaller(rows - top, int64_t{kLanes});
        const int width = smaller(columns - left, int64_t{kLanes});
        transpose_square(
            [=](int row) {
              return row < height ? load(from + (top + row) * columns + left, width) : Floats{};
            },
            [=](int column, Floats values) {
              if (column < width) store(to + (left + column) * rows + top, values, height);
            });
      }
    }
  });
}

}  // namespace

const Kernel SOFTTARGET_KERNEL = {dense_rows,    short_rows, sampled_rows, write_loss,
                                  needs_scaling, scale_rows, transpose};

}  // namespace softtarget::cpu
