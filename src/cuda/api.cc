#include "cuda/api.h"

#include <fmt/core.h>

namespace roundel::cuda {

const Api& api() { return load_once<Api>(); }

void Api::check(const char* function, int result) {
  if (result == kSuccess) return;
  const char* text = nullptr;
  api().cuGetErrorString.unchecked(result, &text);
  throw Error(fmt::format("{} failed with CUDA error {}: {}", function, result,
                          text == nullptr ? "unknown" : text));
}

}  // namespace roundel::cuda
