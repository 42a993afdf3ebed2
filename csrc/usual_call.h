// The usual eager call, from the caller's tensors to the kernels' structs in one step.
//
// At small batches Python would take several times as long as the kernel. This does what run_loss
// in softtarget_ext/_ops/visits.py does, for the operands that usual_operands.h recognises.
#pragma once

#include <vector>

#include "from_python.h"
#include "usual_operands.h"

namespace softtarget::usual {

// By keyword: torch would first try to read a positional tuple as an integer, and raise.
inline py::object new_empty(py::handle like, const py::tuple& shape) {
  static PyObject* const keywords = py::make_tuple(SOFTTARGET_NAME(size)).release().ptr();
  PyObject* const arguments[] = {like.ptr(), shape.ptr()};
  return checked(PyObject_Vectorcall(Torch::get().new_empty.ptr(), arguments, 1, keywords));
}

// Gives the logits' gradient, which `run` writes, or None if the operands are not the usual ones.
template <typename Run>
py::object backward(py::handle logits, py::handle gradient, py::handle factors, py::handle upstream,
                    bool may_overwrite, Run run) {
  std::optional<Backward> call = backward_operands(logits, gradient, factors, upstream);
  if (!call) return py::none();
  auto result = py::reinterpret_borrow<py::object>(gradient);
  if (!may_overwrite || call->dtype == DType::kFloat16) {
    result = new_empty(logits, py::make_tuple(call->rows, call->classes));
    call->result = from_python::address<void>(result);
  }
  {
    const py::gil_scoped_release unlocked;
    run(*call);
  }
  return result;
}

class Call {
 public:
  Call(const Arguments& given, const Operands& operands)
      : given_(given), operands_(operands), rows_(operands.batch.rows) {
    const Reduction reduction = from_python::reduction(given.options);
    const DType dtype = operands.batch.dtype;
    const bool has_wide_loss = dtype == DType::kFloat32 || is_autocast_enabled();
    loss_ = new_empty(has_wide_loss ? given.rates : given.logits,
                      reduction == Reduction::kNone ? py::make_tuple(rows_) : py::tuple());
    gradient_ = new_empty(dtype == DType::kFloat16 ? given.rates : given.logits,
                          py::make_tuple(rows_, operands.batch.classes));
    factors_ = new_empty(given.rates, py::make_tuple(2, rows_));
    forward_ = {operands.batch,
                from_python::rule(operands.rates, operands.weight, given.options, Action::kRecord),
                {from_python::address<void>(loss_), from_python::address<void>(gradient_),
                 from_python::address<float>(factors_), has_wide_loss ? DType::kFloat32 : dtype,
                 reduction}};
  }

  DenseForward dense_pass() const { return {forward_, operands_.dense}; }

  std::pair<SampledForward, Commit> sampled_pass_and_commit() {
    const SampledTable& table = operands_.sampled;
    int32_t* const drawn = scratch(rows_ * (table.draws + 2));
    int32_t* const visits = drawn + rows_ * table.draws;
    const Updates updates = {drawn, visits, table.check.labels ? visits + rows_ : nullptr};
    const Batch& batch = forward_.batch;
    return {{forward_, table, batch.samples, updates}, {batch.samples, batch.rows, updates, table}};
  }

  // Memory from torch's allocator, on the call's device. It lasts as long as this object.
  int32_t* scratch(int64_t words) {
    scratch_.push_back(new_empty(given_.table[1], py::make_tuple(words)));  // like `visits`
    return from_python::address<int32_t>(scratch_.back());
  }

  // The outputs, and whether any label may have changed. Only a CPU's count can be read at once.
  py::object result() const {
    const LabelChanges* const changes = operands_.dense.check.changes;
    const bool may_have_changes = changes && (!operands_.is_on_cpu || changes->count != 0);
    return py::make_tuple(py::make_tuple(loss_, gradient_, factors_), may_have_changes);
  }

 private:
  bool is_autocast_enabled() const {
    const py::handle device = operands_.is_on_cpu ? SOFTTARGET_NAME(cpu) : SOFTTARGET_NAME(cuda);
    return invoke(Torch::get().is_autocast_enabled, device).ptr() == Py_True;
  }

  const Arguments& given_;
  const Operands& operands_;
  const int64_t rows_;
  py::object loss_, gradient_, factors_;
  std::vector<py::object> scratch_;
  Forward forward_;
};

}  // namespace softtarget::usual
