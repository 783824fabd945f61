#pragma once

#include <chrono>
#include <optional>

#include "cli/doctor/findings.h"
#include "core/environment.h"
#include "launch/job.h"
#include "launch/mpirun/mpirun.h"

namespace roundel::cli::doctor {

/// The program that the doctor starts as ranks, and to ask the engine. It lies beside this one.
inline constexpr const char* kExchangeProgram = "roundel-exchange";

struct Visit {
  /// With no mark of an outer job.
  Environment environment;
  std::optional<launch::HostList> hosts{};
  launch::MpiOptions mpi{};
  /// For a host to answer, and for each stage of starting a job.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  bool loads_frameworks = true;
};

/// Without them no job can start, and its error would only repeat their own line.
bool has_sound_settings(const Visit& visit);
inline constexpr const char* kNotTried = "not tried until the settings are correct";

void check_machine(Findings& findings);
void check_software(const Visit& visit, Findings& findings);

/// Runs an allreduce in shared memory.
void check_local_job(const Visit& visit, Findings& findings);
/// Finds out how two ranks on one GPU communicate.
void check_shared_gpu(const Visit& visit, Findings& findings);
/// Returns the mpirun, if there is one, even if it does not work.
std::optional<launch::Mpirun> check_mpi(const Visit& visit, Findings& findings);
void check_cluster(const Visit& visit, const std::optional<launch::Mpirun>& mpirun,
                   Findings& findings);

}  // namespace roundel::cli::doctor
