#include "bindings/python/library.h"

#include <array>

namespace nb = nanobind;

namespace roundel::python {
namespace {

int export_tensor(PyObject* self, Py_buffer* buffer, int flags) {
  const Tensor& tensor = *nb::inst_ptr<Tensor>(self);
  const std::size_t bytes = element_count(tensor.shape()) * size_of(tensor.dtype());
  return PyBuffer_FillInfo(buffer, self, tensor.data(), static_cast<Py_ssize_t>(bytes), 0, flags);
}

}  // namespace

void bind_library(nb::module_& module) {
  const nb::class_<Library> library(module, "Library", "Reads and makes one library's arrays.");

  static const std::array<PyType_Slot, 2> slots{
      {{.slot = Py_bf_getbuffer, .pfunc = reinterpret_cast<void*>(export_tensor)}, {}}};
  const nb::class_<Tensor> buffer(module, "Buffer", nb::type_slots(slots.data()),
                                  "The memory behind an array that a collective returned.");

  module.def("cuda_available", &cuda_available);
  module.def("ipc_launches", &ipc_launches);
  module.def("nccl_launches", &nccl_launches);
  module.def("nccl_version", &nccl_version);
}

}  // namespace roundel::python
