#pragma once

#include <dlpack/dlpack.h>

#include "core/error.h"
#include "tools/python/binding.h"

// Tensors in a GPU's memory cross as DLPack capsules.
namespace ulpgate::python {

inline constexpr const char* kCapsuleName = "dltensor";

inline DLDataType to_dlpack_type(Format format) {
  constexpr std::uint8_t kBool = 6;  // since DLPack 0.8
  const std::uint8_t code = format == Format::boolean
                                ? kBool
                                : static_cast<std::uint8_t>(format == Format::bf16 ? kDLBfloat : kDLFloat);
  return {code, static_cast<std::uint8_t>(8 * get_storage(format).byte_count), 1};
}

// Borrows the tensor, so the capsule must outlive the view.
inline TensorView from_capsule(const py::capsule& capsule, const Device* device) {
  const auto* managed =
      static_cast<const DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  if (managed == nullptr) throw py::error_already_set();
  const DLTensor& tensor = managed->dl_tensor;
  Shape shape(tensor.shape, tensor.shape + tensor.ndim);
  Shape strides = tensor.strides == nullptr ? get_row_major_strides(shape)
                                            : Shape(tensor.strides, tensor.strides + tensor.ndim);
  for (const Format format : {Format::bf16, Format::fp16, Format::fp32, Format::fp64, Format::boolean}) {
    const DLDataType type = to_dlpack_type(format);
    if (type.code == tensor.dtype.code && type.bits == tensor.dtype.bits && type.lanes == tensor.dtype.lanes)
      return {format, std::move(shape), std::move(strides),
              device, nullptr,          static_cast<const std::byte*>(tensor.data) + tensor.byte_offset};
  }
  fail("a CUDA tensor has DLPack type {} of {} bits; expected bfloat16, float16 or float32",
       tensor.dtype.code, tensor.dtype.bits);
}

inline py::capsule to_capsule(TensorView view, int device_index) {
  struct Export {
    TensorView view;
    std::optional<DLManagedTensor> managed = {};
  };
  auto* exported = new Export{std::move(view)};
  TensorView& tensor = exported->view;
  DLManagedTensor& managed = exported->managed.emplace(
      DLManagedTensor{{const_cast<std::byte*>(tensor.data),
                       {kDLCUDA, device_index},
                       static_cast<int>(tensor.shape.size()),
                       to_dlpack_type(tensor.dtype),
                       tensor.shape.data(),
                       tensor.strides.data(),
                       0},
                      exported,
                      [](DLManagedTensor* self) { delete static_cast<Export*>(self->manager_ctx); }});
  // A consumer renames the capsule, and then calls the deleter itself.
  return py::capsule{&managed, kCapsuleName, [](PyObject* capsule) {
                       if (PyCapsule_IsValid(capsule, kCapsuleName) == 0) return;
                       auto* unused =
                           static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, kCapsuleName));
                       unused->deleter(unused);
                     }};
}

// A back end, with the index that DLPack needs.
struct Gpu {
  Gpu(int device_index, std::uintptr_t stream)
      : index(device_index), backend(std::make_shared<Cuda>(device_index, std::bit_cast<void*>(stream))) {}

  int index;
  std::shared_ptr<const Cuda> backend;
};

}  // namespace ulpgate::python
