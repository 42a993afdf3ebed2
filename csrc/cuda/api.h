// The host interface of the CUDA kernels. No function here synchronises with the device.
#pragma once

#include <string>

#include "../operands.h"
#include "alignment.h"
#include "workspace.h"

namespace softtarget::cuda {

struct Stream {
  int device;
  void* handle;  // a cudaStream_t
};

// Why the kernels cannot run on this device; empty if they can.
std::string probe(int device);

void dense_pass(const DenseForward& call, const Workspace& workspace, Stream stream);
void sampled_pass(const SampledForward& call, const Workspace& workspace, Stream stream);
void commit(const Commit& call, Stream stream);
void backward(const Backward& call, Stream stream);

}  // namespace softtarget::cuda
