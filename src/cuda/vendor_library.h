#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "roundel/errors.h"

namespace roundel {

/// A library for NVIDIA's GPUs. It is never closed, since it may have threads of its own.
class VendorLibrary {
 public:
  /// Opens the file that the variable names, or else `soname`. If a framework has loaded that
  /// already, from whatever folder, its copy is the one that is found. Throws Error.
  VendorLibrary(const char* soname, std::string_view variable);

  /// Throws Error if the library lacks it.
  [[nodiscard]] void* find(const char* symbol) const;

 private:
  std::string file_;
  void* handle_ = nullptr;
};

/// A function of such a library. `Api::check(name, result)` throws for a result that is a failure.
template <typename Api, typename... Parameters>
class VendorFunction {
 public:
  using Pointer = int (*)(Parameters...);

  VendorFunction(const VendorLibrary& library, const char* name)
      : name_(name), function_(reinterpret_cast<Pointer>(library.find(name))) {}

  void operator()(Parameters... arguments) const { Api::check(name_, function_(arguments...)); }
  // NOLINTNEXTLINE(modernize-use-nodiscard): clean-up has no use for the result.
  int unchecked(Parameters... arguments) const { return function_(arguments...); }

 private:
  const char* name_;
  Pointer function_;
};

/// The process's one table of a library's functions. Throws Error, with the same reason every time.
template <typename Api>
const Api& load_once() {
  struct Attempt {
    Attempt() {
      try {
        api.emplace();
      } catch (const Error& error) {
        failure = error.what();
      }
    }
    std::optional<Api> api;
    std::string failure;
  };
  // Never destroyed: a tensor may be freed while the process exits.
  static const Attempt& attempt = *new Attempt;
  if (!attempt.api) throw Error(attempt.failure);
  return *attempt.api;
}

}  // namespace roundel
