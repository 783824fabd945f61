"""What an Optax transformation can see of the replicas."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from roundel import _native
from roundel._core.sketches import FLOATS
from roundel.jax._ordering import is_staging
from roundel.jax._replica_watch import ReplicaWatch
from roundel.process_sets import ProcessSet

# Whole updates would have to be written to memory, where XLA otherwise adds them as it goes.
_SAMPLE_LENGTH = 64


def _weights_in(tree: Any) -> dict[str, Any]:
    """By path, the leaves that can be sketched."""
    return {
        jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(leaf, jax.Array | np.ndarray)
        and leaf.size > 0
        and (leaf.dtype.name in FLOATS or jnp.issubdtype(leaf.dtype, jnp.complexfloating))
    }


def _sample(leaf: Any) -> Any:
    """The start of its first row."""
    return (
        leaf if leaf.ndim == 0 else leaf[(0,) * (leaf.ndim - 1) + (slice(_SAMPLE_LENGTH),)].copy()
    )


def _count_step(watch: ReplicaWatch, named: dict[str, Any], passes: int, **more: Any) -> None:
    names = {id(leaf): name for name, leaf in named.items()}
    watch.count_step(list(named.values()), names, passes, **more)


class PytreeWatch:
    """An `update` need not be given the parameters. They are then alike if they were so at `init`
    or have been broadcast since, and if the updates are alike.
    """

    def __init__(self, process_set: ProcessSet, passes: int = 1) -> None:
        self._process_set = process_set
        self._passes = passes
        self._start: dict[str, Any] = {}

    def note_start(self, params: Any) -> None:
        weights = _weights_in(params)
        if is_staging() or any(isinstance(leaf, jax.core.Tracer) for leaf in weights.values()):
            weights = {}
        # Each shape costs a compilation. A body may be pretrained, and its head new.
        drawn = [path for path, leaf in weights.items() if leaf.ndim > 1] or list(weights)
        self._start = {
            f"params{path} at init (pass update the current params)": _sample(weights[path])
            for path in drawn[:1] + drawn[-1:]
        }

    def before_update(self, params: Any, gradients: Any) -> None:
        if params is None:
            watch = ReplicaWatch(self._process_set, until_broadcast=True)
            _count_step(watch, self._start, self._passes)
            return
        weights, of_path = _weights_in(params), _weights_in(gradients)
        paths = [path for path in weights if path in of_path]
        named = {f"params{path}": weights[path] for path in paths}
        watch = ReplicaWatch(self._process_set)
        _count_step(watch, named, self._passes, gradients=[of_path[path] for path in paths])

    def watch_updates(self, updates: Any) -> None:
        if _native.replica_check(self._process_set.group) is None:
            return
        named = {f"updates{path}": _sample(leaf) for path, leaf in _weights_in(updates).items()}
        _count_step(ReplicaWatch(self._process_set), named, self._passes)
