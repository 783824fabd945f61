#pragma once

#include <string>
#include <vector>

namespace roundel::launch {

/// The operating system's numbers of logical CPUs, ascending.
using CpuList = std::vector<int>;

/// A machine, package, NUMA group, cache, core or hardware thread, cut down to the usable CPUs.
struct Domain {
  CpuList cpus;
  /// True of a core, or of a hardware thread whose core is unknown.
  bool is_core = false;
  std::vector<Domain> children;
};

/// The part of this machine that this process may run on.
Domain usable_topology();

/// A made-up machine in hwloc's notation, such as "pack:2 l3:1 core:4 pu:2". If `allowed` is not
/// empty, only those CPUs are usable.
Domain synthetic_topology(const std::string& description, const CpuList& allowed = {});

/// As taskset writes it: "0-3,8".
std::string format_cpus(const CpuList& cpus);

}  // namespace roundel::launch
