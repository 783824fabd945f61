add_library(roundel_transport OBJECT
  stream.cc
  shm/arena.cc
  shm/direct.cc
  shm/host.cc
  shm/rendezvous.cc
  shm/shared_file.cc
  shm/shm_transport.cc
  shm/staged.cc
  shm/unix_socket.cc)
target_link_libraries(roundel_transport PUBLIC roundel_settings ${CMAKE_DL_LIBS})

add_subdirectory(nccl)
