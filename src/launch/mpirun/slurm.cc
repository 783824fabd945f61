#include "launch/mpirun/slurm.h"

#include <algorithm>
#include <numeric>

#include <fmt/core.h>

#include "core/ranks.h"
#include "core/text.h"
#include "launch/capture.h"
#include "os/words.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

std::string value_of(const Environment& environment, std::string_view variable) {
  const auto setting = environment.get(variable);
  return setting ? setting->value : "";
}

std::vector<Host> list_nodes(const Environment& environment) {
  const std::string nodes = value_of(environment, "SLURM_JOB_NODELIST");
  // A batch script's only node is this one, whatever Slurm calls it.
  if (nodes == value_of(environment, "SLURMD_NODENAME")) return {{.name = own_host_name()}};
  if (nodes.find('[') == std::string::npos) return parse_host_list(nodes).hosts;
  const Captured listed = capture({"scontrol", "show", "hostnames", nodes}, environment);
  if (listed.status != 0) {
    throw Error(fmt::format("scontrol cannot list the nodes {}: {}", nodes, trim(listed.error)));
  }
  return parse_hostfile(listed.output, "the output of scontrol").hosts;
}

}  // namespace

bool in_slurm_allocation(const Environment& environment) {
  // The shell of salloc is a step too, but has a reserved number, which no int holds.
  return environment.get("SLURM_JOB_ID") && environment.get("SLURM_JOB_NODELIST") &&
         environment.get("SLURM_TASKS_PER_NODE") &&
         !whole_number(value_of(environment, "SLURM_STEP_ID"));
}

HostList slurm_hosts(const Environment& environment, int ranks) {
  HostList list{.hosts = list_nodes(environment), .source = "the Slurm allocation"};
  const std::vector<int> tasks = expand_task_counts(value_of(environment, "SLURM_TASKS_PER_NODE"));
  const int nodes = static_cast<int>(list.hosts.size());
  if (tasks.size() != list.hosts.size()) {
    throw UsageError(fmt::format("SLURM_TASKS_PER_NODE covers {} nodes, SLURM_JOB_NODELIST {}",
                                 tasks.size(), nodes));
  }
  const long long total = std::reduce(tasks.begin(), tasks.end(), 0LL);
  const bool spread = ranks > total;
  for (int node = 0; node < nodes; ++node) {
    list.hosts[node].slots = spread ? (ranks + nodes - 1 - node) / nodes : tasks[node];
  }
  // With --ntasks-per-node, sbatch lists that many on each node, even if -n asks for fewer.
  const auto asked = whole_number(value_of(environment, "SLURM_NTASKS"));
  long long excess = ranks == 0 && asked ? total - *asked : 0;
  for (int node = nodes - 1; node >= 0 && excess > 0; --node) {
    const auto removed = static_cast<int>(std::min<long long>(excess, tasks[node] - 1));
    list.hosts[node].slots -= removed;
    excess -= removed;
  }
  return list;
}

std::vector<int> expand_task_counts(std::string_view text) {
  std::vector<int> counts;
  for (const std::string& piece : split(text, ',')) {
    const std::size_t open = piece.ends_with(')') ? piece.find("(x") : std::string::npos;
    const int count = whole_number(piece.substr(0, open)).value_or(0);
    const int repeats =
        open == std::string::npos
            ? 1
            : whole_number(piece.substr(open + 2, piece.size() - open - 3)).value_or(0);
    if (count < 1 || count > kMaxSlots || repeats < 1 || repeats > kMaxSlots - std::ssize(counts)) {
      throw UsageError(fmt::format("SLURM_TASKS_PER_NODE={} is not like 2(x3),1", shown(text)));
    }
    counts.insert(counts.end(), repeats, count);
  }
  return counts;
}

}  // namespace roundel::launch
