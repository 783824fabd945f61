add_library(roundel_prepare STATIC
  column_writer.cc
  criteo.cc
  criteo_lines.cc
  csv.cc
  csv_columns.cc
  csv_report.cc
  csv_schema.cc
  csv_tables.cc
  csv_writer.cc
  identifiers.cc
  job.cc
  label_classes.cc
  row_split.cc
  spool.cc
  transcode.cc
  transcode_inputs.cc
  transcribe.cc
  workspace.cc)
target_link_libraries(roundel_prepare PUBLIC roundel_encoding)
