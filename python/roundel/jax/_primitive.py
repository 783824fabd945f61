"""The one JAX primitive behind every collective, with its rules for each transformation."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from roundel.errors import UsageError
from roundel.jax import _eager, _platforms
from roundel.jax._operation import Operation
from roundel.jax._ordering import effect, token_type
from roundel.options import Adasum, Average, Sum


def _abstract_eval(*avals: Any, operation: Operation) -> tuple[list[Any], set[Any]]:
    results = [
        aval.update(shape=operation.result_shape(index, aval.shape), weak_type=False)
        for index, aval in enumerate(avals)
    ]
    return results, {effect}


def _lower(context: Any, *operands: Any, operation: Operation) -> list[Any]:
    in_place = operation.kind in ("allreduce", "reduce", "broadcast")
    rule = jax.ffi.ffi_lowering(
        f"roundel_{operation.kind}",
        has_side_effect=True,
        operand_output_aliases={i: i for i in range(1, len(operands) + 1) if in_place},
    )
    with_token = context.replace(
        avals_in=[token_type, *context.avals_in], avals_out=[token_type, *context.avals_out]
    )
    token, *results = rule(
        with_token, context.tokens_in.get(effect), *operands, **operation.attributes()
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return list(results)


def _lower_to_callback(context: Any, *operands: Any, operation: Operation) -> list[Any]:
    """Where no handler runs, XLA copies the arrays to the host and back around a call to Python."""

    def callback(*arrays: Any) -> tuple[Any, ...]:
        return tuple(_eager.run_on_host(*map(np.asarray, arrays), operation=operation))

    results, token, _ = mlir.emit_python_callback(
        context,
        callback,
        context.tokens_in.get(effect),
        list(operands),
        context.avals_in,
        context.avals_out,
        has_side_effect=True,
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return list(results)


def _refuse_platform(context: Any, *operands: Any, operation: Operation) -> list[Any]:
    raise UsageError(
        f"{operation.kind} cannot be compiled for "
        f"{', '.join(context.module_context.platforms)}; call it outside jit, "
        "where arrays are copied through the host"
    )


def _batch(
    arrays: Sequence[Any], axes: Sequence[int | None], *, operation: Operation
) -> tuple[list[Any], list[int | None]]:
    # The batch goes to a fixed axis, so that the ranks agree on it, and leaves the rows first.
    target = 1 if operation.splits or operation.received else 0
    result_axes = [None if axis is None else target for axis in axes]
    moved = [
        array if axis is None else jnp.moveaxis(array, axis, target)
        for array, axis in zip(arrays, axes, strict=True)
    ]
    if operation.op != Adasum:
        return _primitive.bind(*moved, operation=operation), result_axes

    # Adasum weighs each array as a whole, so each example must be an array of its own.
    examples = [[x] if axis is None else list(x) for x, axis in zip(moved, axes, strict=True)]
    results = iter(_primitive.bind(*itertools.chain(*examples), operation=operation))
    return [
        next(results) if axis is None else jnp.stack([next(results) for _ in each])
        for each, axis in zip(examples, axes, strict=True)
    ], result_axes


def _gradient_of(forward: Operation) -> Operation:
    """Horovod's rules, in forms whose compiled code does not depend on the rank."""
    share = 1 / len(forward.process_set.ranks)
    backward = Operation(forward.kind, forward.name, forward.process_set, root=forward.root)
    match forward.kind:
        case "broadcast":
            return dataclasses.replace(backward, kind="reduce", gradient_scale=share)
        case "reduce":
            return dataclasses.replace(backward, kind="broadcast")
        case "allgather":
            return dataclasses.replace(
                backward, kind="reducescatter", splits=forward.received, gradient_scale=share
            )
        case "reducescatter":
            if forward.op not in (Average, Sum):
                raise UsageError("reducescatter has a gradient only for Average and Sum")
            return dataclasses.replace(backward, kind="allgather", received=forward.splits)
        case "alltoall":
            return dataclasses.replace(backward, splits=forward.received, received=forward.splits)
        case _:
            return forward


def _bind(operation: Operation, arrays: list[Any]) -> list[Any]:
    return list(_primitive.bind(*arrays, operation=operation))


def _forward(operation: Operation, arrays: list[Any]) -> tuple[list[Any], None]:
    return apply(operation, arrays), None


def _backward(operation: Operation, _: None, cotangents: list[Any]) -> tuple[list[Any]]:
    indices = [i for i, each in enumerate(cotangents) if each.dtype != jax.dtypes.float0]
    scaled = [cotangents[index] * operation.gradient_scale for index in indices]
    gradients = apply(_gradient_of(operation.restricted_to(indices)), scaled)
    by_index = dict(zip(indices, gradients, strict=True))
    return ([by_index.get(index) for index in range(len(cotangents))],)


_primitive = Primitive("roundel_collective")
_primitive.multiple_results = True
_primitive.def_impl(_eager.run)
_primitive.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _refuse_platform)
_platforms.register_lowerings(_primitive, _lower, _lower_to_callback)
batching.primitive_batchers[_primitive] = _batch

# Horovod's gradients are not the transposes of the collectives, so no forward mode fits them.
apply = jax.custom_vjp(_bind, nondiff_argnums=(0,))
apply.defvjp(_forward, _backward)
