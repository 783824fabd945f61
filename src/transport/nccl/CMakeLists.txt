target_sources(roundel_transport PRIVATE
  communicator.cc
  converter.cc
  cuda_api.cc
  gpu.cc
  nccl_api.cc
  vendor_library.cc)
