add_executable(roundel_recommender_cli flags.cc main.cc predict_flags.cc unused_flags.cc)
# Inside the Python package, the last two paths are where pip puts cuBLASLt 13 and 12.
set_target_properties(roundel_recommender_cli PROPERTIES
  OUTPUT_NAME roundel-recommender
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src/cli
  INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../../nvidia/cu13/lib;$ORIGIN/../../nvidia/cublas/lib")
target_link_libraries(roundel_recommender_cli PRIVATE
  roundel_table_flags roundel_core roundel_kernels roundel_cuda roundel_recommender roundel_scoring roundel)

install(TARGETS roundel_recommender_cli RUNTIME DESTINATION bin)
add_dependencies(installed roundel_recommender_cli)
