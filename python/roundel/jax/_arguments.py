"""Checks a collective's arguments, and turns its pytree into arrays that the engine can carry."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from roundel.errors import UsageError
from roundel.jax._operation import Operation, Rows
from roundel.jax._primitive import apply
from roundel.options import Average, Product, Sum
from roundel.process_sets import ProcessSet

_FLOATS = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class Leaves:
    """The leaves of a pytree as arrays. `op` is the reduce op, if they are to be reduced."""

    def __init__(self, tree: Any, op: int | None = None) -> None:
        with_paths, self._structure = jax.tree.flatten_with_path(tree)
        self._paths = [path for path, _ in with_paths]
        self.arrays = [self._to_array(i, leaf, op) for i, (_, leaf) in enumerate(with_paths)]

    def describe(self, index: int) -> str:
        return f"tensor{jax.tree_util.keystr(self._paths[index])}"

    def _to_array(self, index: int, leaf: Any, op: int | None) -> Any:
        try:
            array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"{self.describe(index)} is not an array: {error}") from None
        if is_key(array):
            fault = None if op is None else "is a PRNG key, which cannot be reduced"
        elif array.dtype.kind == "c":
            fault = None if op in (None, Average, Sum) else "is complex: use Average or Sum"
        elif array.dtype.kind in "biu" or array.dtype in _FLOATS:
            fault = None
        else:
            fault = f"has the unsupported dtype {array.dtype}"
        if fault:
            raise UsageError(f"{self.describe(index)} {fault}")
        return array

    def rows(self) -> list[int]:
        for index, array in enumerate(self.arrays):
            if array.ndim == 0:
                raise UsageError(
                    f"{self.describe(index)} is a scalar, which has no axis 0 to work along; "
                    "give it the shape [1]"
                )
        return [array.shape[0] for array in self.arrays]

    def read_rows(self, what: str, given: Any, members: int) -> Rows:
        """Reads a count for each member: one list for all the arrays, or one for each."""
        try:
            counts = np.asarray(given)
        except jax.errors.TracerArrayConversionError:
            raise UsageError(
                f"{what} decides shapes, so it cannot be traced; pass a list or a NumPy array"
            ) from None
        shapes = ((members,), (len(self.arrays), members))
        if counts.dtype.kind not in "iu" or counts.shape not in shapes or (counts < 0).any():
            raise UsageError(
                f"{what} must hold a row count for each of the {members} ranks, not {given!r}"
            )
        return tuple(map(tuple, np.broadcast_to(counts, shapes[1]).tolist()))

    def through(self, operation: Operation) -> Any:
        """The pytree of results."""
        results = apply(operation, [_pack(array) for array in self.arrays])
        return self._structure.unflatten(map(_unpack, results, self.arrays))


def _pack(array: Any) -> Any:
    if is_key(array):
        return jax.random.key_data(array)
    return jnp.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def _unpack(result: Any, model: Any) -> Any:
    if is_key(model):
        return jax.random.wrap_key_data(result, impl=jax.random.key_impl(model))
    return jax.lax.complex(result[..., 0], result[..., 1]) if model.dtype.kind == "c" else result


def check_caller(name: object, process_set: ProcessSet) -> int:
    """Returns this rank's index in the set, which it must belong to."""
    if name is not None and not isinstance(name, str):
        raise UsageError(f"name must be a string, not {name!r}")
    return process_set.group.rank


def read_root(root_rank: Any, process_set: ProcessSet) -> int:
    try:
        root = operator.index(root_rank)
    except TypeError:
        raise UsageError(f"root_rank must be a fixed integer, not {root_rank!r}") from None
    if root not in process_set.ranks:
        raise UsageError(f"the root, rank {root}, is not among the ranks {process_set.ranks}")
    return root


def read_reduction(op: Any, prescale: Any, postscale: Any, compression: Any) -> dict[str, Any]:
    """The fields of an `Operation` that say how to reduce."""
    if not isinstance(op, int | np.integer) or not Average <= op <= Product:
        raise UsageError(f"op must be Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    if not hasattr(compression, "wire"):
        raise UsageError(f"compression must be Compression.none, fp16 or bf16, not {compression!r}")
    try:
        factors = {"prescale": float(prescale), "postscale": float(postscale)}
    except (TypeError, ValueError):
        raise UsageError(
            f"the scale factors must be fixed numbers, not {prescale!r} and {postscale!r}"
        ) from None
    return {"op": int(op), "compression": compression.wire, **factors}
