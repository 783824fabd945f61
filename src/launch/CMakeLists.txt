add_library(roundel_launch STATIC
  blame.cc
  cpu_quota.cc
  line_prefixer.cc
  local_job.cc
  output.cc
  placement.cc
  process.cc
  rank_environment.cc
  signals.cc
  supervisor.cc
  topology.cc
  writer.cc)
target_link_libraries(roundel_launch PUBLIC roundel_settings PRIVATE hwloc::hwloc)
