add_library(roundel_engine OBJECT
  adasum.cc
  agreement.cc
  alarm.cc
  announcement.cc
  eager.cc
  engine.cc
  executor.cc
  gpu_executor.cc
  gpu_transfers.cc
  group.cc
  group_making.cc
  host_copy.cc
  matcher.cc
  messenger.cc
  operands.cc
  operation.cc
  process_set.cc
  replicas/access.cc
  replicas/comparison.cc
  replicas/monitor.cc
  replicas/sketches.cc
  runtime.cc
  shortcut.cc
  validation.cc
  wait_releaser.cc
  watch/activity_probe.cc
  watch/backlog.cc
  watch/departure_reporter.cc
  watch/heartbeat.cc
  watch/json_array_file.cc
  watch/recorder.cc
  watch/stall_detector.cc
  watch/status.cc
  watch/timeline.cc
  watch/trace_file.cc
  watch/watchdog.cc)
target_link_libraries(roundel_engine PUBLIC roundel_settings PRIVATE nlohmann_json::nlohmann_json)
set_source_files_properties(runtime.cc PROPERTIES
  COMPILE_DEFINITIONS ROUNDEL_VERSION="${PROJECT_VERSION}")
