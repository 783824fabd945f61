# What preparing data and scoring raw rows share.
add_library(roundel_encoding STATIC
  cell_encoding.cc
  column_match.cc
  decimal_marks.cc
  row_encoder.cc
  text_table.cc
  vocabulary.cc)
target_link_libraries(roundel_encoding PUBLIC roundel_table)
