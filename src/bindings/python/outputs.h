#pragma once

// Ways of giving the engine its outputs, so that it neither allocates nor has them copied.

#include <span>
#include <vector>

#include <nanobind/nanobind.h>

#include "bindings/python/library.h"
#include "roundel/group.h"

namespace roundel::python {

/// Lets the engine write straight into the caller's arrays, whatever their shapes, and returns
/// them. Returns none if one is out of its reach or shares memory with an input. Only if all
/// members gather as many rows may an input be its own part of the output.
std::vector<nanobind::object> offer_outputs(Library& library, const Group& group,
                                            const nanobind::list& outputs, Request& request);

/// Has the request's one output written to `out`. Throws UsageError if it cannot be.
nanobind::object demand_output(Library& library, const Group& group, nanobind::handle out,
                               Request& request);

/// Takes from the library's allocator, where that is better, the outputs that the request has if
/// the other members' tensors are like this one's. The engine, which cannot call that allocator,
/// makes any that turn out otherwise.
void reserve_likely_outputs(const Library& library, const Group& group, std::span<LentArray> inputs,
                            Request& request);

}  // namespace roundel::python
