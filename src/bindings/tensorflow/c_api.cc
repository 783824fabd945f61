#include "bindings/tensorflow/c_api.h"

#include <dlfcn.h>

#include <new>

#include <fmt/format.h>

#include "roundel/errors.h"

namespace roundel::tensorflow {
namespace {

constexpr const char* kLibrary = "libtensorflow_framework.so.2";

}  // namespace

void* find_symbol(const char* name) {
  // TensorFlow loads its libraries with RTLD_LOCAL, so the global scope does not have them.
  static void* const library = dlopen(kLibrary, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) throw Error(fmt::format("this process has not loaded {}", kLibrary));
  return dlsym(library, name);
}

void* require_symbol(const char* name) {
  void* address = find_symbol(name);
  if (address == nullptr) throw Error(fmt::format("{} has no function {}", kLibrary, name));
  return address;
}

const char* tensorflow_version() {
  void* const runtime = dlopen("libtensorflow_cc.so.2", RTLD_LAZY | RTLD_NOLOAD);
  void* const function = runtime == nullptr ? nullptr : dlsym(runtime, "TF_Version");
  return function == nullptr ? nullptr : reinterpret_cast<const char* (*)()>(function)();
}

const Api& tf() {
  static const Api api;
  return api;
}

const AsyncApi& tf_async() {
  static const AsyncApi api;
  return api;
}

Status::Status(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const StatusError& cause) {
    tf().set_status(get(), cause.code(), cause.what());
  } catch (const UsageError& cause) {
    tf().set_status(get(), Code::kInvalidArgument, cause.what());
  } catch (const MismatchError& cause) {
    tf().set_status(get(), Code::kFailedPrecondition, cause.what());
  } catch (const NotInitializedError& cause) {
    tf().set_status(get(), Code::kFailedPrecondition, cause.what());
  } catch (const std::bad_alloc& cause) {
    tf().set_status(get(), Code::kResourceExhausted, cause.what());
  } catch (const std::exception& cause) {
    tf().set_status(get(), Code::kUnknown, cause.what());
  }
}

void Status::check() const {
  const Code code = tf().status_code(get());
  if (code != Code::kOk) throw StatusError(code, tf().status_message(get()));
}

}  // namespace roundel::tensorflow
