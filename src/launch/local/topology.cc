#include "launch/local/topology.h"

#include <memory>
#include <new>
#include <span>

#include <hwloc.h>

#include "core/file_descriptor.h"

namespace roundel::launch {
namespace {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Topology new_topology() {
  hwloc_topology_t topology = nullptr;
  check_system_call(hwloc_topology_init(&topology), "start hwloc");
  return {topology, &hwloc_topology_destroy};
}

Bitmap new_bitmap(const CpuList& cpus = {}) {
  Bitmap bitmap(hwloc_bitmap_alloc(), &hwloc_bitmap_free);
  if (!bitmap) throw std::bad_alloc();
  for (const int cpu : cpus) hwloc_bitmap_set(bitmap.get(), cpu);
  return bitmap;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the hardware, about eight levels.
Domain to_domain(const hwloc_obj& object, hwloc_const_bitmap_t allowed, bool inside_core = false) {
  Domain domain;
  domain.is_core = !inside_core && (object.type == HWLOC_OBJ_CORE || object.type == HWLOC_OBJ_PU);
  for (int cpu = hwloc_bitmap_first(object.cpuset); cpu >= 0;
       cpu = hwloc_bitmap_next(object.cpuset, cpu)) {
    if (hwloc_bitmap_isset(allowed, cpu) != 0) domain.cpus.push_back(cpu);
  }
  for (const hwloc_obj* child : std::span(object.children, object.arity)) {
    if (hwloc_bitmap_intersects(child->cpuset, allowed) != 0) {
      domain.children.push_back(to_domain(*child, allowed, inside_core || domain.is_core));
    }
  }
  return domain;
}

}  // namespace

Domain usable_topology() {
  const Topology topology = new_topology();
  // This backend visits every CPU, forbidden ones too, to learn what Linux has already told.
  hwloc_topology_set_components(topology.get(), HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
  check_system_call(hwloc_topology_load(topology.get()), "read the CPU topology");
  const Bitmap allowed = new_bitmap();
  check_system_call(hwloc_get_cpubind(topology.get(), allowed.get(), HWLOC_CPUBIND_THREAD),
                    "read the CPU affinity");
  return to_domain(*hwloc_get_root_obj(topology.get()), allowed.get());
}

Domain synthetic_topology(const std::string& description, const CpuList& allowed) {
  const Topology topology = new_topology();
  check_system_call(hwloc_topology_set_synthetic(topology.get(), description.c_str()),
                    "parse the topology '" + description + "'");
  check_system_call(hwloc_topology_load(topology.get()), "build the topology");
  const Bitmap bitmap = new_bitmap(allowed);
  if (allowed.empty()) hwloc_bitmap_fill(bitmap.get());
  return to_domain(*hwloc_get_root_obj(topology.get()), bitmap.get());
}

std::string format_cpus(const CpuList& cpus) {
  const Bitmap bitmap = new_bitmap(cpus);
  std::string text(hwloc_bitmap_list_snprintf(nullptr, 0, bitmap.get()), '\0');
  hwloc_bitmap_list_snprintf(text.data(), text.size() + 1, bitmap.get());
  return text;
}

}  // namespace roundel::launch
