add_library(roundel_table STATIC
  cells.cc
  chunks.cc
  fields.cc
  header.cc
  hints.cc
  layout.cc
  names.cc
  profile.cc
  records.cc
  rows.cc
  sample.cc)
target_link_libraries(roundel_table PUBLIC roundel_data)
