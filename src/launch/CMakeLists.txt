add_library(roundel_launch STATIC
  blame.cc
  capture.cc
  cgroups.cc
  cluster_job.cc
  cpu_quota.cc
  frames.cc
  hosts.cc
  job.cc
  job_watcher.cc
  line_prefixer.cc
  local_job.cc
  mpirun.cc
  mpirun_supervisor.cc
  network.cc
  outcome.cc
  output.cc
  placement.cc
  preflight.cc
  process.cc
  rank_environment.cc
  rank_relay.cc
  remote_rank.cc
  rendezvous.cc
  report_socket.cc
  signals.cc
  slurm.cc
  ssh.cc
  summary.cc
  supervisor.cc
  topology.cc
  watcher.cc
  words.cc
  writer.cc)
# Starting a job needs no speed, and compiles sooner this way.
target_compile_options(roundel_launch PRIVATE -O1)
target_compile_definitions(roundel_launch PRIVATE ROUNDEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(roundel_launch PUBLIC roundel_os PRIVATE hwloc::hwloc)

add_subdirectory(elastic)
