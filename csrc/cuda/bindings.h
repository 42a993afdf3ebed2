// The CUDA kernels as Python sees them: the methods of Backend, in
// softtarget_ext/_backends/interface.py.
//
// Launches are made without the GIL, since one blocks when the device's queue is full. A workspace
// is freed as soon as they are queued, which is safe because torch reuses it only on their stream.
#pragma once

#include "../from_python.h"
#include "../usual_call.h"
#include "api.h"

namespace softtarget::cuda {

class Kernels {
 public:
  // `current_stream` takes a device's number, and gives the handle of its current stream.
  explicit Kernels(py::function current_stream) : current_stream_(std::move(current_stream)) {}

  py::object usual_forward(py::handle logits, py::handle labels, py::handle samples,
                           py::tuple table, py::handle rates, py::handle weight, py::handle options,
                           int64_t classes) const {
    const usual::Arguments given = {logits, labels, samples, table,
                                    rates,  weight, options, classes};
    const std::optional<usual::Operands> operands = usual::forward_operands(given);
    if (!operands) return py::none();
    usual::Call call(given, *operands);
    const int rows = operands->batch.rows;
    const bool is_dense = operands->dense.ema;
    if (is_dense && has_offset_input(call.dense_pass())) return py::none();
    void* const memory = call.scratch(Workspace::words(rows, is_dense));
    const Workspace workspace = Workspace::in(memory, rows, is_dense);
    const Stream stream = stream_of(logits);
    if (is_dense) {
      const py::gil_scoped_release unlocked;
      cuda::dense_pass(call.dense_pass(), workspace, stream);
    } else {
      const auto [pass, commit] = call.sampled_pass_and_commit();
      const py::gil_scoped_release unlocked;
      cuda::sampled_pass(pass, workspace, stream);
      cuda::commit(commit, stream);
    }
    return call.result();
  }

  py::object usual_backward(py::handle logits, py::handle gradient, py::handle factors,
                            py::handle upstream, bool may_overwrite) const {
    if (!usual::plain_view(logits)) return py::none();
    const Stream stream = stream_of(logits);
    return usual::backward(logits, gradient, factors, upstream, may_overwrite,
                           [&](const Backward& call) { cuda::backward(call, stream); });
  }

  // False, with nothing launched, if an input starts inside a pack.
  bool dense_pass(py::handle batch, py::handle table, py::handle rule, bool record,
                  py::handle outputs) const {
    const DenseForward call = from_python::dense_pass(batch, table, rule, record, outputs);
    if (has_offset_input(call)) return false;
    const int rows = call.batch.rows;
    const py::object memory = new_words(table, Workspace::words(rows, true));
    const Workspace workspace = Workspace::in(from_python::address<void>(memory), rows, true);
    const Stream stream = stream_of(SOFTTARGET_FIELD(batch, logits));
    const py::gil_scoped_release unlocked;
    cuda::dense_pass(call, workspace, stream);
    return true;
  }

  void sampled_pass(py::handle batch, py::handle table, py::handle rule, py::handle seeds,
                    py::handle updates, py::handle outputs) const {
    const SampledForward call =
        from_python::sampled_pass(batch, table, rule, seeds, updates, outputs);
    const int rows = call.batch.rows;
    py::object memory = py::none();
    if (!outputs.is_none()) memory = new_words(table, Workspace::words(rows, false));
    const Workspace workspace = Workspace::in(from_python::address<void>(memory), rows, false);
    const Stream stream = stream_of(seeds);
    const py::gil_scoped_release unlocked;
    cuda::sampled_pass(call, workspace, stream);
  }

  void commit(py::handle samples, py::handle updates, py::handle table) const {
    const Commit call = from_python::commit(samples, updates, table);
    const Stream stream = stream_of(samples);
    const py::gil_scoped_release unlocked;
    cuda::commit(call, stream);
  }

  void backward(py::handle gradient, py::handle factors, py::handle upstream,
                py::handle result) const {
    const Backward call = from_python::backward(gradient, factors, upstream, result);
    const Stream stream = stream_of(gradient);
    const py::gil_scoped_release unlocked;
    cuda::backward(call, stream);
  }

 private:
  // An int32 tensor on the table's device.
  static py::object new_words(py::handle table, int64_t words) {
    return usual::new_empty(SOFTTARGET_FIELD(table, visits), py::make_tuple(words));
  }

  // Asked at every call, since each thread has its own current stream and may change it.
  Stream stream_of(py::handle tensor) const {
    const int device = view_of(tensor).device_number;
    return {device, reinterpret_cast<void*>(current_stream_(device).cast<uintptr_t>())};
  }

  py::function current_stream_;
};

}  // namespace softtarget::cuda
