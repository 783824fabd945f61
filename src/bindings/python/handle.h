#pragma once

#include <vector>

#include <nanobind/nanobind.h>

#include "bindings/python/library.h"
#include "roundel/group.h"

namespace roundel::python {

/// Which of the public functions is calling.
struct Form {
  Collective collective;
  bool in_place;
  bool grouped;
  bool blocking;
  bool skip_joined;
  /// An allgather returns the rows from each member too, as an alltoall does.
  bool counts_rows;
  /// The arrays are copies of some on a GPU, and so pair with those that other ranks have there.
  bool staged;
  Library* library;
};

/// What an operation holds until it ends.
struct Loan {
  std::vector<LentArray> arrays;
  /// The caller's arrays that receive the outputs, one for each of `arrays`, or none.
  std::vector<nanobind::object> outputs;
  /// The library's CUDA stream, if any array is on a GPU.
  nanobind::object stream;
  /// Declared last, so that the stream waits for the operation before the arrays are released.
  Pending pending;
};

/// Returns the result if the form is blocking, and otherwise a `Handle`.
nanobind::object submit(const Group& group, const Form& form, bool returns_splits,
                        Request&& request, Loan&& loan);

/// Lets go of the arrays of operations that have ended after their handles were dropped.
void release_abandoned_calls();

void bind_handle(nanobind::module_& module);

}  // namespace roundel::python
