"""Keeping replicas alike, and the calls that must wait for compiled collectives to finish."""

import atexit
import sys
import warnings
from typing import Any

import jax
import numpy as np

import roundel
from roundel import _native
from roundel._core.collectives import before_join
from roundel._core.replicas import check_alike
from roundel.errors import UsageError
from roundel.jax import _missed_steps
from roundel.jax._arguments import is_key, read_root
from roundel.jax._eager import place_like
from roundel.jax._ordering import is_staging, synchronize
from roundel.jax.collectives import broadcast
from roundel.process_sets import ProcessSet, global_process_set

__all__ = ["broadcast_parameters", "check_replicas", "join", "remove_process_set", "shutdown"]


before_join.append(synchronize)


def _require_eager(function: str) -> None:
    if is_staging():
        raise UsageError(f"{function} cannot be compiled; call it outside jit")


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return not leaf.dtype.hasobject
    return isinstance(leaf, jax.Array)


def _named_leaves(tree: Any) -> list[tuple[str, Any]]:
    return [(jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def _on_host(leaf: Any) -> Any:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _from_bytes(data: Any, model: Any) -> Any:
    if is_key(model):
        words = _from_bytes(data, jax.random.key_data(model))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(model))
    array = data.view(model.dtype).reshape(model.shape)
    if isinstance(model, jax.Array):
        return place_like(array, model)
    return array[()] if isinstance(model, np.generic) else array


def broadcast_parameters(
    params: Any, root_rank: int = 0, process_set: ProcessSet = global_process_set
) -> Any:
    """Returns the root's pytree, such as a model's parameters and its optimizer's state.

    Every leaf keeps its type and its exact value: JAX and NumPy arrays of any dtype, PRNG keys, and
    Python scalars and other objects, which travel pickled. Under `jit` this is `broadcast`.
    """
    named = _named_leaves(params)
    if is_staging() or any(isinstance(leaf, jax.core.Tracer) for _, leaf in named):
        return broadcast(params, root_rank, process_set=process_set)

    root = read_root(root_rank, process_set)
    layout = [
        f"params{path} ({leaf.dtype}{list(leaf.shape)})" if _is_array(leaf) else f"params{path}"
        for path, leaf in named
    ]
    check_alike(layout, "pytrees", "leaves", process_set)

    label = "roundel.broadcast_parameters"
    leaves = [leaf for _, leaf in named]
    own_bytes = [_on_host(leaf).ravel().view(np.uint8) for leaf in leaves if _is_array(leaf)]
    own_objects = [leaf for leaf in leaves if not _is_array(leaf)]
    arrays = iter(roundel.grouped_broadcast(own_bytes, root, label, process_set))
    objects = iter(roundel.broadcast_object(own_objects, root, label, process_set))
    return jax.tree.structure(params).unflatten(
        _from_bytes(next(arrays), leaf) if _is_array(leaf) else next(objects) for leaf in leaves
    )


def check_replicas(tree: Any, process_set: ProcessSet = global_process_set) -> None:
    """Raises MismatchError on every member, naming the first leaf whose bits differ anywhere."""
    _require_eager("check_replicas")
    # The text of a function, which some models keep among their leaves, holds its address.
    named = [(path, _on_host(leaf)) for path, leaf in _named_leaves(tree) if not callable(leaf)]
    roundel.check_replicas(named, process_set)


def join(*, process_set: ProcessSet = global_process_set) -> int:
    """Says that this rank has run out of data, and waits until all have.

    Meanwhile it adds nothing to the others' allreduces, and its own parameters stay as they are.
    Returns the rank that joined last, from which to broadcast them.
    """
    _require_eager("join")
    synchronize()
    return _missed_steps.join(process_set)


def remove_process_set(process_set: ProcessSet) -> bool:
    """Undoes `add_process_set`, once the compiled collectives have finished."""
    synchronize()
    return roundel.remove_process_set(process_set)


def shutdown() -> None:
    """Leaves the job, once the compiled collectives have finished.

    Raises MismatchError on rank 0 if it missed steps in `join`, and no broadcast has followed.
    """
    try:
        synchronize()
    except Exception as error:  # This is how a program recovers from one, so it must not raise.
        warnings.warn(f"a compiled collective had failed: {error}", RuntimeWarning, stacklevel=2)
    finally:
        roundel.shutdown()
    if behind := _missed_steps.settle():
        raise behind


@atexit.register
def _shut_down_at_exit() -> None:
    # An exception would not change the exit status here, so the launcher is told.
    if behind := _missed_steps.settle():
        print(f"MismatchError: {behind}", file=sys.stderr, flush=True)
        _native.fail(f"MismatchError: {behind}")
    shutdown()
