"""What happens around `Model.fit`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from roundel._native import checks_replicas
from roundel.basics import global_process_set, is_initialized, size
from roundel.keras import _compat
from roundel.keras._backend import backend, dialect
from roundel.keras._callback_kinds import is_ours
from roundel.keras._reduction import Reduction, optimizers_of, reductions_of
from roundel.keras._replicas import Replica, build_optimizer, weights_of, without
from roundel.keras._run import Hooks, Request, Run
from roundel.keras._start import Start
from roundel.keras._version import keras
from roundel.keras.callbacks import BroadcastGlobalVariablesCallback, MetricAverageCallback
from roundel.keras.elastic import UpdateBatchStateCallback, _missing_callbacks
from roundel.keras.optimizer import DistributedOptimizer
from roundel.sharded_tables import is_shard, refuse_to_broadcast_shards


def _listed(callbacks: Any) -> list[Any]:
    if type(callbacks) is keras.callbacks.CallbackList:
        callbacks = callbacks.callbacks
    return list(dialect.flatten(callbacks)) if callbacks else []


def concerns_us(model: Any, callbacks: Any) -> bool:
    return bool(reductions_of(model)) or any(map(is_ours, _listed(callbacks)))


def _distribute(model: Any, local: Sequence[Any]) -> None:
    """Averaging does no harm where the model's own step has reduced the gradients already."""
    if not checks_replicas():  # The ranks train apart on purpose.
        return
    shards = [each for each in weights_of(model) if is_shard(each)]
    for optimizer in optimizers_of(model):
        DistributedOptimizer(
            optimizer, sparse_as_dense=bool(shards), scale_local_gradients=bool(shards)
        )
        for variable in (*shards, *local):
            optimizer.register_local_var(variable)


def _replicas_of(model: Any) -> list[Replica]:
    """One for each process set, in an order on which all ranks agree."""
    replicas: dict[int, Replica] = {}
    for optimizer in optimizers_of(model):
        reduction = Reduction.of(optimizer)
        if reduction and reduction.reducer.member_count() > 1:
            process_set = reduction.reducer.process_set
            replica = replicas.setdefault(process_set.group.id, Replica(model, process_set))
            replica.optimizers.append(optimizer)
    return [replica for _, replica in sorted(replicas.items())]


def _finishing(model: Any, starts: Sequence[Start], undo: contextlib.ExitStack) -> Any:
    """A callback that has the first step complete the starts."""

    def send() -> None:
        for start in starts:
            start.send_everything()

    def variables() -> list[Any]:
        return [each for start in starts for section in start.sections() for each in section]

    def cancel() -> None:
        for start in starts:
            start.is_pending = False

    def on_train_begin(logs: Any = None) -> None:
        if any(start.is_pending for start in starts):
            backend.before_first_step(model, lambda: build_optimizer(model), variables, send)

    undo.callback(cancel)
    return Hooks(on_train_begin=on_train_begin)


def _join_runs(model: Any, arguments: dict[str, Any], undo: contextlib.ExitStack) -> None:
    callbacks = arguments["callbacks"]
    broadcasts = [each for each in callbacks if isinstance(each, BroadcastGlobalVariablesCallback)]
    local = [variable for each in broadcasts for variable in each._local]
    if not reductions_of(model):
        _distribute(model, local)
    replicas = _replicas_of(model)
    # The callback is for all ranks, so a run among fewer cannot do its work for it.
    covers_job = any(len(each.process_set.ranks) == size() for each in replicas)
    is_first = any(model not in each._served for each in broadcasts)
    request = Request(broadcasts[0].root_rank, is_first) if broadcasts else None
    for each in broadcasts if covers_job else ():
        each._check_root()
        each.set_model(model)
        refuse_to_broadcast_shards(each._variables())
        each._served.add(model)
        if type(each).on_train_begin is BroadcastGlobalVariablesCallback.on_train_begin:
            callbacks.remove(each)

    starts = []
    for replica in replicas:
        replica.declared_local = local
        is_whole = len(replica.process_set.ranks) == size()
        asked = request if is_whole else None
        run = Run(replica, callbacks, arguments["initial_epoch"], asked, undo)
        if is_first and not covers_job:
            run.start = None
        starts += [run.start] if run.start else []
        callbacks, arguments["initial_epoch"] = run.callbacks(), run.initial_epoch
    arguments["callbacks"] = [*callbacks, _finishing(model, starts, undo)]


def fit_in_graph(model: Any, fit: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A TF1 graph's `fit` gets the two callbacks, where the script has not put them first."""
    callbacks = _listed(arguments["callbacks"])
    if is_initialized() and size() > 1:
        broadcasts = [x for x in callbacks if isinstance(x, BroadcastGlobalVariablesCallback)]
        if not reductions_of(model):
            _distribute(model, [variable for each in broadcasts for variable in each._local])
        if {each.reducer.member_count() for each in reductions_of(model)} == {size()}:
            averages = [each for each in callbacks if isinstance(each, MetricAverageCallback)]
            local = Replica(model, global_process_set).own_weights()
            first = broadcasts or [BroadcastGlobalVariablesCallback(0, local_variables=local)]
            first += averages or [MetricAverageCallback()]
            callbacks = first + without(callbacks, first)
    return fit(model, **arguments | {"callbacks": callbacks})


def fit_together(model: Any, fit: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """`arguments` are all those of `fit`, by name."""
    _compat.TRAINING.require()
    arguments["callbacks"] = _listed(arguments["callbacks"])
    arguments["callbacks"] += _missing_callbacks(arguments["callbacks"])
    with contextlib.ExitStack() as undo:
        for callback in arguments["callbacks"]:
            if isinstance(callback, UpdateBatchStateCallback):
                undo.enter_context(callback._dealing(model, arguments))
        if is_initialized() and size() > 1:
            _join_runs(model, arguments, undo)
        return fit(model, **arguments)
