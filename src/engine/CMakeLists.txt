add_library(roundel_engine OBJECT
  adasum.cc
  agreement.cc
  announcement.cc
  engine.cc
  executor.cc
  group.cc
  matcher.cc
  operands.cc
  process_set.cc
  runtime.cc
  shortcut.cc
  validation.cc)
target_link_libraries(roundel_engine PUBLIC roundel_settings)
set_source_files_properties(runtime.cc PROPERTIES
  COMPILE_DEFINITIONS ROUNDEL_VERSION="${PROJECT_VERSION}")
