target_sources(roundel_transport PRIVATE
  communicator.cc
  communicator_pool.cc
  converter.cc
  cuda_api.cc
  gpu.cc
  nccl_api.cc
  shared_gpu.cc
  vendor_library.cc)
