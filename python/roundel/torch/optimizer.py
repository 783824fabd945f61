"""Turns an optimizer into one that keeps the ranks' parameters equal."""

import warnings
import weakref
from collections import Counter
from collections.abc import Iterable
from types import MethodType
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from roundel._core.gradient_plan import Groups, check_passes, check_predivide_factor, resolve_groups
from roundel._core.runtime import rank
from roundel.errors import UsageError
from roundel.options import Adasum, Average, Max, Min, Product, Sum
from roundel.process_sets import ProcessSet, global_process_set
from roundel.torch import _compat
from roundel.torch.compression import Compression, wire_of
from roundel.torch.gradient_allreduce import GradientAllreduce
from roundel.torch.sharded_optimizer.wrapper import ShardedWrapper, check_shardable
from roundel.torch.wrappers import AdasumWrapper, ReducingWrapper, Wrapper

__all__ = ["DistributedOptimizer"]


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    sharded: bool = False,
    _kind: type[Wrapper] | None = None,
) -> Any:
    """Returns an optimizer of a subclass of the given one's, which steps with reduced gradients.

    The two share their state, defaults and parameter groups, so a scheduler of either serves both.
    The gradients of `backward_passes_per_step` passes are added up locally and then reduced with
    `op`. With Adasum, each rank steps by itself and the changes are merged.

    If `sharded`, each rank keeps the state of its part of the weights, and updates only that.
    """
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    if isinstance(optimizer, Wrapper):
        raise UsageError("the optimizer is already distributed")
    _compat.OPTIMIZER.require()
    check_passes(backward_passes_per_step)
    if op not in (Average, Sum, Adasum, Min, Max, Product):
        raise UsageError(f"op must be Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    check_predivide_factor(gradient_predivide_factor, op)
    wire_of(compression)
    names = _read_names(optimizer, named_parameters)
    _check_groups(resolve_groups(num_groups, groups))

    if sharded and _kind is not None:
        raise UsageError("an optimizer of sharded embeddings cannot be sharded again")
    scalar_keys = check_shardable(optimizer, op) if sharded else set()

    has_peers = len(process_set.group.ranks) > 1 and process_set.included()
    base = type(optimizer)
    kind = _kind or ReducingWrapper
    if has_peers and _kind is None and (sharded or op == Adasum):
        kind = ShardedWrapper if sharded else AdasumWrapper
    subclass = type(base.__name__, (kind, base), {})
    wrapper: Any = object.__new__(subclass)
    # A scheduler puts a `step` on the instance, which would bypass the subclass's.
    vars(wrapper).update((key, value) for key, value in vars(optimizer).items() if key != "step")
    wrapper._roundel_start(
        GradientAllreduce(process_set, op, compression, gradient_predivide_factor, sparse_as_dense),
        names,
        backward_passes_per_step,
    )
    if isinstance(wrapper, ShardedWrapper):
        wrapper._roundel_state.scalar_keys |= scalar_keys
    _keep_together(optimizer, wrapper)
    if not wrapper._roundel_alone:
        wrapper._roundel_if_unused = weakref.finalize(wrapper, _disable, weakref.ref(optimizer))
        wrapper._roundel_if_unused.atexit = False
    return wrapper


def _disable(original: weakref.ref[Optimizer]) -> None:
    """For an optimizer whose distributed one is gone without having stepped."""

    def step(*args: object, **kwargs: object) -> NoReturn:
        raise UsageError(
            "the result of DistributedOptimizer was dropped, so each rank would train alone; "
            "write `optimizer = hvd.DistributedOptimizer(optimizer, ...)`"
        )

    if (optimizer := original()) is not None:
        optimizer.step = MethodType(step, optimizer)  # A scheduler expects a method.


def _keep_together(original: Optimizer, wrapper: Optimizer) -> None:
    """Keeps a scheduler that was made for `original` in charge of `wrapper`."""
    both = weakref.WeakSet([original, wrapper])

    def share_loaded_state(loaded: Optimizer) -> None:
        for each in both:
            each.state, each.param_groups = loaded.state, loaded.param_groups

    # The two have the same tables of hooks, which an optimizer lacks if it only poses as one.
    if hasattr(original, "_optimizer_load_state_dict_post_hooks"):
        original.register_load_state_dict_post_hook(share_loaded_state, prepend=True)
    # That scheduler warns unless `original` has been stepped. Which mark it reads depends on the
    # version.
    original._opt_called = True
    if getattr(original.step, "_with_counter", False):
        original._step_count = max(original._step_count, 1)


def _read_names(
    optimizer: Optimizer, named_parameters: Iterable[tuple[str, Tensor]] | None
) -> dict[int, str]:
    """Returns the names by the `id` of their parameter."""
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise UsageError(
            "named_parameters should be a sequence of tuples (name, parameter), "
            "usually produced by model.named_parameters()"
        )
    repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise UsageError(f"the names in named_parameters must be unique; these repeat: {repeated}")
    names = {id(parameter): str(name) for name, parameter in pairs}
    unnamed = [
        list(parameter.shape)
        for group in optimizer.param_groups
        for parameter in group["params"]
        if id(parameter) not in names
    ]
    if unnamed:
        raise UsageError(f"named_parameters lacks the optimizer's parameters of shapes {unnamed}")
    return names


def _check_groups(groups: Groups) -> None:
    if groups is None:
        return
    if isinstance(groups, list):
        if not all(
            isinstance(group, list | tuple) and all(isinstance(each, Tensor) for each in group)
            for group in groups
        ):
            raise UsageError("groups must be a list of lists of tensors")
        members = [id(each) for group in groups for each in group]
        if len(set(members)) < len(members):
            raise UsageError("groups lists a parameter more than once")
    elif not isinstance(groups, int) or groups <= 0:
        raise UsageError(f"groups must be a positive integer or a list of lists, not {groups!r}")
    if rank() == 0:
        warnings.warn("groups has no effect: gradients are grouped automatically", stacklevel=3)
