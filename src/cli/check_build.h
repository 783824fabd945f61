#pragma once

#include "core/environment.h"

namespace roundel::cli {

/// The release of Horovod whose interface this is, as in `horovod.__version__`.
inline constexpr const char* kHorovodVersion = "0.28.1";

/// What is usable here and now, in the form of `horovodrun --check-build`.
void print_build_check(const Environment& environment);

}  // namespace roundel::cli
