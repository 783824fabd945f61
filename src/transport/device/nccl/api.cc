#include "transport/device/nccl/api.h"

#include <string_view>

#include <fmt/core.h>

#include "roundel/cuda.h"

namespace roundel::nccl {

const Api& api() { return load_once<Api>(); }

std::string name_version(int version) {
  const int major_unit = version < 10000 ? 1000 : 10000;  // The encoding changed in 2.9.
  return fmt::format("{}.{}.{}", version / major_unit, version % major_unit / 100, version % 100);
}

Api::Api() {
  if (ncclGetVersion.unchecked(&version) != kSuccess || version < kOldestVersion) {
    throw Error(fmt::format("NCCL has the version {}, and the oldest that will do is {}",
                            name_version(version), name_version(kOldestVersion)));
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

int roundel::nccl_version() {
  try {
    return nccl::api().version;
  } catch (const Error&) {
    return 0;
  }
}
