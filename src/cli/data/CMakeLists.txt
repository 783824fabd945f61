add_library(roundel_table_flags STATIC table_flags.cc)
target_link_libraries(roundel_table_flags PUBLIC roundel_arguments roundel_table)

add_executable(roundel-data command.cc criteo.cc csv.cc like.cc main.cc synthetic.cc
               transcode.cc transcribe.cc)
target_link_libraries(roundel-data PRIVATE
  roundel_core roundel_kernels roundel_prepare roundel_checkpoint roundel_table_flags)
install(TARGETS roundel-data RUNTIME DESTINATION bin)
add_dependencies(installed roundel-data)
