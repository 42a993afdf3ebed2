// The host interface of the CUDA kernels. No function here synchronises with the device.
#pragma once

#include <string>

#include "../operands.h"

namespace softtarget::cuda {

struct Stream {
  int device;
  void* handle;  // a cudaStream_t
};

// Device memory, [rows] each. The sampled pass has no links, and without outputs needs nothing.
struct Workspace {
  int32_t* previous;  // see links.h
  int32_t* next;
  float* losses;
  float* shares;  // each row's term of the mean's divisor
};

// Why the kernels cannot run on this device; empty if they can.
std::string probe(int device);

// `is_linked` says that the caller has filled in the links.
void dense_pass(const DenseForward& call, const Workspace& workspace, bool is_linked,
                Stream stream);
void sampled_pass(const SampledForward& call, const Workspace& workspace, Stream stream);
void commit(const Commit& call, Stream stream);
void backward(const Backward& call, Stream stream);

}  // namespace softtarget::cuda
