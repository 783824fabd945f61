#include "engine/engine.h"
#include "roundel/runtime.h"

namespace roundel {

std::shared_ptr<ReplicaCheck> Runtime::replica_check(int process_set) const {
  if (!config().check_replicas) return nullptr;
  const std::shared_ptr<ProcessSet> set = engine_->find_set(process_set);
  if (!set || !set->included() || set->ranks().size() == 1) return nullptr;
  return {set, &set->replica_check()};
}

}  // namespace roundel
