// What XLA and the Python loaders see of this library.

#include <algorithm>
#include <array>
#include <new>
#include <string>
#include <string_view>

#include "bindings/xla/abi.h"
#include "bindings/xla/collectives.h"
#include "bindings/xla/replicas.h"
#include "roundel/errors.h"
#include "roundel/export.h"

namespace roundel::xla {
namespace {

/// Some runtimes ask a handler for its version without saying theirs. If we are registering with
/// one, this is its table.
thread_local const abi::Api* registering_with = nullptr;

/// A runtime refuses a version newer than its own, and in time drops old ones.
void describe_handler(const abi::Api* api, abi::Metadata& metadata) {
  metadata.version.major = abi::kMajorVersion;
  metadata.version.minor = std::clamp(api == nullptr ? 0 : api->version.minor,
                                      abi::kOldestMinorVersion, abi::kNewestMinorVersion);
  metadata.traits = 0;
}

abi::Error* to_error(const abi::Api& api, abi::ErrorCode code, const std::exception& error) {
  abi::NewError arguments{
      .header = {.struct_size = sizeof(arguments)}, .message = error.what(), .code = code};
  return api.create_error(&arguments);
}

template <void (*Run)(const Call&)>
abi::Error* handle(abi::CallFrame* frame) noexcept {
  for (abi::Extension* each = frame->header.extensions; each != nullptr; each = each->next) {
    if (each->type != abi::ExtensionType::kMetadata) continue;
    describe_handler(registering_with != nullptr ? registering_with : frame->api,
                     *reinterpret_cast<abi::MetadataExtension*>(each)->metadata);
    return nullptr;
  }
  if (frame->stage != abi::Stage::kExecute) return nullptr;

  // The codes are those that Horovod's TensorFlow kernels give.
  try {
    Run(Call(*frame));
    return nullptr;
  } catch (const UsageError& error) {
    return to_error(*frame->api, abi::ErrorCode::kInvalidArgument, error);
  } catch (const MismatchError& error) {
    return to_error(*frame->api, abi::ErrorCode::kFailedPrecondition, error);
  } catch (const NotInitializedError& error) {
    return to_error(*frame->api, abi::ErrorCode::kFailedPrecondition, error);
  } catch (const std::bad_alloc& error) {
    return to_error(*frame->api, abi::ErrorCode::kResourceExhausted, error);
  } catch (const std::exception& error) {
    return to_error(*frame->api, abi::ErrorCode::kUnknown, error);
  }
}

struct Target {
  std::string_view name;
  abi::Handler* handler;
};

constexpr std::array kTargets{
    Target{.name = "roundel_allreduce", .handler = handle<allreduce>},
    Target{.name = "roundel_reduce", .handler = handle<reduce>},
    Target{.name = "roundel_broadcast", .handler = handle<broadcast>},
    Target{.name = "roundel_allgather", .handler = handle<allgather>},
    Target{.name = "roundel_alltoall", .handler = handle<alltoall>},
    Target{.name = "roundel_reducescatter", .handler = handle<reducescatter>},
    Target{.name = "roundel_barrier", .handler = handle<barrier>},
    Target{.name = "roundel_check_replicas", .handler = handle<check_replicas>},
};

abi::Text to_text(std::string_view text) { return {.data = text.data(), .size = text.size()}; }

std::string take_message(const abi::Api& api, abi::Error* error) {
  abi::ErrorDetails details{.header = {.struct_size = sizeof(details)}, .error = error};
  api.describe_error(&details);
  std::string message = details.message;
  abi::SpentError spent{.header = {.struct_size = sizeof(spent)}, .error = error};
  api.destroy_error(&spent);
  return message;
}

/// Returns why it failed, or nothing.
std::string register_targets(const abi::Api& api) {
  if (api.version.major != abi::kMajorVersion) {
    return "XLA's foreign function interface has the unknown major version " +
           std::to_string(api.version.major);
  }
  for (const auto& [name, handler] : kTargets) {
    abi::Registration registration{.header = {.struct_size = sizeof(registration)},
                                   .name = to_text(name),
                                   .platform = to_text("Host"),
                                   .execute = handler};
    registering_with = &api;
    abi::Error* error = api.register_handler(&registration);
    registering_with = nullptr;
    if (error != nullptr) return take_message(api, error);
  }
  return {};
}

}  // namespace

/// The handler of the custom call `name`, or null. For frameworks that register it themselves.
extern "C" ROUNDEL_API abi::Handler* roundel_xla_handler(const char* name) {
  const auto* target = std::ranges::find(kTargets, name, &Target::name);
  return target == kTargets.end() ? nullptr : target->handler;
}

/// Registers every handler for the CPU, given a runtime's XLA_FFI_Api table. Returns null, or why
/// it failed: text that lasts until this thread calls again.
extern "C" ROUNDEL_API const char* roundel_xla_register(const abi::Api* api) {
  thread_local std::string failure;
  failure = register_targets(*api);
  return failure.empty() ? nullptr : failure.c_str();
}

}  // namespace roundel::xla
