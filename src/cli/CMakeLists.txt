add_library(roundel_arguments STATIC arguments.cc flag_values.cc)
target_link_libraries(roundel_arguments PUBLIC roundel_data PRIVATE CLI11::CLI11)

add_executable(roundel_cli
  check_build.cc
  config_file.cc
  elastic_flags.cc
  doctor/command.cc
  doctor/findings.cc
  doctor/jobs.cc
  doctor/machine.cc
  doctor/software.cc
  host_flags.cc
  inventory.cc
  knobs.cc
  main.cc
  remote.cc
  run.cc
  siblings.cc)
set_target_properties(roundel_cli PROPERTIES OUTPUT_NAME roundel)
target_compile_definitions(roundel_cli PRIVATE ROUNDEL_VERSION="${PROJECT_VERSION}")
target_link_libraries(roundel_cli PRIVATE roundel_core roundel_elastic roundel_arguments roundel_data)

add_executable(roundel_ssh ssh_main.cc)
set_target_properties(roundel_ssh PROPERTIES OUTPUT_NAME roundel-ssh)
target_link_libraries(roundel_ssh PRIVATE roundel_core roundel_launch)

add_executable(roundel_exchange doctor/exchange_main.cc)
set_target_properties(roundel_exchange PROPERTIES
  OUTPUT_NAME roundel-exchange
  INSTALL_RPATH "$ORIGIN/../lib")
target_link_libraries(roundel_exchange PRIVATE roundel_settings roundel)

install(TARGETS roundel_cli roundel_ssh roundel_exchange RUNTIME DESTINATION bin)
add_dependencies(installed roundel_cli roundel_ssh roundel_exchange)

add_subdirectory(data)
add_subdirectory(recommender)
