#pragma once

// The part of MPI that Roundel uses, for a library that is opened at run time.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace roundel::mpi {

/// The binary interfaces. Intel MPI, MVAPICH and Cray MPICH have MPICH's. MPI 5 defines a standard
/// one, which MPICH 5 and Open MPI 6 offer in a second library, libmpi_abi.
enum class Family : std::uint8_t { kOpenMpi, kMpich, kStandard };

std::string_view to_string(Family family);

/// An int in MPICH and an address in the others. On the 64-bit little-endian systems that Roundel
/// runs on, both are passed alike, and a zeroed Handle can receive either. Only arrays differ.
using Handle = std::uintptr_t;

struct Api {
  /// `library` is from dlopen. Throws UsageError, naming `library_path`, if it is no usable MPI.
  Api(void* library, std::string library_path);

  [[nodiscard]] std::string describe(int error) const;
  /// Throws Error unless `error` is 0.
  void check(int error, std::string_view purpose) const;

  std::string path;
  Family family{};

  Handle world = 0;
  Handle self = 0;
  Handle byte = 0;
  Handle errors_return = 0;
  int any_source = 0;
  int any_tag = -1;
  int tag_limit_key = 0;
  int error_in_status = 0;
  int thread_serialized = 2;
  int thread_multiple = 3;
  std::size_t handle_bytes = 0;
  /// A status is an array of this many ints, with the source, tag and error from `status_source`.
  std::size_t status_ints = 0;
  std::size_t status_source = 0;
  static constexpr std::size_t kMaxStatusInts = 8;

  using AttributeHook = int (*)(Handle, int, void*, void*);
  using AttributeCopy = int (*)(Handle, int, void*, void*, void*, int*);
  using Send = int (*)(const void*, int, Handle, int, int, Handle, Handle*);

  int (*init_thread)(int*, char***, int, int*) = nullptr;
  int (*initialized)(int*) = nullptr;
  int (*abort)(Handle, int) = nullptr;
  int (*finalize)() = nullptr;
  int (*finalized)(int*) = nullptr;
  int (*query_thread)(int*) = nullptr;
  int (*error_string)(int, char*, int*) = nullptr;
  int (*comm_rank)(Handle, int*) = nullptr;
  int (*comm_size)(Handle, int*) = nullptr;
  int (*comm_group)(Handle, Handle*) = nullptr;
  int (*comm_create_group)(Handle, Handle, int, Handle*) = nullptr;
  int (*comm_free)(Handle*) = nullptr;
  int (*comm_set_errhandler)(Handle, Handle) = nullptr;
  int (*comm_create_keyval)(AttributeCopy, AttributeHook, int*, void*) = nullptr;
  int (*comm_set_attr)(Handle, int, void*) = nullptr;
  int (*comm_get_attr)(Handle, int, void*, int*) = nullptr;
  int (*group_incl)(Handle, int, const int*, Handle*) = nullptr;
  int (*group_free)(Handle*) = nullptr;
  int (*allgather)(const void*, int, Handle, void*, int, Handle, Handle) = nullptr;
  int (*ibarrier)(Handle, Handle*) = nullptr;
  Send isend = nullptr;
  Send issend = nullptr;
  int (*irecv)(void*, int, Handle, int, int, Handle, Handle*) = nullptr;
  int (*iprobe)(int, int, Handle, int*, int*) = nullptr;
  int (*get_count)(const int*, Handle, int*) = nullptr;
  int (*testsome)(int, void*, int*, int*, int*) = nullptr;
  int (*cancel)(void*) = nullptr;
};

}  // namespace roundel::mpi
