add_library(roundel_cuda OBJECT
  api.cc
  converter.cc
  gpu.cc
  vendor_library.cc)
target_link_libraries(roundel_cuda PUBLIC roundel_settings ${CMAKE_DL_LIBS})
