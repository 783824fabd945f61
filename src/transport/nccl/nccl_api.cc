#include "transport/nccl/nccl_api.h"

#include <string_view>

#include <fmt/core.h>

namespace roundel::nccl {

const Api& api() { return load_once<Api>(); }

Api::Api() {
  if (ncclGetVersion.unchecked(&version) != kSuccess || version < kOldestVersion) {
    throw Error(fmt::format("NCCL has the version {}, and the oldest that will do is {}", version,
                            kOldestVersion));
  }
}

void Api::check(const char* function, int result) {
  if (result == kSuccess || result == kInProgress) return;
  const char* last = api().last_error(nullptr);
  const std::string_view detail = last == nullptr ? "" : last;
  throw Error(fmt::format("{} failed with NCCL error {}: {}{}{}", function, result,
                          api().error_string(result), detail.empty() ? "" : "; ", detail));
}

}  // namespace roundel::nccl
