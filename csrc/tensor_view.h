// Reads a torch tensor's address, shape and type through DLPack's C exchange API.
//
// So the build needs no torch, and one binary serves every version of it from 2.11.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <initializer_list>

// A Python string, interned once.
#define SOFTTARGET_NAME(name)                                            \
  [] {                                                                   \
    static PyObject* const interned = PyUnicode_InternFromString(#name); \
    return pybind11::handle(interned);                                   \
  }()
#define SOFTTARGET_FIELD(owner, name) pybind11::object((owner).attr(SOFTTARGET_NAME(name)))

namespace softtarget {

namespace py = pybind11;

// DLDataType, of the DLPack specification's major version 1.
struct ElementType {
  uint8_t code, bits;
  uint16_t lanes;

  bool operator==(ElementType other) const { return code == other.code && bits == other.bits; }
};

constexpr ElementType kInt32 = {0, 32, 1}, kInt64 = {0, 64, 1}, kFloat32 = {2, 32, 1},
                      kFloat16 = {2, 16, 1}, kBFloat16 = {4, 16, 1};

constexpr int32_t kCpu = 1;  // DLDeviceType

// DLTensor. It is valid while its tensor lives and is not resized.
struct TensorView {
  void* data;
  int32_t device_type, device_number;
  int32_t dimensions;
  ElementType type;
  const int64_t* shape;
  const int64_t* strides;  // in elements
  uint64_t byte_offset;

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int at = dimensions - 1; strides && at >= 0; expected *= shape[at--]) {
      if (shape[at] != 1 && strides[at] != expected) return false;
    }
    return true;
  }
};

struct Torch {
  // DLPackExchangeAPI, as far as the function that is used.
  struct ExchangeApi {
    uint32_t major_version, minor_version;
    void *previous, *allocate, *export_owning, *import_owning;
    int (*view)(void* tensor, TensorView* out);
  };

  py::object tensor_type = py::module_::import("torch").attr("Tensor");
  // Looked up once, since a small batch's call would notice.
  py::object is_autocast_enabled = py::module_::import("torch").attr("is_autocast_enabled"),
             is_neg = tensor_type.attr("is_neg"), new_empty = tensor_type.attr("new_empty"),
             storage_offset = tensor_type.attr("storage_offset"),
             untyped_storage = tensor_type.attr("untyped_storage");
  const ExchangeApi* api = py::capsule(tensor_type.attr("__dlpack_c_exchange_api__"));

  // Call it first as the module loads, so that an unfit torch is an ImportError.
  static const Torch& get() {
    static const Torch* const torch = new Torch;  // never destroyed: Python may be gone by then
    if (torch->api->major_version != 1 || !torch->api->view) {
      throw py::import_error("this torch has a DLPack exchange API other than version 1");
    }
    return *torch;
  }
};

inline TensorView view_of(py::handle tensor) {
  TensorView view;
  if (Torch::get().api->view(tensor.ptr(), &view) != 0) throw py::error_already_set();
  return view;
}

}  // namespace softtarget
