// Recognises operands that need no conversion and would pass every check in Python.
//
// At small batches those checks take longer than the kernel. Whatever is declined here goes through
// them, so every error message stays in softtarget_ext/_checks.py.
#pragma once

#include <algorithm>
#include <optional>

#include "operands.h"
#include "tensor_view.h"

namespace softtarget::usual {

inline py::object call_method(py::handle owner, py::handle name) {
  PyObject* const result = PyObject_CallMethodNoArgs(owner.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A contiguous tensor of no subclass, which has an address and is not empty.
inline std::optional<TensorView> plain_view(py::handle tensor) {
  TensorView view;
  if (!py::type::handle_of(tensor).is(Torch::get().tensor_type)) return {};
  if (Torch::get().api->view(tensor.ptr(), &view) != 0) {  // sparse, meta, batched and so on
    PyErr_Clear();
    return {};
  }
  const bool is_empty = std::count(view.shape, view.shape + view.dimensions, 0) > 0;
  if (!view.data || is_empty || !view.is_contiguous()) return {};
  return view;
}

// What DLPack does not show: a lazy negation, and storage that has been freed or cut short.
inline bool is_in_memory(py::handle tensor, const TensorView& view) {
  if (call_method(tensor, SOFTTARGET_NAME(is_neg)).cast<bool>()) return false;
  int64_t elements = 1;
  for (int at = 0; at < view.dimensions; ++at) elements *= view.shape[at];
  elements += call_method(tensor, SOFTTARGET_NAME(storage_offset)).cast<int64_t>();
  const py::object storage = call_method(tensor, SOFTTARGET_NAME(untyped_storage));
  return elements * (view.type.bits / 8) <=
         call_method(storage, SOFTTARGET_NAME(nbytes)).cast<int64_t>();
}

inline bool is_constant(py::handle tensor) {
  return !SOFTTARGET_FIELD(tensor, requires_grad).cast<bool>();
}

// Matches tensors against a type and a shape, on the device of the first.
struct Matcher {
  TensorView first;

  // For a tensor that the package keeps to itself.
  bool own(py::handle tensor, ElementType type, std::initializer_list<int64_t> shape) {
    const std::optional<TensorView> view = plain_view(tensor);
    if (!view) return false;
    last = *view;
    return last.type == type && last.device_type == first.device_type &&
           last.device_number == first.device_number &&
           std::equal(shape.begin(), shape.end(), last.shape, last.shape + last.dimensions);
  }

  bool given(py::handle tensor, ElementType type, std::initializer_list<int64_t> shape) {
    return own(tensor, type, shape) && is_in_memory(tensor, last);
  }

  TensorView last = {};
};

inline bool is_logit_type(ElementType type) {
  return type == kFloat32 || type == kBFloat16 || type == kFloat16;
}

// `table` is DenseTensors or SampledTensors. Only integer labels count as usual.
inline bool forward(py::handle logits, py::handle labels, py::handle samples, py::tuple table,
                    py::handle rates, py::handle weight, int64_t classes) {
  const std::optional<TensorView> view = plain_view(logits);
  if (!view || view->dimensions != 2 || !is_logit_type(view->type)) return false;
  const int64_t rows = view->shape[0];
  if (view->shape[1] != classes || rows > 1 << 30 || !is_in_memory(logits, *view)) return false;

  const py::object stored = table[0];
  const std::optional<TensorView> averages = plain_view(stored);
  if (!averages || averages->dimensions != 2) return false;
  const int64_t count = averages->shape[0], width = averages->shape[1];
  Matcher match = {*view};
  const bool is_table = py::hasattr(py::type::handle_of(table), SOFTTARGET_NAME(ema))
                            ? match.given(stored, kFloat32, {count, classes}) && is_constant(stored)
                            : match.given(stored, kInt32, {count, width}) && width <= kMaxDraws;
  const py::object seen = SOFTTARGET_FIELD(table, labels);
  return is_table && match.given(SOFTTARGET_FIELD(table, visits), kInt32, {count}) &&
         match.given(labels, kInt64, {rows}) && match.given(samples, kInt64, {rows}) &&
         match.own(rates, kFloat32, {2}) &&
         (weight.is_none() || (match.given(weight, kFloat32, {classes}) && is_constant(weight))) &&
         (seen.is_none() || (match.own(seen, kInt32, {count}) &&
                             match.own(SOFTTARGET_FIELD(table, label_changes), kInt64, {4})));
}

// Whether backward can scale `gradient` in place or into a tensor of the logits' type.
inline bool backward(py::handle logits, py::handle gradient, py::handle factors,
                     py::handle upstream) {
  const std::optional<TensorView> view = plain_view(logits), scale = plain_view(upstream);
  if (!view || !scale || view->dimensions != 2 || !is_logit_type(view->type)) return false;
  const int64_t rows = view->shape[0];
  Matcher match = {*view};
  return match.given(gradient, view->type == kFloat16 ? kFloat32 : view->type,
                     {rows, view->shape[1]}) &&
         match.given(factors, kFloat32, {2, rows}) && is_logit_type(scale->type) &&
         (match.given(upstream, scale->type, {}) || match.given(upstream, scale->type, {rows}));
}

}  // namespace softtarget::usual
