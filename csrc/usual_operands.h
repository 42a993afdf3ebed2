// Recognises operands that need no conversion and would pass every check in Python.
//
// At small batches those checks take longer than the kernel. Whatever is declined here goes through
// them, so every error message stays in softtarget_ext/_checks.py.
#pragma once

#include <algorithm>
#include <optional>

#include "from_python.h"

namespace softtarget::usual {

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object invoke(py::handle function, py::handle argument) {
  return checked(PyObject_CallOneArg(function.ptr(), argument.ptr()));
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
  const Torch& torch = Torch::get();
  if (invoke(torch.is_neg, tensor).ptr() != Py_False) return false;
  int64_t elements = 1;
  for (int at = 0; at < view.dimensions; ++at) elements *= view.shape[at];
  elements += PyLong_AsLongLong(invoke(torch.storage_offset, tensor).ptr());
  const py::object storage = invoke(torch.untyped_storage, tensor);
  const py::object bytes =
      checked(PyObject_CallMethodNoArgs(storage.ptr(), SOFTTARGET_NAME(nbytes).ptr()));
  return elements * (view.type.bits / 8) <= PyLong_AsLongLong(bytes.ptr());
}

inline bool is_constant(py::handle tensor) {
  return SOFTTARGET_FIELD(tensor, requires_grad).ptr() == Py_False;
}

// Matches tensors against a type and a shape, on the device of the first. Each method gives the
// tensor's address, and `is_match` says whether all so far have matched.
struct Matcher {
  TensorView first;
  bool is_match = true;

  // For a tensor that the package keeps to itself.
  template <typename T>
  T* own(py::handle tensor, ElementType type, std::initializer_list<int64_t> shape) {
    return static_cast<T*>(match(tensor, type, shape, false));
  }

  template <typename T>
  T* given(py::handle tensor, ElementType type, std::initializer_list<int64_t> shape) {
    return static_cast<T*>(match(tensor, type, shape, true));
  }

 private:
  void* match(py::handle tensor, ElementType type, std::initializer_list<int64_t> shape,
              bool is_given) {
    const std::optional<TensorView> view = plain_view(tensor);
    is_match =
        is_match && view && view->type == type && view->device_type == first.device_type &&
        view->device_number == first.device_number &&
        std::equal(shape.begin(), shape.end(), view->shape, view->shape + view->dimensions) &&
        (!is_given || is_in_memory(tensor, *view));
    return is_match ? from_python::address<void>(*view) : nullptr;
  }
};

inline bool is_logit_type(ElementType type) {
  return type == kFloat32 || type == kBFloat16 || type == kFloat16;
}

// Those of Backend.usual_forward, in softtarget_ext/_backends/interface.py.
struct Arguments {
  py::handle logits, labels, samples;
  py::tuple table;  // DenseTensors or SampledTensors
  py::handle rates, weight, options;
  int64_t classes;
};

struct Operands {
  Batch batch;
  const float *rates, *weight;
  // Both have the visits and the label check, and the kind that the table is has its averages.
  DenseTable dense;
  SampledTable sampled;
  bool is_on_cpu;
};

// Only integer labels count as usual.
inline std::optional<Operands> forward_operands(const Arguments& given) {
  const std::optional<TensorView> logits = plain_view(given.logits);
  if (!logits || logits->dimensions != 2 || !is_logit_type(logits->type)) return {};
  const int64_t rows = logits->shape[0], classes = logits->shape[1];
  if (classes != given.classes || rows > 1 << 30 || !is_in_memory(given.logits, *logits)) return {};

  const py::object stored = given.table[0];
  const std::optional<TensorView> averages = plain_view(stored);
  if (!averages || averages->dimensions != 2) return {};
  const int64_t count = averages->shape[0], width = averages->shape[1];
  const bool is_dense = averages->type == kFloat32;
  // The field's name shows the kind of table, whatever has been done to the tensor.
  const py::handle field = is_dense ? SOFTTARGET_NAME(ema) : SOFTTARGET_NAME(drawn);
  if (!py::hasattr(given.table, field)) return {};
  if (is_dense ? !is_constant(stored) : width > kMaxDraws) return {};

  Matcher match = {*logits};
  Operands to = {};
  to.is_on_cpu = logits->device_type == kCpu;
  to.batch.logits = from_python::address<void>(*logits);
  to.batch.labels = match.given<int64_t>(given.labels, kInt64, {rows});
  to.batch.samples = match.given<int64_t>(given.samples, kInt64, {rows});
  to.batch.rows = static_cast<int>(rows);
  to.batch.classes = to.batch.row_stride = static_cast<int>(classes);
  to.batch.dtype = from_python::dtype(*logits);
  to.rates = match.own<float>(given.rates, kFloat32, {2});
  if (!given.weight.is_none()) {
    to.weight = match.given<float>(given.weight, kFloat32, {classes});
    if (!match.is_match || !is_constant(given.weight)) return {};
  }

  LabelCheck check = {};
  if (const py::object labels = SOFTTARGET_FIELD(given.table, labels); !labels.is_none()) {
    check = {match.own<int32_t>(labels, kInt32, {count}),
             match.own<LabelChanges>(SOFTTARGET_FIELD(given.table, label_changes), kInt64, {4})};
  }
  auto* const visits = match.given<int32_t>(SOFTTARGET_FIELD(given.table, visits), kInt32, {count});
  to.dense = {nullptr, visits, count, check};
  to.sampled = {nullptr, visits, count, static_cast<int>(width), check};
  if (is_dense) to.dense.ema = match.given<float>(stored, kFloat32, {count, classes});
  if (!is_dense) to.sampled.drawn = match.given<int32_t>(stored, kInt32, {count, width});
  return match.is_match ? std::optional(to) : std::nullopt;
}

// They scale `gradient` in place.
inline std::optional<Backward> backward_operands(py::handle logits, py::handle gradient,
                                                 py::handle factors, py::handle upstream) {
  const std::optional<TensorView> view = plain_view(logits), scale = plain_view(upstream);
  if (!view || !scale || view->dimensions != 2) return {};
  if (!is_logit_type(view->type) || !is_logit_type(scale->type)) return {};
  const int64_t rows = view->shape[0], classes = view->shape[1];
  Matcher match = {*view};
  Backward to = {};
  to.gradient = to.result =
      match.given<void>(gradient, view->type == kFloat16 ? kFloat32 : view->type, {rows, classes});
  to.scale = match.given<float>(factors, kFloat32, {2, rows});
  to.upstream_is_per_row = scale->dimensions != 0;
  to.upstream = to.upstream_is_per_row ? match.given<void>(upstream, scale->type, {rows})
                                       : match.given<void>(upstream, scale->type, {});
  to.rows = static_cast<int>(rows);
  to.classes = to.row_stride = static_cast<int>(classes);
  to.dtype = from_python::dtype(*view);
  to.upstream_dtype = from_python::dtype(*scale);
  return match.is_match ? std::optional(to) : std::nullopt;
}

// Whether the CPU kernel can transpose the matrices of a tensor of three dimensions.
inline bool transposition(py::handle tensor) {
  const std::optional<TensorView> view = plain_view(tensor);
  if (!view || view->dimensions != 3 || view->device_type != kCpu) return false;
  return is_logit_type(view->type) && is_in_memory(tensor, *view) &&
         view->shape[0] * std::max(view->shape[1], view->shape[2]) <= 1 << 30;
}

}  // namespace softtarget::usual
