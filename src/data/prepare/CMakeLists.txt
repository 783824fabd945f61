add_library(roundel_prepare STATIC
  column_writer.cc
  criteo.cc
  criteo_lines.cc
  csv.cc
  csv_columns.cc
  csv_schema.cc
  csv_tables.cc
  job.cc
  spool.cc
  transcode.cc
  transcribe.cc
  vocabulary.cc
  workspace.cc)
target_link_libraries(roundel_prepare PUBLIC roundel_table)
# These do nothing for each row, or little; optimizing them fully only lengthens the build.
set_source_files_properties(criteo.cc csv_schema.cc job.cc spool.cc workspace.cc
  PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(csv.cc transcode.cc transcribe.cc PROPERTIES COMPILE_OPTIONS -O1)
