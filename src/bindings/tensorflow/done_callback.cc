// TensorFlow hands out `done` in two ways, and its C API does not say which:
//  - 2.22 allocates it, and frees it in TF_RunAsyncOpKernelDoneCallback;
//  - 2.15 to 2.19 point at a std::function<void()> in the caller's stack frame, which is gone once
//    the compute function returns. The only way to keep it is to copy that C++ object.
// The address tells the two apart, so no version number has to be trusted.
#include "bindings/tensorflow/done_callback.h"

#include <pthread.h>

#include <cstdint>
#include <system_error>

namespace roundel::tensorflow {
namespace {

std::uintptr_t end_of_this_stack() {
  pthread_attr_t attributes;
  if (const int error = pthread_getattr_np(pthread_self(), &attributes); error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot locate this thread's stack");
  }
  void* lowest = nullptr;
  std::size_t size = 0;
  pthread_attr_getstack(&attributes, &lowest, &size);
  pthread_attr_destroy(&attributes);
  return reinterpret_cast<std::uintptr_t>(lowest) + size;
}

bool in_a_callers_frame(const void* pointer) {
  static thread_local const std::uintptr_t end = end_of_this_stack();
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  return reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0)) < address && address < end;
}

}  // namespace

bool supports_async_kernels() {
#ifdef __GLIBCXX__
  // A std::function can be copied only if TensorFlow's has the layout of ours, libstdc++'s.
  return find_symbol("_ZSt25__throw_bad_function_callv") != nullptr &&
         find_symbol("TF_NewAsyncKernelBuilder") != nullptr &&
         find_symbol("TF_RunAsyncOpKernelDoneCallback") != nullptr;
#else
  return false;
#endif
}

std::function<void()> keep_done_callback(TF_AsyncOpKernelDoneCallback* done) {
  if (in_a_callers_frame(done)) return *reinterpret_cast<const std::function<void()>*>(done);
  return [done] { tf_async().run_done(done); };
}

}  // namespace roundel::tensorflow
