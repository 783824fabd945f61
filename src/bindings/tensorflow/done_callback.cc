// TensorFlow hands out `done` in two ways, and only its version says which:
//  - from 2.22 it allocates it, and frees it in TF_RunAsyncOpKernelDoneCallback;
//  - up to 2.21 it points at a std::function<void()> in the caller's stack frame, which is gone
//  once
//    the compute function returns. The only way to keep it is to copy that C++ object.
// So only past releases are read as C++ objects, and every later one is used through its C API.
#include "bindings/tensorflow/done_callback.h"

#include <cstdint>
#include <cstring>
#include <string_view>

namespace roundel::tensorflow {
namespace {

enum class Lifetime : std::uint8_t { kUnknown, kUntilReturn, kUntilRun };

Lifetime find_lifetime() {
  const char* version = tensorflow_version();
  if (version == nullptr) return Lifetime::kUnknown;
  // The change lies among the nightly builds of 2.22.
  if (std::string_view(version).starts_with("2.22.0-")) return Lifetime::kUnknown;
  if (strverscmp(version, "2.22") >= 0) return Lifetime::kUntilRun;
#ifdef __GLIBCXX__
  // A std::function can be copied only if TensorFlow's has the layout of ours, libstdc++'s.
  if (find_symbol("_ZSt25__throw_bad_function_callv") != nullptr) return Lifetime::kUntilReturn;
#endif
  return Lifetime::kUnknown;
}

Lifetime lifetime_of_done() {
  static const Lifetime lifetime = find_lifetime();
  return lifetime;
}

}  // namespace

bool supports_async_kernels() {
  return lifetime_of_done() != Lifetime::kUnknown &&
         find_symbol("TF_NewAsyncKernelBuilder") != nullptr &&
         find_symbol("TF_RunAsyncOpKernelDoneCallback") != nullptr;
}

std::function<void()> keep_done_callback(TF_AsyncOpKernelDoneCallback* done) {
  if (lifetime_of_done() == Lifetime::kUntilRun) return [done] { tf_async().run_done(done); };
  return *reinterpret_cast<const std::function<void()>*>(done);
}

}  // namespace roundel::tensorflow
