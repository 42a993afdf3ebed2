// The CUDA kernels as the rest of the module sees them. Nothing here waits for the device.
#pragma once

#include <string>

#include "../operands.h"

namespace softtarget::cuda {

struct Stream {
  int device;
  void* handle;
};

// Device memory, [rows] each.
struct Workspace {
  int32_t* previous;  // see links.h
  int32_t* next;
  float* losses;
  float* shares;  // of the mean's divisor
};

// Why the kernels cannot run on this device; empty if they can.
std::string probe(int device);

// `is_linked` says that the caller has filled in the links.
void dense_pass(const DenseForward& call, const Workspace& workspace, bool is_linked,
                Stream stream);
void backward(const Backward& call, Stream stream);

}  // namespace softtarget::cuda
