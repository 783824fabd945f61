# What preparing data and scoring raw rows share.
add_library(roundel_encoding STATIC
  ../row_encoder.cc
  cell_encoding.cc
  column_match.cc
  decimal_marks.cc
  text_table.cc
  vocabulary.cc)
target_link_libraries(roundel_encoding PUBLIC roundel_table)
