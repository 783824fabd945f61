#pragma once

#include <cstdint>
#include <string>

#include "bindings/tensorflow/c_api.h"

namespace roundel::tensorflow {

template <typename Value>
Value read_attr(
    const Function<void(TF_OpKernelConstruction*, const char*, Value*, TF_Status*)>& getter,
    TF_OpKernelConstruction* construction, const char* name) {
  const Status status;
  Value value{};
  getter(construction, name, &value, status.get());
  status.check();
  return value;
}

inline std::string read_text(TF_OpKernelConstruction* construction, const char* name) {
  const Status status;
  std::int32_t list_size = 0;
  std::int32_t bytes = 0;
  tf().attr_size(construction, name, &list_size, &bytes, status.get());
  status.check();
  std::string text(bytes, '\0');
  if (!text.empty()) tf().string_attr(construction, name, text.data(), text.size(), status.get());
  status.check();
  return text;
}

}  // namespace roundel::tensorflow
