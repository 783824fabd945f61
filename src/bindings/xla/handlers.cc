// What XLA and the Python loaders see of this library.

#include <algorithm>
#include <array>
#include <new>
#include <string>
#include <string_view>

#include "bindings/xla/abi.h"
#include "bindings/xla/collectives.h"
#include "bindings/xla/host_call.h"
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

abi::Text to_text(std::string_view text) { return {.data = text.data(), .size = text.size()}; }

std::string take_message(const abi::Api& api, abi::Error* error) {
  abi::ErrorDetails details{.header = {.struct_size = sizeof(details)}, .error = error};
  api.describe_error(&details);
  std::string message = details.message;
  abi::SpentError spent{.header = {.struct_size = sizeof(spent)}, .error = error};
  api.destroy_error(&spent);
  return message;
}

CudaStream stream_of(const abi::CallFrame& frame) {
  abi::StreamQuery query{.header = {.struct_size = sizeof(query)}, .context = frame.context};
  if (abi::Error* error = frame.api->get_stream(&query))
    throw Error(take_message(*frame.api, error));
  return {gpu_of_stream(query.stream), query.stream};
}

template <void (*Run)(const Call&), bool kOnGpu>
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
    Run(Call(*frame, kOnGpu ? std::optional(stream_of(*frame)) : std::nullopt));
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
  abi::Handler* on_host;
  abi::Handler* on_gpu;
};

template <void (*Run)(const Call&)>
constexpr Target target(std::string_view name) {
  return {name, handle<Run, false>, handle<Run, true>};
}

constexpr std::array kTargets{
    target<allgather>("roundel_allgather"),
    target<allreduce>("roundel_allreduce"),
    target<alltoall>("roundel_alltoall"),
    target<barrier>("roundel_barrier"),
    target<broadcast>("roundel_broadcast"),
    target<call_host>("roundel_call_host"),
    target<check_replicas>("roundel_check_replicas"),
    target<reduce>("roundel_reduce"),
    target<reducescatter>("roundel_reducescatter"),
};

}  // namespace

/// The handler of the custom call `name`, for the CPU or for CUDA, or null.
extern "C" ROUNDEL_API abi::Handler* roundel_xla_handler(const char* name, bool on_cuda) {
  const auto* found = std::ranges::find(kTargets, name, &Target::name);
  if (found == kTargets.end()) return nullptr;
  return on_cuda ? found->on_gpu : found->on_host;
}

/// For a framework that offers only its XLA_FFI_Api table. Returns null, or why it failed: text
/// that lasts until this thread calls again.
extern "C" ROUNDEL_API const char* roundel_xla_register(const abi::Api* api, const char* name,
                                                        const char* platform,
                                                        abi::Handler* handler) {
  thread_local std::string failure;
  if (api->version.major != abi::kMajorVersion) {
    failure = "XLA's foreign function interface has the unknown major version " +
              std::to_string(api->version.major);
    return failure.c_str();
  }
  abi::Registration registration{.header = {.struct_size = sizeof(registration)},
                                 .name = to_text(name),
                                 .platform = to_text(platform),
                                 .execute = handler};
  registering_with = api;
  abi::Error* error = api->register_handler(&registration);
  registering_with = nullptr;
  if (error == nullptr) return nullptr;
  failure = take_message(*api, error);
  return failure.c_str();
}

}  // namespace roundel::xla
