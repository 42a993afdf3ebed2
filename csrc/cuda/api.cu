// The only file that talks to the CUDA runtime.
#include <cuda_runtime.h>

#include <stdexcept>

#include "api.h"
#include "launches.cuh"

namespace softtarget::cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, which the next launch would otherwise report
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Launches kernels on a stream. The stream's device is current for the launcher's lifetime.
class Launcher {
 public:
  explicit Launcher(Stream stream) : stream_(stream) {
    check(cudaGetDevice(&callers_device_));
    if (callers_device_ != stream.device) check(cudaSetDevice(stream.device));
  }
  Launcher(const Launcher&) = delete;
  ~Launcher() {
    if (callers_device_ != stream_.device) cudaSetDevice(callers_device_);
  }

  int shared_budget() const {
    int bytes;
    check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
                                 stream_.device));
    return shared_memory_budget(bytes);
  }

  template <typename... Parameters, typename... Arguments>
  void operator()(void (*kernel)(Parameters...), LaunchShape shape,
                  const Arguments&... arguments) const {
    // Past 48 KB, static memory included, a kernel must opt in. The limit is the same at every
    // call, so that one host thread cannot lower it under another's launch.
    if (shape.shared_bytes > 48 * 1024 - kMaxStaticSharedBytes) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 shared_budget()));
    }
    const dim3 block(shape.group_size, shape.groups_per_block);
    kernel<<<shape.blocks, block, shape.shared_bytes, static_cast<cudaStream_t>(stream_.handle)>>>(
        arguments...);
    check(cudaGetLastError());
  }

 private:
  Stream stream_;
  int callers_device_;
};

}  // namespace

std::string probe(int device) {
  try {
    const Launcher on_device({device, nullptr});
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, reduce_rows));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

void dense_pass(const DenseForward& call, const Workspace& workspace, Stream stream) {
  launch_dense_pass(call, workspace, Launcher(stream));
}

void sampled_pass(const SampledForward& call, const Workspace& workspace, Stream stream) {
  launch_sampled_pass(call, workspace, Launcher(stream));
}

void commit(const Commit& call, Stream stream) { launch_commit(call, Launcher(stream)); }

void backward(const Backward& call, Stream stream) { launch_backward(call, Launcher(stream)); }

}  // namespace softtarget::cuda
