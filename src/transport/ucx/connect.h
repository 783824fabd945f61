#pragma once

#include <memory>

#include "roundel/config.h"
#include "transport/point_to_point.h"
#include "transport/store_meeting.h"

namespace roundel::ucx {

/// Joins the ranks of a meeting, whose hosts `config` has, in a network. If any cannot start UCX,
/// all throw UsageError with its reason.
std::shared_ptr<PointToPoint> connect(const Config& config, StoreMeeting& meeting);

}  // namespace roundel::ucx
