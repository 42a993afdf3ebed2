// The Python module. softtarget_ext/_native.pyi lists what it holds.
#include "cuda/bindings.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/driver.h"
#include "from_python.h"
#include "huge_pages.h"
#include "usual_call.h"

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

py::object cpu_usual_forward(const cpu::Driver& driver, py::handle logits, py::handle labels,
                             py::handle samples, py::tuple table, py::handle rates,
                             py::handle weight, py::handle options, int64_t classes) {
  const usual::Arguments given = {logits, labels, samples, table, rates, weight, options, classes};
  const std::optional<usual::Operands> operands = usual::forward_operands(given);
  if (!operands) return py::none();
  usual::Call call(given, *operands);
  if (operands->dense.ema) {
    const py::gil_scoped_release unlocked;
    driver.dense_pass(call.dense_pass());
  } else {
    const auto [pass, commit] = call.sampled_pass_and_commit();
    const py::gil_scoped_release unlocked;
    driver.sampled_pass(pass);
    driver.commit(commit);
  }
  return call.result();
}

py::object cpu_usual_backward(const cpu::Driver& driver, py::handle logits, py::handle gradient,
                              py::handle factors, py::handle upstream, bool may_overwrite) {
  return usual::backward(logits, gradient, factors, upstream, may_overwrite,
                         [&](const Backward& call) { driver.backward(call); });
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
      .def("usual_forward", cpu_usual_forward)
      .def("usual_backward", cpu_usual_backward)
      .def("dense_pass", cpu_method(from_python::dense_pass, &cpu::Driver::dense_pass))
      .def("sampled_pass", cpu_method(from_python::sampled_pass, &cpu::Driver::sampled_pass))
      .def("transpose", cpu_method(from_python::transposition, &cpu::Driver::transpose))
      .def("commit", cpu_method(from_python::commit, &cpu::Driver::commit))
      .def("backward", cpu_method(from_python::backward, &cpu::Driver::backward));
}

#ifdef SOFTTARGET_CUDA_ARCHITECTURES
void bind_cuda(py::module_& module) {
  module.attr("cuda_architectures") = SOFTTARGET_CUDA_ARCHITECTURES;
  module.def("cuda_probe", &cuda::probe);
  py::class_<cuda::Kernels>(module, "CudaKernels", py::module_local())
      .def(py::init<py::function>())
      .def("usual_forward", &cuda::Kernels::usual_forward)
      .def("usual_backward", &cuda::Kernels::usual_backward)
      .def("dense_pass", &cuda::Kernels::dense_pass)
      .def("sampled_pass", &cuda::Kernels::sampled_pass)
      .def("commit", &cuda::Kernels::commit)
      .def("backward", &cuda::Kernels::backward);
}
#else
void bind_cuda(py::module_& module) { module.attr("cuda_architectures") = ""; }
#endif

}  // namespace
}  // namespace softtarget

PYBIND11_MODULE(_native, module) {
  softtarget::Torch::get();
  module.attr("compiler") = SOFTTARGET_COMPILER;
  module.def("is_usual_transposition", &softtarget::usual::transposition);
  softtarget::bind_cpu(module);
  softtarget::bind_cuda(module);
}
