add_executable(roundel_cli arguments.cc main.cc run.cc)
set_target_properties(roundel_cli PROPERTIES OUTPUT_NAME roundel)
target_compile_definitions(roundel_cli PRIVATE ROUNDEL_VERSION="${PROJECT_VERSION}")
# Parsing flags needs no speed, and optimizing CLI11 takes long.
target_compile_options(roundel_cli PRIVATE -O0)
target_link_libraries(roundel_cli PRIVATE roundel_core roundel_launch CLI11::CLI11)

install(TARGETS roundel_cli RUNTIME DESTINATION bin)
add_dependencies(installed roundel_cli)
