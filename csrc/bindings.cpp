// The Python module. softtarget_ext/_native.pyi lists what it holds.
//
// Kernels run without the GIL. On a GPU too, since a launch blocks when the device's queue is full.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "cpu/driver.h"
#include "cuda/api.h"
#include "from_python.h"
#include "huge_pages.h"

namespace softtarget {
namespace {

template <typename Operands, typename... Arguments>
std::optional<Operands> try_to_read(Operands (*read)(Arguments...), Arguments... arguments) {
  try {
    return read(arguments...);
  } catch (const Unfit&) {
    return {};
  }
}

// A Python method that reads its operands and runs a kernel, or gives false.
template <typename Operands, typename... Arguments>
auto cpu_method(Operands (*read)(Arguments...), void (cpu::Driver::*run)(const Operands&) const) {
  return [=](const cpu::Driver& driver, Arguments... arguments) {
    const std::optional<Operands> operands = try_to_read(read, arguments...);
    if (!operands) return false;
    const py::gil_scoped_release unlocked;
    (driver.*run)(*operands);
    return true;
  };
}

py::object cpu_visit(const cpu::Driver& driver, py::handle batch, py::handle table, py::handle rule,
                     bool record, py::handle loss_dtype) {
  const auto steps = try_to_read(from_python::visit, batch, table, rule, record, loss_dtype);
  if (!steps) return py::bool_(false);
  {
    const py::gil_scoped_release unlocked;
    if (steps->dense) driver.dense_pass(*steps->dense);
    if (steps->sampled) driver.sampled_pass(*steps->sampled);
    if (steps->commit) driver.commit(*steps->commit);
  }
  return steps->outputs;
}

void bind_cpu(py::module_& module) {
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("ask_for_huge_pages", &ask_for_huge_pages);
  py::class_<cpu::Driver>(module, "CpuKernels", py::module_local())
      .def(py::init(
          [](const std::string& instruction_set, uintptr_t parallel_for, bool tiles_short_rows) {
            return cpu::Driver(instruction_set, reinterpret_cast<cpu::ParallelFor>(parallel_for),
                               tiles_short_rows);
          }))
      .def("visit", cpu_visit)
      .def("dense_pass", cpu_method(from_python::dense_pass, &cpu::Driver::dense_pass))
      .def("sampled_pass", cpu_method(from_python::sampled_pass, &cpu::Driver::sampled_pass))
      .def("commit", cpu_method(from_python::commit, &cpu::Driver::commit))
      .def("backward", cpu_method(from_python::backward, &cpu::Driver::backward))
      .def("transpose", cpu_method(from_python::transposition, &cpu::Driver::transpose));
}

#ifdef SOFTTARGET_CUDA_ARCHITECTURES
class CudaKernels {
 public:
  // `current_stream` takes a device's number, and gives the handle of its current stream.
  explicit CudaKernels(py::function current_stream) : current_stream_(std::move(current_stream)) {}

  py::object visit(py::handle batch, py::handle table, py::handle rule, bool record,
                   py::handle loss_dtype) const {
    const auto steps = try_to_read(from_python::visit, batch, table, rule, record, loss_dtype);
    if (!steps || (steps->dense && cuda::has_offset_input(*steps->dense))) return py::bool_(false);
    const py::object rates = SOFTTARGET_FIELD(rule, rates);
    const cuda::Stream stream = stream_of(rates);
    if (steps->dense) launch(*steps->dense, rates, stream);
    if (steps->sampled) launch(*steps->sampled, !loss_dtype.is_none(), rates, stream);
    if (steps->commit) launch(*steps->commit, stream);
    return steps->outputs;
  }

  bool dense_pass(py::handle batch, py::handle table, py::handle rule, bool record,
                  py::handle outputs) const {
    const auto operands = try_to_read(from_python::dense_pass, batch, table, rule, record, outputs);
    if (!operands || cuda::has_offset_input(*operands)) return false;
    const py::object rates = SOFTTARGET_FIELD(rule, rates);
    launch(*operands, rates, stream_of(rates));
    return true;
  }

  bool sampled_pass(py::handle batch, py::handle table_rows, py::handle rule, py::handle updates,
                    py::handle outputs) const {
    const auto operands =
        try_to_read(from_python::sampled_pass, batch, table_rows, rule, updates, outputs);
    if (!operands) return false;
    const py::object rates = SOFTTARGET_FIELD(rule, rates);
    launch(*operands, !outputs.is_none(), rates, stream_of(rates));
    return true;
  }

  bool commit(py::handle samples, py::handle updates, py::handle table) const {
    const auto operands = try_to_read(from_python::commit, samples, updates, table);
    if (operands) launch(*operands, stream_of(samples));
    return operands.has_value();
  }

  bool backward(py::handle gradient, py::handle factors, py::handle upstream,
                py::handle result) const {
    const auto operands = try_to_read(from_python::backward, gradient, factors, upstream, result);
    if (!operands) return false;
    const cuda::Stream stream = stream_of(gradient);
    const py::gil_scoped_release unlocked;
    cuda::backward(*operands, stream);
    return true;
  }

 private:
  // A workspace is made like `words`, a tensor of any 4-byte type. It is freed as soon as the
  // launches are queued, which is safe because torch reuses it only on their stream.
  static void launch(const DenseForward& pass, py::handle words, cuda::Stream stream) {
    const int rows = pass.batch.rows;
    const py::object memory = new_empty(words, py::make_tuple(cuda::Workspace::words(rows, true)));
    const auto workspace = cuda::Workspace::in(view_of(memory).address<void>(), rows, true);
    const py::gil_scoped_release unlocked;
    cuda::dense_pass(pass, workspace, stream);
  }

  static void launch(const SampledForward& pass, bool has_outputs, py::handle words,
                     cuda::Stream stream) {
    const int rows = pass.batch.rows;
    py::object memory;
    if (has_outputs) memory = new_empty(words, py::make_tuple(cuda::Workspace::words(rows, false)));
    void* const address = memory ? view_of(memory).address<void>() : nullptr;
    const py::gil_scoped_release unlocked;
    cuda::sampled_pass(pass, cuda::Workspace::in(address, rows, false), stream);
  }

  static void launch(const Commit& commit, cuda::Stream stream) {
    const py::gil_scoped_release unlocked;
    cuda::commit(commit, stream);
  }

  // Asked at every call, since each thread has its own current stream and may change it.
  cuda::Stream stream_of(py::handle tensor) const {
    const int device = view_of(tensor).device_number;
    return {device, reinterpret_cast<void*>(current_stream_(device).cast<uintptr_t>())};
  }

  py::function current_stream_;
};

void bind_cuda(py::module_& module) {
  module.attr("cuda_architectures") = SOFTTARGET_CUDA_ARCHITECTURES;
  module.def("cuda_probe", &cuda::probe);
  py::class_<CudaKernels>(module, "CudaKernels", py::module_local())
      .def(py::init<py::function>())
      .def("visit", &CudaKernels::visit)
      .def("dense_pass", &CudaKernels::dense_pass)
      .def("sampled_pass", &CudaKernels::sampled_pass)
      .def("commit", &CudaKernels::commit)
      .def("backward", &CudaKernels::backward);
}
#else
void bind_cuda(py::module_& module) { module.attr("cuda_architectures") = ""; }
#endif

}  // namespace
}  // namespace softtarget

PYBIND11_MODULE(_native, module) {
  softtarget::Torch::get();
  module.attr("compiler") = SOFTTARGET_COMPILER;
  module.def("is_batch", &softtarget::from_python::is_batch);
  softtarget::bind_cpu(module);
  softtarget::bind_cuda(module);
}
