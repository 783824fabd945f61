#pragma once

// The collectives as custom calls. Each is one grouped operation on the process-wide runtime, and
// blocks XLA's thread, which does the work. On a GPU it returns once the members have agreed, and
// XLA's stream waits for the rest. Every attribute is optional:
//
//   all          name         string      pairs the call with the other ranks'
//                process_set  i64         the set's id; 0, the default, is the whole job
//                ranks        array<i64>  the members that the set must have
//   reductions   op, compression   i64    numbered as ReduceOp and Compression
//                prescale, postscale  f64
//
// `splits` and `received` hold one row count for each member, tensor after tensor. Shapes are fixed
// when a call is compiled, so a member that sends other counts than `received` is a MismatchError.

#include "bindings/xla/call.h"

namespace roundel::xla {

/// Takes `advice` (string), which ends the message of a mismatch.
/// A result may alias its operand, here and in `reduce` and `broadcast`.
void allreduce(const Call& call);
/// An allreduce that leaves zeros on all but the rank `root` (i64): the gradient of a broadcast.
void reduce(const Call& call);
/// From the rank `root` (i64).
void broadcast(const Call& call);
/// Takes `received`; by default every member has as many rows as this one.
void allgather(const Call& call);
/// Takes `splits` and `received`; by default each is in equal parts.
void alltoall(const Call& call);
/// Takes `splits`; by default the shares are as even as possible.
void reducescatter(const Call& call);
/// Takes the token alone.
void barrier(const Call& call);

}  // namespace roundel::xla
