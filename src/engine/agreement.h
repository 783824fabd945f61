#pragma once

#include <optional>
#include <span>
#include <string>

#include "engine/announcement.h"

namespace roundel {

/// Says why the members' announcements of one operation cannot run together, showing both sides.
/// A member that is not present has joined. Every member reaches the same verdict.
std::optional<std::string> find_disagreement(std::span<const Announcement> members,
                                             std::span<const int> ranks);

}  // namespace roundel
