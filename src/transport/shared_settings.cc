#include "transport/shared_settings.h"

#include <array>
#include <string>

#include <fmt/core.h>

#include "roundel/errors.h"

namespace roundel {
namespace {

/// Changes with the layout of shared memory or of any message.
constexpr std::uint64_t kProtocol = 6;

}  // namespace

SharedSettings::SharedSettings(const Config& config)
    : protocol(kProtocol),
      staging_bytes(config.staging_bytes),
      direct_read(static_cast<std::uint64_t>(config.direct_read)),
      bucket_bytes(config.bucket_bytes.value_or(-1)),
      gpu_transport(static_cast<std::uint64_t>(config.gpu_transport)),
      gpu_staging_bytes(config.gpu_staging_bytes) {}

void require_same_settings(const SharedSettings& ours, int our_rank, const SharedSettings& theirs,
                           int their_rank) {
  const auto require_same = [&](std::string_view what, auto value_in) {
    if (value_in(ours) == value_in(theirs)) return;
    throw MismatchError(fmt::format("the ranks disagree on {}: rank {} has {}, rank {} has {}",
                                    what, our_rank, value_in(ours), their_rank, value_in(theirs)));
  };
  require_same("Roundel's protocol version", [](const auto& each) { return each.protocol; });
  require_same("ROUNDEL_STAGING_BYTES", [](const auto& each) { return each.staging_bytes; });
  require_same("ROUNDEL_DIRECT_READ", [](const auto& each) {
    return std::array<std::string_view, 3>{"auto", "never", "always"}.at(each.direct_read);
  });
  require_same("ROUNDEL_FUSION_THRESHOLD", [](const auto& each) {
    return each.bucket_bytes < 0 ? "none" : std::to_string(each.bucket_bytes);
  });
  require_same("ROUNDEL_GPU_TRANSPORT", [](const auto& each) {
    return std::array<std::string_view, 3>{"auto", "ipc", "host"}.at(each.gpu_transport);
  });
  require_same("ROUNDEL_GPU_STAGING_BYTES",
               [](const auto& each) { return each.gpu_staging_bytes; });
}

}  // namespace roundel
