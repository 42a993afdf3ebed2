// Reads the structs of operands.h from the named tuples of softtarget_ext/_operands.py.
//
// It throws Unfit for whatever softtarget_ext/_checks.py refuses, and leaves the message to that.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "operands.h"
#include "tensor_view.h"

namespace softtarget::from_python {

constexpr int64_t kMaxSize = 1 << 30;  // of rows and of classes

inline DType dtype(const TensorView& view) {
  if (view.type == kFloat32) return DType::kFloat32;
  require(view.type == kBFloat16 || view.type == kFloat16);
  return view.type == kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
}

inline ElementType gradient_type(const TensorView& logits) {
  return logits.type == kFloat16 ? kFloat32 : logits.type;
}

// Of a matrix whose rows are contiguous and do not overlap.
inline int row_stride(const TensorView& matrix) {
  require(matrix.dimensions == 2 && matrix.shape[0] <= kMaxSize && matrix.shape[1] <= kMaxSize);
  if (matrix.is_contiguous()) return static_cast<int>(matrix.shape[1]);
  require(matrix.strides[1] == 1 || matrix.shape[1] == 1);
  require(matrix.strides[0] >= matrix.shape[1] && matrix.strides[0] <= INT32_MAX);
  return static_cast<int>(matrix.strides[0]);
}

// Gives the addresses of tensors that are on the device of a call's first one.
class Reader {
 public:
  using Shape = std::initializer_list<int64_t>;

  explicit Reader(py::handle tensor, bool is_own = false) : first(view_of(tensor)) {
    require(is_own || is_in_memory(tensor, first));
  }

  // A contiguous tensor that the package has made and keeps to itself.
  template <typename T>
  T* own(py::handle tensor, ElementType type, Shape shape) const {
    const TensorView view = matching(tensor, type, shape);
    require(view.is_contiguous());
    return view.address<T>();
  }

  // A contiguous tensor that a user can reach, and so may have freed.
  template <typename T>
  T* given(py::handle tensor, ElementType type, Shape shape) const {
    const TensorView view = matching(tensor, type, shape);
    require(view.is_contiguous() && is_in_memory(tensor, view));
    return view.address<T>();
  }

  // A dense table's visits, and how many int32 apart they are: int64 words, the view of their low
  // halves, or contiguous int32.
  std::pair<int32_t*, int> visits(py::handle tensor, ElementType type, int64_t samples) const {
    const TensorView view = matching(tensor, type, {samples});
    const bool is_of_words = type == kInt32 && !view.is_contiguous() && view.strides[0] == 2;
    require((view.is_contiguous() || is_of_words) && is_in_memory(tensor, view));
    return {view.address<int32_t>(), type == kInt64 || is_of_words ? 2 : 1};
  }

  // A matrix with the shape and the row stride of the first tensor.
  void* like_first(py::handle tensor, ElementType type) const {
    const TensorView view = matching(tensor, type, {first.shape[0], first.shape[1]});
    require(row_stride(view) == row_stride(first));
    return view.address<void>();
  }

  const TensorView first;

