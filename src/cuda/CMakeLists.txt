# The kernels are committed as PTX, which `make kernels` writes, so no toolkit is needed here.
foreach(module sketch transfer)
  set(file ${CMAKE_CURRENT_SOURCE_DIR}/kernels/${module}.ptx)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} ptx)
  file(CONFIGURE OUTPUT ${module}_ptx.inc CONTENT "R\"ptx(@ptx@)ptx\"" @ONLY)
endforeach()

add_library(roundel_cuda OBJECT
  adapters.cc
  api.cc
  gpu.cc
  launch.cc
  sketcher.cc
  vendor_library.cc)
target_include_directories(roundel_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(roundel_cuda PUBLIC roundel_settings ${CMAKE_DL_LIBS})
