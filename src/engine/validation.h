#pragma once

#include <optional>
#include <string>

#include "engine/membership.h"
#include "roundel/request.h"

namespace roundel {

/// Says what is wrong with a request, as far as one rank can tell without the others.
std::optional<std::string> find_fault(const Request& request, const Membership& membership);

}  // namespace roundel
