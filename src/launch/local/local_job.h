#pragma once

#include "launch/job.h"

namespace roundel::launch {

/// Starts all ranks on this host, as this process's own children.
Outcome run_locally(const Job& job, const Environment& given);

}  // namespace roundel::launch
