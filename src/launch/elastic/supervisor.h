#pragma once

// MPI cannot outlive a rank, so an elastic job is a series of ordinary ones, its *runs*. Ranks
// store their commits, and those of the next run start from the newest.

#include <string_view>

#include "core/environment.h"
#include "launch/elastic/options.h"
#include "launch/job.h"
#include "launch/report/outcome.h"

namespace roundel::launch::elastic {

/// Has `roundel.run` raise the message, if that started the job.
void leave_error(const Job& job, std::string_view message);

/// Runs the job, and again after each failure or change of hosts, for as long as `options` allow.
/// Throws UsageError if they do not fit the job.
ExitStatus run(Job job, Options options, const Environment& launchers_environment);

}  // namespace roundel::launch::elastic
