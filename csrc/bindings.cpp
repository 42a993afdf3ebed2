// The Python module. softtarget_ext/_native.pyi lists what it holds.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/driver.h"
#include "cuda/api.h"
#include "from_python.h"
#include "usual_operands.h"

namespace softtarget {
namespace {

// A Python method that reads its operands, and then runs a kernel without the GIL.
template <typename Call, typename... Arguments>
auto cpu_method(Call (*read)(Arguments...), void (cpu::Driver::*run)(const Call&) const) {
  return [=](const cpu::Driver& driver, Arguments... arguments) {
    const Call call = read(arguments...);
    const py::gil_scoped_release unlocked;
    (driver.*run)(call);
  };
}

void bind_cpu(py::module_& module) {
  module.def("instruction_sets", &cpu::instruction_sets);
  py::class_<cpu::Driver>(module, "CpuKernels", py::module_local())
      .def(py::init([](const std::string& instruction_set, uintptr_t parallel_for) {
        return cpu::Driver(instruction_set, reinterpret_cast<cpu::ParallelFor>(parallel_for));
      }))
      .def("dense_pass", cpu_method(from_python::dense_pass, &cpu::Driver::dense_pass))
      .def("sampled_pass", cpu_method(from_python::sampled_pass, &cpu::Driver::sampled_pass))
      .def("commit", cpu_method(from_python::commit, &cpu::Driver::commit))
      .def("backward", cpu_method(from_python::backward, &cpu::Driver::backward));
}

#ifdef SOFTTARGET_CUDA_ARCHITECTURES
// The GIL is released here too, since a launch blocks when the device's queue is full.
void bind_cuda(py::module_& module) {
  using Handle = py::handle;
  module.attr("cuda_architectures") = SOFTTARGET_CUDA_ARCHITECTURES;
  module.def("cuda_probe", &cuda::probe);
  module.def("cuda_workspace_words", &cuda::Workspace::words);
  module.def("cuda_dense_pass", [](Handle batch, Handle table, Handle rule, bool record,
                                   Handle outputs, Handle memory, int device, uintptr_t stream) {
    const DenseForward call = from_python::dense_pass(batch, table, rule, record, outputs);
    if (cuda::has_offset_input(call)) return false;
    const auto workspace =
        cuda::Workspace::in(from_python::address<void>(memory), call.batch.rows, true);
    const py::gil_scoped_release unlocked;
    cuda::dense_pass(call, workspace, {device, reinterpret_cast<void*>(stream)});
    return true;
  });
  module.def("cuda_sampled_pass",
             [](Handle batch, Handle table, Handle rule, Handle seeds, Handle updates,
                Handle outputs, Handle memory, int device, uintptr_t stream) {
               const SampledForward call =
                   from_python::sampled_pass(batch, table, rule, seeds, updates, outputs);
               const auto workspace =
                   cuda::Workspace::in(from_python::address<void>(memory), call.batch.rows, false);
               const py::gil_scoped_release unlocked;
               cuda::sampled_pass(call, workspace, {device, reinterpret_cast<void*>(stream)});
             });
  module.def("cuda_commit",
             [](Handle samples, Handle updates, Handle table, int device, uintptr_t stream) {
               const Commit call = from_python::commit(samples, updates, table);
               const py::gil_scoped_release unlocked;
               cuda::commit(call, {device, reinterpret_cast<void*>(stream)});
             });
  module.def("cuda_backward", [](Handle gradient, Handle factors, Handle upstream, Handle result,
                                 int device, uintptr_t stream) {
    const Backward call = from_python::backward(gradient, factors, upstream, result);
    const py::gil_scoped_release unlocked;
    cuda::backward(call, {device, reinterpret_cast<void*>(stream)});
  });
}
#else
void bind_cuda(py::module_& module) { module.attr("cuda_architectures") = ""; }
#endif

}  // namespace
}  // namespace softtarget

PYBIND11_MODULE(_native, module) {
  softtarget::Torch::get();
  module.attr("compiler") = SOFTTARGET_COMPILER;
  module.def("is_usual_forward", &softtarget::usual::forward);
  module.def("is_usual_backward", &softtarget::usual::backward);
  softtarget::bind_cpu(module);
  softtarget::bind_cuda(module);
}
