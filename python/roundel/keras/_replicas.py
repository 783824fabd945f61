"""Finds the variables that ranks should hold in common, and sends them."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import roundel
from roundel.basics import ProcessSet, global_process_set, rank
from roundel.keras import _compat
from roundel.keras._backend import backend, dialect
from roundel.keras._reduction import Reduction, optimizers_of, reductions_of
from roundel.keras._version import IS_KERAS_3, keras
from roundel.sharded_tables import is_shard


def without(variables: Iterable[Any], unwanted: Iterable[Any]) -> list[Any]:
    skipped = set(map(id, unwanted))
    return [each for each in variables if id(each) not in skipped]


def has_own_train_step(model: Any) -> bool:
    return getattr(model.train_step, "__func__", None) is not keras.Model.train_step


def layers_of(model: Any) -> list[Any]:
    _compat.MODELS.require()
    return list(model._flatten_layers())


def weights_of(model: Any) -> list[Any]:
    """Leaves out what Keras lists among them though it only describes this rank's last batches."""
    passing = [each for metric in model.metrics for each in metric.variables]
    for layer in layers_of(model):
        if getattr(layer, "stateful", False):
            passing += dialect.flatten(getattr(layer, "states", None))
    if model.built or IS_KERAS_3:
        weights = model.weights
    else:  # Keras 2 does not list those of a model that is partly built.
        layers = [each for each in layers_of(model) if not isinstance(each, keras.Model)]
        weights = list({id(w): w for each in layers for w in each.weights}.values())
    return without(filter(dialect.is_variable, weights), passing)


def batch_statistics(model: Any) -> list[Any]:
    layers = [each for each in layers_of(model) if hasattr(each, "moving_mean")]
    return [each for layer in layers for each in layer.non_trainable_weights]


def build_optimizer(model: Any) -> None:
    # Where there are several optimizers, only the training step knows which serves a weight.
    if optimizers_of(model) == [model.optimizer]:
        dialect.build(model.optimizer, model.trainable_variables)


def optimizer_state(
    optimizers: Sequence[Any], weights: Sequence[Any], local: Sequence[Any] = ()
) -> list[Any]:
    """Leaves out the state for `local` weights, and the gradients that this rank has summed."""
    state = []
    for optimizer in optimizers:
        reduction = Reduction.of(optimizer)
        accumulator = reduction.accumulator if reduction else None
        own = set(map(id, accumulator.variables)) if accumulator else set()
        state += [v for v in dialect.state_of(optimizer, weights, local) if id(v) not in own]
        state += [accumulator.passes] if accumulator else []
    return state


def shared_variables(
    optimizers: Sequence[Any], weights: Sequence[Any], local: Sequence[Any]
) -> list[Any]:
    """The `weights` that are not `local`, and the optimizers' state."""
    weights = list(filter(dialect.is_variable, weights))  # Keras 2 lists lookup tables too.
    return without(weights + optimizer_state(optimizers, weights, local), local)


def _bytes_of(array: Any) -> Any:
    """As bytes, any type can travel. The added axis lets the engine still compare the shapes."""
    return np.ascontiguousarray(array[..., np.newaxis]).view(np.uint8)


def digest_of(variable: Any) -> int:
    return zlib.crc32(_bytes_of(dialect.read(variable)).ravel().data)


def layout_of(variables: Iterable[Any]) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in variables]


def flattened(variables: Sequence[Any]) -> Any:
    return np.concatenate([dialect.read(each).astype(np.float64).ravel() for each in variables])


def write_flattened(variables: Sequence[Any], values: Any) -> None:
    for variable in variables:
        old = dialect.read(variable)
        dialect.write(variable, values[: old.size].reshape(old.shape).astype(old.dtype))
        values = values[old.size :]


def broadcast_variables(
    variables: Sequence[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    keeps_own: bool = False,
) -> None:
    if not variables:
        return
    arrays = [dialect.read(variable) for variable in variables]
    raw = list(map(_bytes_of, arrays))
    received = roundel.grouped_broadcast(raw, root_rank, "roundel.keras.variables", process_set)
    if rank() != root_rank and not keeps_own:
        for variable, array, data in zip(variables, arrays, received, strict=True):
            dialect.write(variable, data.view(array.dtype).reshape(array.shape))


class Replica:
    """This rank's copy of what the members of a process set train together."""

    def __init__(self, model: Any, process_set: ProcessSet) -> None:
        self.model = model
        self.process_set = process_set
        self.optimizers: list[Any] = []
        #: What a broadcast callback was told to leave out.
        self.declared_local: list[Any] = []

    def own_weights(self) -> list[Any]:
        """Shards and local variables, in which ranks differ on purpose."""
        weights = weights_of(self.model)
        own = [each for each in weights if is_shard(each)] + self.declared_local
        rest = without(weights, own)
        for reducer in (each.reducer for each in reductions_of(self.model)):
            is_local = reducer.which_are_local(rest)
            own += [each for each, flag in zip(rest, is_local, strict=True) if flag]
            own += [w for layer in reducer._local_layers for w in getattr(layer, "weights", ())]
        own += [each for each in rest if backend.is_kept_apart(each, self.process_set)]
        return without(weights, without(weights, own))

    def weights(self) -> list[Any]:
        def is_trained_by(optimizers: Iterable[Any], weight: Any) -> bool:
            return any(dialect.trains(each, weight) for each in optimizers)

        others = without(optimizers_of(self.model), self.optimizers)
        return [
            each
            for each in without(weights_of(self.model), self.own_weights())
            if not is_trained_by(others, each) or is_trained_by(self.optimizers, each)
        ]

    def state(self) -> list[Any]:
        state = optimizer_state(self.optimizers, weights_of(self.model), self.own_weights())
        return [each for each in state if not is_shard(each)]

    def rates(self) -> list[Any]:
        """The learning rates that are variables, and not schedules."""
        rates = map(dialect.rate_variable, self.optimizers)
        return [each for each in rates if dialect.is_variable(each)]

    def is_built(self) -> bool:
        return bool(self.model.built) and all(map(dialect.is_built, self.optimizers))

    def compare(self) -> None:
        """Raises on all members if the replicas have drifted apart."""
        weights = self.weights()
        shared = without(weights, without(weights, self.model.trainable_weights))
        for optimizer in self.optimizers:
            trained = [each for each in shared if dialect.trains(optimizer, each)]
            if reduction := Reduction.of(optimizer):
                reduction.reducer.compare_replicas(trained)

    def progress(self) -> tuple[int, int]:
        """The number of updates, and of passes towards the next."""
        reductions = filter(None, map(Reduction.of, self.optimizers))
        passes = [each.accumulator.passes for each in reductions if each.accumulator]
        updates = sum(int(dialect.read(each.iterations)) for each in self.optimizers)
        return updates, sum(int(dialect.read(each)) for each in passes)
