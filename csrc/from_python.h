// Reads the structs of operands.h from the named tuples of softtarget_ext/_operands.py.
#pragma once

#include "operands.h"
#include "tensor_view.h"

namespace softtarget::from_python {

template <typename T>
T* address(const TensorView& view) {
  return reinterpret_cast<T*>(static_cast<char*>(view.data) + view.byte_offset);
}

// Null for None.
template <typename T>
T* address(py::handle tensor) {
  return tensor.is_none() ? nullptr : address<T>(view_of(tensor));
}

inline DType dtype(const TensorView& view) {
  if (view.type == kFloat32) return DType::kFloat32;
  return view.type == kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
}

inline int row_stride(const TensorView& matrix) {
  const int64_t stride =
      matrix.shape[0] > 1 && matrix.strides ? matrix.strides[0] : matrix.shape[1];
  if (stride > INT32_MAX) throw py::value_error("the row stride must be less than 2**31");
  return static_cast<int>(stride);
}

inline bool equals(py::handle text, const char* other) {
  return PyUnicode_CompareWithASCIIString(text.ptr(), other) == 0;
}

inline Batch batch(py::handle from) {
  const TensorView logits = view_of(SOFTTARGET_FIELD(from, logits));
  Batch to = {};
  to.logits = address<void>(logits);
  if (const py::object given = SOFTTARGET_FIELD(from, target); !given.is_none()) {
    const TensorView target = view_of(given);
    if (target.dimensions == 2) to.probabilities = address<float>(target);
    if (target.dimensions == 1) to.labels = address<int64_t>(target);
  }
  to.samples = address<int64_t>(SOFTTARGET_FIELD(from, samples));
  to.rows = static_cast<int>(logits.shape[0]);
  to.classes = static_cast<int>(logits.shape[1]);
  to.dtype = dtype(logits);
  to.row_stride = row_stride(logits);
  return to;
}

inline Rule rule(const float* rates, const float* weight, py::handle options, Action action) {
  Rule to = {};
  to.rates = rates;
  to.weight = weight;
  to.burn_in = SOFTTARGET_FIELD(options, burn_in).cast<int>();
  to.update_every = SOFTTARGET_FIELD(options, update_every).cast<int>();
  to.ignore_index = SOFTTARGET_FIELD(options, ignore_index).cast<int64_t>();
  to.label_smoothing = SOFTTARGET_FIELD(options, label_smoothing).cast<float>();
  to.starts_at_label = equals(SOFTTARGET_FIELD(options, init), "label");
  to.lagged = SOFTTARGET_FIELD(options, lagged).cast<bool>();
  to.weighs_by_confidence = SOFTTARGET_FIELD(options, weighs_by_confidence).cast<bool>();
  to.action = action;
  return to;
}

inline Reduction reduction(py::handle options) {
  const py::object name = SOFTTARGET_FIELD(options, reduction);
  if (equals(name, "mean")) return Reduction::kMean;
  return equals(name, "sum") ? Reduction::kSum : Reduction::kNone;
}

inline Outputs outputs(py::handle from, py::handle options) {
  Outputs to = {};
  if (from.is_none()) return to;
  const TensorView loss = view_of(SOFTTARGET_FIELD(from, loss));
  to.loss = address<void>(loss);
  to.gradient = address<void>(SOFTTARGET_FIELD(from, gradient));
  to.factors = address<float>(SOFTTARGET_FIELD(from, factors));
  to.loss_dtype = dtype(loss);
  to.reduction = reduction(options);
  return to;
}

inline Forward forward(py::handle given_batch, py::handle given_rule, bool record,
                       py::handle given_outputs) {
  const py::object options = SOFTTARGET_FIELD(given_rule, options);
  const Action action = SOFTTARGET_FIELD(given_batch, target).is_none() ? Action::kObserve
                        : record                                        ? Action::kRecord
                                                                        : Action::kRead;
  const float* const rates = address<float>(SOFTTARGET_FIELD(given_rule, rates));
  const float* const weight = address<float>(SOFTTARGET_FIELD(given_rule, weight));
  return {batch(given_batch), rule(rates, weight, options, action),
          outputs(given_outputs, options)};
}

inline LabelCheck label_check(py::handle table) {
  return {address<int32_t>(SOFTTARGET_FIELD(table, labels)),
          address<LabelChanges>(SOFTTARGET_FIELD(table, label_changes))};
}

inline DenseTable dense_table(py::handle from) {
  const TensorView ema = view_of(SOFTTARGET_FIELD(from, ema));
  return {address<float>(ema), address<int32_t>(SOFTTARGET_FIELD(from, visits)), ema.shape[0],
          label_check(from)};
}

inline SampledTable sampled_table(py::handle from) {
  const TensorView drawn = view_of(SOFTTARGET_FIELD(from, drawn));
  return {address<int32_t>(drawn), address<int32_t>(SOFTTARGET_FIELD(from, visits)), drawn.shape[0],
          static_cast<int>(drawn.shape[1]), label_check(from)};
}

inline Updates updates(py::handle from) {
  if (from.is_none()) return {};
  return {address<int32_t>(SOFTTARGET_FIELD(from, drawn)),
          address<int32_t>(SOFTTARGET_FIELD(from, visits)),
          address<int32_t>(SOFTTARGET_FIELD(from, labels))};
}

// These four take the arguments of the Backend methods in softtarget_ext/_backends/interface.py.

inline DenseForward dense_pass(py::handle batch, py::handle table, py::handle rule, bool record,
                               py::handle outputs) {
  return {forward(batch, rule, record, outputs), dense_table(table)};
}

inline SampledForward sampled_pass(py::handle batch, py::handle table, py::handle rule,
                                   py::handle seeds, py::handle pending, py::handle outputs) {
  return {forward(batch, rule, !pending.is_none(), outputs), sampled_table(table),
          address<int64_t>(seeds), updates(pending)};
}

inline Commit commit(py::handle samples, py::handle pending, py::handle table) {
  return {address<int64_t>(samples), static_cast<int>(view_of(samples).shape[0]), updates(pending),
          sampled_table(table)};
}

inline Transposition transposition(py::handle from, py::handle to) {
  const TensorView view = view_of(from);
  return {address<void>(view),
          address<void>(to),
          static_cast<int>(view.shape[0]),
          static_cast<int>(view.shape[1]),
          static_cast<int>(view.shape[2]),
          dtype(view)};
}

inline Backward backward(py::handle gradient, py::handle factors, py::handle upstream,
                         py::handle result) {
  const TensorView from = view_of(gradient), scale = view_of(upstream), into = view_of(result);
  Backward to = {};
  to.gradient = address<void>(from);
  to.scale = address<float>(factors);
  to.upstream = address<void>(scale);
  to.result = address<void>(into);
  to.rows = static_cast<int>(from.shape[0]);
  to.classes = static_cast<int>(from.shape[1]);
  to.dtype = dtype(into);
  to.upstream_dtype = dtype(scale);
  to.upstream_is_per_row = scale.dimensions == 1;
  to.row_stride = row_stride(from);
  return to;
}

}  // namespace softtarget::from_python
