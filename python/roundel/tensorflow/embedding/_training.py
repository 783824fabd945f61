"""The tape, optimizer and broadcasts for a model in which some variables are shards."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from roundel import tensorflow as replicated
from roundel._core.runtime import size
from roundel.errors import UsageError
from roundel.keras import callbacks
from roundel.keras._reduction import Reduction, unscaled
from roundel.options import Average
from roundel.sharded_tables import is_shard
from roundel.tensorflow._ops import no_autograph
from roundel.tensorflow.embedding._distributed import IS_CUT
from roundel.tensorflow.keras import optimizer as replicated_keras
from roundel.tensorflow.reducer import GradientReducer, embedding_shards

#: Optimizers whose step for one element depends on others of its variable.
_ON_WHOLE_VARIABLES = {"adafactor", "lamb", "lars"}


class _Shards:
    """Poses as a local layer that holds every shard, also of layers that are yet to be made."""

    @property
    def trainable_weights(self) -> list[Any]:
        return list(embedding_shards.values())


def _keep_shards(reducer: GradientReducer) -> None:
    if reducer.process_set.size() != size():
        raise UsageError("sharded tables need gradients reduced over all ranks")
    if reducer.op != Average and reducer.scale_local_gradients:
        raise UsageError("sharded tables need op=Average, or else scale_local_gradients=False")
    reducer.add_local_layers(_Shards())
    reducer.sparse_as_dense = True


def _refuse_cut_tables(reducer: GradientReducer, culprit: str) -> None:
    """Which tables an optimizer trains is known only when it gets their gradients."""
    which_are_local = reducer.which_are_local

    def checking(sources: Sequence[Any]) -> list[bool]:
        if any(getattr(each, IS_CUT, False) for each in sources):
            raise UsageError(
                f"{culprit} works on whole tables, but one is cut into slices: train the tables "
                "with an optimizer that works element by element, and clip with clipvalue"
            )
        return which_are_local(sources)

    vars(reducer)["which_are_local"] = checking


def _without_shards(variables: Iterable[Any]) -> list[Any]:
    return [each for each in variables if not is_shard(each)]


@no_autograph
def DistributedGradientTape(gradtape: tf.GradientTape, *args: Any, **kwargs: Any) -> Any:
    """That of `roundel.tensorflow`, for which shards are local and other gradients dense."""
    tape = replicated.DistributedGradientTape(gradtape, *args, **kwargs)
    _keep_shards(tape._reducer)
    return tape


def DistributedOptimizer(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """That of `roundel.tensorflow.keras`, for which shards are local and other gradients dense."""
    if getattr(unscaled(optimizer), "global_clipnorm", None) and size() > 1:
        raise UsageError(
            "global_clipnorm would differ by rank, since each has other shards: use clipvalue"
        )
    reduction = Reduction.of(replicated_keras.DistributedOptimizer(optimizer, *args, **kwargs))
    assert reduction is not None
    _keep_shards(reduction.reducer)
    inner = unscaled(optimizer)
    if getattr(inner, "clipnorm", None):
        _refuse_cut_tables(reduction.reducer, "clipnorm")
    elif any(kind.__name__.lower() in _ON_WHOLE_VARIABLES for kind in type(inner).__mro__):
        _refuse_cut_tables(reduction.reducer, type(inner).__name__)
    return optimizer


@no_autograph
def broadcast_variables(model_vars: Iterable[Any], root_rank: int = 0) -> Any:
    """Copies the variables of `root_rank`, except shards and an optimizer's state for them."""
    return replicated.broadcast_variables(_without_shards(model_vars), root_rank)


class BroadcastGlobalVariablesCallback(callbacks.BroadcastGlobalVariablesCallback):
    """That of `roundel.keras`, which leaves out shards and the optimizer's state for them."""

    def _variables(self) -> list[Any]:
        return _without_shards(super()._variables())
