add_executable(roundel_recommender_cli flags.cc main.cc predict_flags.cc unused_flags.cc)
set_target_properties(roundel_recommender_cli PROPERTIES
  OUTPUT_NAME roundel-recommender
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src/cli
  INSTALL_RPATH "$ORIGIN/../lib")
target_link_libraries(roundel_recommender_cli PRIVATE
  roundel_table_flags roundel_core roundel_kernels roundel_recommender roundel_scoring roundel)

install(TARGETS roundel_recommender_cli RUNTIME DESTINATION bin)
add_dependencies(installed roundel_recommender_cli)
