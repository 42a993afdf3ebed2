// Reads a torch tensor's address, shape and type through DLPack's C exchange API.
//
// So the build needs no torch, and one binary serves every version of it from 2.11.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>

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

// Thrown for an operand that a kernel cannot take.
struct Unfit {};

inline void require(bool condition) {
  if (!condition) throw Unfit{};
}

// DLTensor. It is valid while its tensor lives and is not resized.
struct TensorView {
  void* data;
  int32_t device_type, device_number;
  int32_t dimensions;
  ElementType type;
  const int64_t* shape;
  const int64_t* strides;  // in elements
  uint64_t byte_offset;

  template <typename T>
  T* address() const {
    return reinterpret_cast<T*>(static_cast<char*>(data) + byte_offset);
  }

  bool is_empty() const { return std::count(shape, shape + dimensions, 0) > 0; }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int at = dimensions - 1; at >= 0; expected *= shape[at--]) {
      if (shape[at] != 1 && strides[at] != expected) return is_empty();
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
  py::object float32 = py::module_::import("torch").attr("float32"),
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
  const Torch& torch = Torch::get();
  require(
      PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr())));
  TensorView view;
  if (torch.api->view(tensor.ptr(), &view) != 0) {  // sparse, meta, batched and so on
    PyErr_Clear();
    throw Unfit{};
  }
  require(view.data || view.is_empty());
  return view;
}

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// By keyword: torch would first try to read a positional tuple as an integer, and raise.
inline py::object new_empty(py::handle like, const py::tuple& shape) {
  static PyObject* const keywords = py::make_tuple(SOFTTARGET_NAME(size)).release().ptr();
  PyObject* const arguments[] = {like.ptr(), shape.ptr()};
  return checked(PyObject_Vectorcall(Torch::get().new_empty.ptr(), arguments, 1, keywords));
}

// What DLPack does not show: a lazy negation, and storage that has been freed or cut short.
inline bool is_in_memory(py::handle tensor, const TensorView& view) {
  if (view.is_empty()) return true;
  const Torch& torch = Torch::get();
  const auto call = [&](py::handle method) {
    return checked(PyObject_CallOneArg(method.ptr(), tensor.ptr()));
  };
  if (call(torch.is_neg).ptr() != Py_False) return false;
  int64_t last = PyLong_AsLongLong(call(torch.storage_offset).ptr());
  for (int at = 0; at < view.dimensions; ++at) last += (view.shape[at] - 1) * view.strides[at];
  const py::object storage = call(torch.untyped_storage);
  const py::object bytes =
      checked(PyObject_CallMethodNoArgs(storage.ptr(), SOFTTARGET_NAME(nbytes).ptr()));
  return (last + 1) * (view.type.bits / 8) <= PyLong_AsLongLong(bytes.ptr());
}

}  // namespace softtarget
