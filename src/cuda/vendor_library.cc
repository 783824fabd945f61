#include "cuda/vendor_library.h"

#include <dlfcn.h>

#include <fmt/core.h>

#include "core/environment.h"
#include "core/log.h"

namespace roundel {

VendorLibrary::VendorLibrary(const char* soname, std::string_view variable) {
  const auto setting = Environment::of_this_process().get(variable);
  file_ = setting ? setting->value : soname;
  if (file_ == "none") throw Error(fmt::format("{} is 'none'", variable));
  handle_ = dlopen(file_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle_ != nullptr) return;
  const std::string reason = dlerror();  // NOLINT(concurrency-mt-unsafe): it is thread-local.
  throw Error(setting ? fmt::format("{} cannot be opened: {}", variable, quote(reason))
                      : fmt::format("{} cannot be opened ({}); {} can give its path", soname,
                                    reason, variable));
}

void* VendorLibrary::find(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) {
    throw Error(
        fmt::format("{} lacks {}, so it is too old or another library", quote(file_), symbol));
  }
  return address;
}

}  // namespace roundel