 private:
  TensorView matching(py::handle tensor, ElementType type, Shape shape) const {
    const TensorView view = view_of(tensor);
    require(view.type == type && view.device_type == first.device_type &&
            view.device_number == first.device_number &&
            std::equal(shape.begin(), shape.end(), view.shape, view.shape + view.dimensions));
    return view;
  }
};

inline bool equals(py::handle text, const char* other) {
  return PyUnicode_CompareWithASCIIString(text.ptr(), other) == 0;
}

// `read` starts from the logits.
inline Batch batch(const Reader& read, py::handle from) {
  Batch to = {};
  to.logits = read.first.address<void>();
  to.row_stride = row_stride(read.first);
  to.rows = static_cast<int>(read.first.shape[0]);
  to.classes = static_cast<int>(read.first.shape[1]);
  to.dtype = dtype(read.first);
  require(to.classes > 0);
  to.samples = read.given<int64_t>(SOFTTARGET_FIELD(from, samples), kInt64, {to.rows});
  if (const py::object target = SOFTTARGET_FIELD(from, target); target.is_none()) {
    return to;
  } else if (view_of(target).dimensions == 1) {
    to.labels = read.given<int64_t>(target, kInt64, {to.rows});
  } else {
    to.probabilities = read.given<float>(target, kFloat32, {to.rows, to.classes});
  }
  return to;
}

inline Rule rule(const Reader& read, py::handle from, py::handle options, Action action) {
  Rule to = {};
  to.rates = read.own<float>(SOFTTARGET_FIELD(from, rates), kFloat32, {2});
  if (const py::object weight = SOFTTARGET_FIELD(from, weight); !weight.is_none()) {
    to.weight = read.given<float>(weight, kFloat32, {read.first.shape[1]});
  }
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

inline Outputs outputs(const Reader& read, py::handle from, py::handle options) {
  Outputs to = {};
  if (from.is_none()) return to;
  to.reduction = reduction(options);
  const int64_t rows = read.first.shape[0];
  const py::object loss = SOFTTARGET_FIELD(from, loss);
  const TensorView view = view_of(loss);
  to.loss_dtype = dtype(view);
  to.loss = to.reduction == Reduction::kNone ? read.own<void>(loss, view.type, {rows})
                                             : read.own<void>(loss, view.type, {});
  to.gradient = read.like_first(SOFTTARGET_FIELD(from, gradient), gradient_type(read.first));
  to.factors = read.own<float>(SOFTTARGET_FIELD(from, factors), kFloat32, {2, rows});
  if (const py::object metrics = SOFTTARGET_FIELD(from, metrics); !metrics.is_none()) {
    to.metrics = read.own<float>(metrics, kFloat32, {4, rows});
  }
  return to;
}

inline Forward forward(const Reader& read, py::handle given_batch, py::handle given_rule,
                       bool record, py::handle given_outputs) {
  const py::object options = SOFTTARGET_FIELD(given_rule, options);
  const Action action = SOFTTARGET_FIELD(given_batch, target).is_none() ? Action::kObserve
                        : record                                        ? Action::kRecord
                                                                        : Action::kRead;
  // Braces read in order, so the logits' shape has been checked before the others use it.
  const Forward to = {batch(read, given_batch), rule(read, given_rule, options, action),
                      outputs(read, given_outputs, options)};
  require(action != Action::kObserve || !to.outputs.metrics);
  return to;
}

inline int32_t* labels(const Reader& read, py::handle from, int64_t count) {
  const py::object labels = SOFTTARGET_FIELD(from, labels);
  return labels.is_none() ? nullptr : read.own<int32_t>(labels, kInt32, {count});
}

inline LabelChanges* label_changes(const Reader& read, py::handle table, bool has_labels) {
  const py::object changes = SOFTTARGET_FIELD(table, label_changes);
  if (changes.is_none()) return nullptr;
  require(has_labels);
  return read.own<LabelChanges>(changes, kInt64, {4});
}

// Of SampledTensors or TableRows, for a call of so many rows. The caller adds the label check.
inline SampledTable draws_and_visits(const Reader& read, py::handle from, int rows) {
  const py::object drawn = SOFTTARGET_FIELD(from, drawn);
  const TensorView view = view_of(drawn);
  require(view.dimensions == 2 && (view.shape[0] > 0 || rows == 0));
  const int64_t samples = view.shape[0], draws = view.shape[1];
  require(draws >= 1 && draws <= kMaxDraws);
  return {read.given<int32_t>(drawn, kInt32, {samples, draws}),
          read.given<int32_t>(SOFTTARGET_FIELD(from, visits), kInt32, {samples}),
          samples,
          static_cast<int>(draws),
          {}};
}

inline SampledTable sampled_table(const Reader& read, py::handle from, int rows) {
  SampledTable to = draws_and_visits(read, from, rows);
  int32_t* const last_labels = labels(read, from, to.samples);
  to.check = {last_labels, label_changes(read, from, last_labels != nullptr)};
  return to;
}

inline Updates updates(const Reader& read, py::handle from, int rows, int draws) {
  if (from.is_none()) return {};
  return {read.own<int32_t>(SOFTTARGET_FIELD(from, drawn), kInt32, {rows, draws}),
          read.own<int32_t>(SOFTTARGET_FIELD(from, visits), kInt32, {rows}),
          labels(read, from, rows)};
}

// These five take the arguments of the Backend methods in softtarget_ext/_backends/interface.py.

inline DenseForward dense_pass(py::handle batch, py::handle table, py::handle rule, bool record,
                               py::handle outputs) {
  const Reader read(SOFTTARGET_FIELD(batch, logits));
  DenseForward to = {forward(read, batch, rule, record, outputs), {}};
  const py::object ema = SOFTTARGET_FIELD(table, ema);
  const TensorView view = view_of(ema);
  require(read.first.is_contiguous() && view.dimensions == 2 && view.shape[0] > 0);
  require(SOFTTARGET_FIELD(ema, requires_grad).ptr() == Py_False);
  const int64_t samples = view.shape[0];
  const py::object given = SOFTTARGET_FIELD(table, visits);
  const bool are_words = view_of(given).type == kInt64;
  const auto [visits, stride] = read.visits(given, are_words ? kInt64 : kInt32, samples);
  const bool has_labels =
      are_words && SOFTTARGET_FIELD(SOFTTARGET_FIELD(rule, options), check_labels).cast<bool>();
  to.table = {read.given<float>(ema, kFloat32, {samples, to.batch.classes}),
              visits,
              samples,
              stride,
              has_labels,
              label_changes(read, table, has_labels)};
  return to;
}

inline SampledForward sampled_pass(py::handle batch, py::handle rows, py::handle rule,
                                   py::handle pending, py::handle outputs) {
  const Reader read(SOFTTARGET_FIELD(batch, logits));
  SampledForward to = {forward(read, batch, rule, !pending.is_none(), outputs), {}, {}, {}};
  const int count = to.batch.rows;
  to.table = draws_and_visits(read, rows, count);
  to.table.check.labels = labels(read, rows, to.table.samples);
  to.seeds = to.batch.samples;
  to.batch.samples = read.own<int64_t>(SOFTTARGET_FIELD(rows, positions), kInt64, {count});
  to.updates = updates(read, pending, count, to.table.draws);
  return to;
}

inline Commit commit(py::handle samples, py::handle pending, py::handle table) {
  const Reader read(samples);
  require(read.first.dimensions == 1 && read.first.shape[0] <= kMaxSize);
  Commit to = {};
  to.rows = static_cast<int>(read.first.shape[0]);
  to.samples = read.own<int64_t>(samples, kInt64, {to.rows});
  to.table = sampled_table(read, table, to.rows);
  to.updates = updates(read, pending, to.rows, to.table.draws);
  return to;
}

// All the steps of a call on a local table, and the tensors that they write.
struct Steps {
  std::optional<DenseForward> dense;
  std::optional<SampledForward> sampled;
  std::optional<Commit> commit;
  py::object outputs = py::none(), updates;

  Forward& forward() { return dense ? static_cast<Forward&>(*dense) : *sampled; }
};

inline Steps visit(py::handle batch, py::handle table, py::handle rule, bool record,
                   py::handle loss_dtype) {
  Steps to;
  const py::object logits = SOFTTARGET_FIELD(batch, logits);
  if (py::len(table) == 3) {  // DenseTensors
    to.dense = dense_pass(batch, table, rule, record, py::none());
  } else {
    const Reader read(logits);
    require(read.first.is_contiguous());
    SampledForward pass = {forward(read, batch, rule, record, py::none()), {}, {}, {}};
    const int64_t rows = pass.batch.rows;
    pass.table = sampled_table(read, table, pass.batch.rows);
    pass.seeds = pass.batch.samples;
    if (record) {
      const int64_t draws = pass.table.draws;
      to.updates = new_empty(SOFTTARGET_FIELD(table, visits), py::make_tuple(rows * (draws + 2)));
      int32_t* const drawn = view_of(to.updates).address<int32_t>();
      int32_t* const visits = drawn + rows * draws;
      pass.updates = {drawn, visits, pass.table.check.labels ? visits + rows : nullptr};
      to.commit = {pass.batch.samples, pass.batch.rows, pass.updates, pass.table};
    }
    pass.table.check.changes = nullptr;  // the commit counts them
    to.sampled = pass;
  }
  if (loss_dtype.is_none()) return to;

  // Each type is borrowed from a tensor, since naming it doubles the time of an allocation.
  Forward& pass = to.forward();
  const int64_t rows = pass.batch.rows;
  const py::object wide = SOFTTARGET_FIELD(rule, rates);
  const bool is_wide = loss_dtype.is(Torch::get().float32);
  require(pass.rule.action != Action::kObserve &&
          (is_wide || loss_dtype.is(SOFTTARGET_FIELD(logits, dtype))));
  const Reduction kind = reduction(SOFTTARGET_FIELD(rule, options));
  const py::object loss = new_empty(is_wide ? wide : logits,
                                    kind == Reduction::kNone ? py::make_tuple(rows) : py::tuple());
  const py::object gradient = new_empty(pass.batch.dtype == DType::kFloat16 ? wide : logits,
                                        py::make_tuple(rows, pass.batch.classes));
  const py::object factors = new_empty(wide, py::make_tuple(2, rows));
  pass.outputs = {view_of(loss).address<void>(),
                  view_of(gradient).address<void>(),
                  view_of(factors).address<float>(),
                  is_wide ? DType::kFloat32 : pass.batch.dtype,
                  kind,
                  nullptr};
  to.outputs = py::make_tuple(loss, gradient, factors);
  return to;
}

inline Backward backward(py::handle gradient, py::handle factors, py::handle upstream,
                         py::handle result) {
  const Reader read(gradient, /*is_own=*/true);
  const TensorView into = view_of(result), scale = view_of(upstream);
  Backward to = {};
  to.row_stride = row_stride(read.first);
  to.rows = static_cast<int>(read.first.shape[0]);
  to.classes = static_cast<int>(read.first.shape[1]);
  to.dtype = dtype(into);
  require(read.first.type == gradient_type(into));
  to.gradient = read.first.address<void>();
  to.result = read.like_first(result, into.type);
  to.scale = read.own<float>(factors, kFloat32, {2, to.rows});
  to.upstream_dtype = dtype(scale);
  to.upstream_is_per_row = scale.dimensions != 0;
  to.upstream = to.upstream_is_per_row ? read.given<void>(upstream, scale.type, {to.rows})
                                       : read.given<void>(upstream, scale.type, {});
  return to;
}

// Whether these are contiguous logits, int64 labels and int64 samples, of no subclass.
inline bool is_batch(py::handle logits, py::handle labels, py::handle samples) {
  const Torch& torch = Torch::get();
  TensorView views[3];
  const py::handle tensors[] = {logits, labels, samples};
  for (int at = 0; at < 3; ++at) {
    TensorView& view = views[at];
    if (!py::type::handle_of(tensors[at]).is(torch.tensor_type)) return false;
    if (torch.api->view(tensors[at].ptr(), &view) != 0) {
      PyErr_Clear();
      return false;
    }
    const bool has_type =
        at == 0 ? view.type == kFloat32 || view.type == kBFloat16 || view.type == kFloat16
                : view.type == kInt64;
    if (!(has_type && view.dimensions == (at == 0 ? 2 : 1) && view.shape[0] == views[0].shape[0] &&
          view.device_type == views[0].device_type &&
          view.device_number == views[0].device_number && view.is_contiguous())) {
      return false;
    }
    if (checked(PyObject_CallOneArg(torch.is_neg.ptr(), tensors[at].ptr())).ptr() != Py_False) {
      return false;
    }
  }
  return true;
}

inline Transposition transposition(py::handle from, py::handle to) {
  const Reader read(from);
  require(read.first.dimensions == 3 && read.first.is_contiguous());
  const int64_t matrices = read.first.shape[0], rows = read.first.shape[1],
                columns = read.first.shape[2];
  require(matrices * std::max(rows, columns) <= kMaxSize);
  return {
      read.first.address<void>(), read.own<void>(to, read.first.type, {matrices, columns, rows}),
      static_cast<int>(matrices), static_cast<int>(rows),
      static_cast<int>(columns),  dtype(read.first)};
}

}  // namespace softtarget::from_python
