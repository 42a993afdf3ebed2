// Reads the structs of operands.h from the named tuples of softtarget_ext/_operands.py.
//
// Tensors are read through their Python attributes, so the build needs no torch and one binary
// serves every version of it.
#pragma once

#include <pybind11/pybind11.h>

#include "operands.h"

// owner.name, with the name interned once.
#define SOFTTARGET_FIELD(owner, name)                                    \
  pybind11::object((owner).attr([] {                                     \
    static PyObject* const interned = PyUnicode_InternFromString(#name); \
    return pybind11::handle(interned);                                   \
  }()))

namespace softtarget::from_python {

namespace py = pybind11;

// Null for None.
template <typename T>
T* address(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  return reinterpret_cast<T*>(SOFTTARGET_FIELD(tensor, data_ptr)().cast<uintptr_t>());
}

inline py::tuple shape(py::handle tensor) { return SOFTTARGET_FIELD(tensor, shape); }

inline DType dtype(py::handle tensor) {
  if (SOFTTARGET_FIELD(tensor, itemsize).cast<int>() == 4) return DType::kFloat32;
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> bfloat16;
  bfloat16.call_once_and_store_result([] { return py::module_::import("torch").attr("bfloat16"); });
  return SOFTTARGET_FIELD(tensor, dtype).is(bfloat16.get_stored()) ? DType::kBFloat16
                                                                   : DType::kFloat16;
}

inline bool equals(py::handle text, const char* other) {
  return PyUnicode_CompareWithASCIIString(text.ptr(), other) == 0;
}

inline Batch batch(py::handle from) {
  const py::object logits = SOFTTARGET_FIELD(from, logits), target = SOFTTARGET_FIELD(from, target);
  const py::tuple size = shape(logits);
  Batch to = {};
  to.logits = address<void>(logits);
  if (!target.is_none() && SOFTTARGET_FIELD(target, ndim).cast<int>() == 2) {
    to.probabilities = address<float>(target);
  } else {
    to.labels = address<int64_t>(target);
  }
  to.samples = address<int64_t>(SOFTTARGET_FIELD(from, samples));
  to.rows = size[0].cast<int>();
  to.classes = size[1].cast<int>();
  to.dtype = dtype(logits);
  return to;
}

inline Rule rule(py::handle from, py::handle options, Action action) {
  Rule to = {};
  to.rates = address<float>(SOFTTARGET_FIELD(from, rates));
  to.weight = address<float>(SOFTTARGET_FIELD(from, weight));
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

inline Outputs outputs(py::handle from, py::handle options) {
  Outputs to = {};
  if (from.is_none()) return to;
  const py::object loss = SOFTTARGET_FIELD(from, loss);
  const py::object reduction = SOFTTARGET_FIELD(options, reduction);
  to.loss = address<void>(loss);
  to.gradient = address<void>(SOFTTARGET_FIELD(from, gradient));
  to.factors = address<float>(SOFTTARGET_FIELD(from, factors));
  to.loss_dtype = dtype(loss);
  to.reduction = equals(reduction, "mean")  ? Reduction::kMean
                 : equals(reduction, "sum") ? Reduction::kSum
                                            : Reduction::kNone;
  return to;
}

inline Forward forward(py::handle given_batch, py::handle given_rule, bool record,
                       py::handle given_outputs) {
  const py::object options = SOFTTARGET_FIELD(given_rule, options);
  const Action action = SOFTTARGET_FIELD(given_batch, target).is_none() ? Action::kObserve
                        : record                                        ? Action::kRecord
                                                                        : Action::kRead;
  return {batch(given_batch), rule(given_rule, options, action), outputs(given_outputs, options)};
}

inline LabelCheck label_check(py::handle table) {
  return {address<int32_t>(SOFTTARGET_FIELD(table, labels)),
          address<LabelChanges>(SOFTTARGET_FIELD(table, label_changes))};
}

inline DenseTable dense_table(py::handle from) {
  const py::object ema = SOFTTARGET_FIELD(from, ema);
  return {address<float>(ema), address<int32_t>(SOFTTARGET_FIELD(from, visits)),
          shape(ema)[0].cast<int64_t>(), label_check(from)};
}

inline SampledTable sampled_table(py::handle from) {
  const py::object drawn = SOFTTARGET_FIELD(from, drawn);
  const py::tuple size = shape(drawn);
  return {address<int32_t>(drawn), address<int32_t>(SOFTTARGET_FIELD(from, visits)),
          size[0].cast<int64_t>(), size[1].cast<int>(), label_check(from)};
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
  return {address<int64_t>(samples), shape(samples)[0].cast<int>(), updates(pending),
          sampled_table(table)};
}

inline Backward backward(py::handle gradient, py::handle factors, py::handle upstream,
                         py::handle result) {
  const py::tuple size = shape(gradient);
  Backward to = {};
  to.gradient = address<void>(gradient);
  to.scale = address<float>(factors);
  to.upstream = address<void>(upstream);
  to.result = address<void>(result);
  to.rows = size[0].cast<int>();
  to.classes = size[1].cast<int>();
  to.dtype = dtype(result);
  to.upstream_dtype = dtype(upstream);
  to.upstream_is_per_row = SOFTTARGET_FIELD(upstream, ndim).cast<int>() == 1;
  return to;
}

}  // namespace softtarget::from_python
