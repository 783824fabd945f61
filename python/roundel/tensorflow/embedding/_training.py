"""The tape, optimizer and broadcasts for a model in which some variables are shards."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from roundel import tensorflow as replicated
from roundel.errors import UsageError
from roundel.keras import callbacks
from roundel.keras._reduction import Reduction, unscaled
from roundel.options import Average
from roundel.runtime import size
from roundel.sharded_tables import is_shard
from roundel.tensorflow._ops import no_autograph
from roundel.tensorflow.keras import optimizer as replicated_keras
from roundel.tensorflow.reducer import GradientReducer, embedding_shards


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
    return optimizer


@no_autograph
def broadcast_variables(model_vars: Iterable[Any], root_rank: int = 0) -> Any:
    """Copies the variables of `root_rank`, except shards and an optimizer's state for them."""
    return replicated.broadcast_variables(_without_shards(model_vars), root_rank)


class BroadcastGlobalVariablesCallback(callbacks.BroadcastGlobalVariablesCallback):
    """That of `roundel.keras`, which leaves out shards and the optimizer's state for them."""

    def _variables(self) -> list[Any]:
        return _without_shards(super()._variables())
