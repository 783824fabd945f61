add_library(roundel_launch STATIC
  capture.cc
  hosts.cc
  job.cc
  local/local_job.cc
  local/placement.cc
  local/rank_environment.cc
  local/rendezvous.cc
  local/topology.cc
  mpirun/cluster_job.cc
  mpirun/frames.cc
  mpirun/mpirun.cc
  mpirun/mpirun_supervisor.cc
  mpirun/preflight.cc
  mpirun/rank_relay.cc
  mpirun/remote_rank.cc
  mpirun/slurm.cc
  mpirun/ssh.cc
  network.cc
  process.cc
  report/blame.cc
  report/job_watcher.cc
  report/line_prefixer.cc
  report/outcome.cc
  report/output.cc
  report/report_socket.cc
  report/summary.cc
  signals.cc
  supervisor.cc
  watcher.cc)
target_compile_definitions(roundel_launch PRIVATE ROUNDEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(roundel_launch PUBLIC roundel_os PRIVATE hwloc::hwloc)

add_subdirectory(elastic)
