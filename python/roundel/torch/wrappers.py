"""The methods that `DistributedOptimizer` puts in front of those of an optimizer's own class."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor

from roundel._core.gradient_plan import check_passes
from roundel._core.objects import broadcast_object
from roundel._native import are_same_objects
from roundel.errors import UsageError
from roundel.options import Max
from roundel.torch import _compat, clipping, missed_steps
from roundel.torch.fsdp import refuse_fsdp
from roundel.torch.functions import broadcast_parameters
from roundel.torch.gradient_allreduce import GradientAllreduce
from roundel.torch.missed_steps import Progress
from roundel.torch.mpi_ops import allreduce, allreduce_
from roundel.torch.optimizer_state import copy_state
from roundel.torch.reducer import Reducer
from roundel.torch.replica_watch import ReplicaWatch
from roundel.torch.shards import shard_test
from roundel.torch.uncompiled import uncompiled

Closure = Callable[[], Any]
_SCALER_QUERY = "_step_supports_amp_scaling"


class Wrapper(torch.optim.Optimizer):  # type: ignore[misc]
    """What the two kinds share. Attributes start with `_roundel`, to keep clear of the base's."""

    def _roundel_start(
        self, reduction: GradientAllreduce, names: dict[int, str], passes_per_step: int
    ) -> None:
        process_set = reduction.process_set
        self._roundel_allreduce = reduction
        self._roundel_names = names
        self._roundel_alone = not process_set.included() or process_set.size() == 1
        self.backward_passes_per_step = passes_per_step
        self._roundel_watch = ReplicaWatch(process_set)
        self._roundel_steps = 0
        self._roundel_is_scaled = False
        #: Runs if this object is dropped before its first step.
        self._roundel_if_unused: weakref.finalize[..., Any] | None = None
        self._roundel_refuse_shards()
        if not self._roundel_alone:
            clipping.install()
            missed_steps.register(self, process_set)

    def _roundel_parameters(self) -> list[Tensor]:
        """Each once, in the order of their names, so that ranks may list them differently."""
        unique = {id(each): each for group in self.param_groups for each in group["params"]}
        return sorted(unique.values(), key=lambda each: self._roundel_names.get(id(each), ""))

    def _roundel_refuse_shards(self) -> None:
        if self._roundel_alone:
            return
        refuse_fsdp(
            self._roundel_parameters(),
            "FSDP reduces their gradients itself, so use the optimizer without "
            'DistributedOptimizer, after torch.distributed.init_process_group("roundel")',
        )
        if any(map(shard_test(), self._roundel_parameters())):
            raise UsageError(
                "this would average different ranks' embedding shards; wrap the optimizer with "
                "the DistributedOptimizer of roundel.torch.embedding"
            )

    @uncompiled
    def _roundel_count_step(self, parameters: list[Tensor]) -> None:
        self._roundel_steps += 1
        if self._roundel_if_unused is not None:
            self._roundel_if_unused.detach()
            self._roundel_if_unused = None
        if not self._roundel_alone:
            passes = self.backward_passes_per_step
            self._roundel_watch.count_step(parameters, self._roundel_names, passes)

    def _roundel_progress(self) -> Progress:
        return Progress(self._roundel_steps)

    def _roundel_count_from(self, passes: int | None) -> None:
        self._roundel_steps = 0

    def _roundel_copy_from(self, root: int) -> None:
        process_set = self._roundel_allreduce.process_set
        parameters = self._roundel_parameters()
        is_scaled = broadcast_object(self._roundel_is_scaled, root, None, process_set)
        scalers = clipping.scaler_class() if is_scaled else None
        missed_steps.copy_schedulers_and_scalers(self.param_groups, scalers, root, process_set)
        broadcast_parameters(parameters, root, process_set=process_set)
        self._roundel_copy_state(parameters, root)

    def _roundel_copy_state(self, parameters: list[Tensor], root: int) -> None:
        copy_state(self, parameters, root, self._roundel_allreduce.process_set)

    @uncompiled
    def _roundel_before_scaler(self) -> None:
        """Runs before a GradScaler looks for an overflow, so that all ranks find the same."""
        if not self._roundel_alone:
            self._roundel_is_scaled = True
            self._roundel_share_overflow()

    def _roundel_share_overflow(self) -> None:
        raise NotImplementedError

    def _roundel_spread_overflow(self, parameters: list[Tensor]) -> None:
        """If any rank's gradients have overflowed, makes this rank's do so too."""
        gradients = [each.grad for each in parameters if each.grad is not None]
        overflowed = torch.tensor(not all(map(_is_finite, gradients)), device="cpu")
        process_set = self._roundel_allreduce.process_set
        if allreduce_(overflowed, name="roundel.overflow", op=Max, process_set=process_set):
            for gradient in gradients:
                gradient.detach().mul_(torch.inf)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If it does, a GradScaler's next act is to look for an overflow, without `unscale_`."""
        supports = bool(self.__dict__.get(_SCALER_QUERY, getattr(super(), _SCALER_QUERY, False)))
        if supports:
            self._roundel_before_scaler()
        return supports

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self.__dict__[_SCALER_QUERY] = value

    def set_backward_passes_per_step(self, passes: int) -> None:
        check_passes(passes)
        self.backward_passes_per_step = passes

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "a distributed optimizer cannot be pickled or copied; use its state_dict() instead"
        )


class ReducingWrapper(Wrapper):
    """Steps with gradients that have been reduced over the ranks."""

    def _roundel_start(
        self, reduction: GradientAllreduce, names: dict[int, str], passes_per_step: int
    ) -> None:
        super()._roundel_start(reduction, names, passes_per_step)
        self._roundel_reducer = Reducer(reduction, passes_per_step, names)
        self._roundel_skipping = False
        self._roundel_listed: list[list[Tensor]] = []
        self._roundel_follow()

    def _roundel_follow(self) -> None:
        """Keeps up with parameters that were added to the groups, or replaced, after wrapping."""
        listed, known = [group["params"] for group in self.param_groups], self._roundel_listed
        if len(listed) == len(known) and all(map(are_same_objects, listed, known)):
            return
        self._roundel_listed = list(map(list, listed))
        # Parameters may only have been regrouped.
        if not (self._roundel_alone or are_same_objects(chain(*listed), chain(*known))):
            self._roundel_reducer.follow(self._roundel_parameters())

    @uncompiled
    def _roundel_finish(self, for_step: bool = False) -> None:
        if self._roundel_alone:
            return
        self._roundel_follow()
        if self._roundel_reducer.synchronized:
            self._roundel_reducer.finish_again()
        else:
            self._roundel_reducer.finish(for_step)

    def _roundel_share_overflow(self) -> None:
        if not self._roundel_skipping:
            self._roundel_follow()
            self._roundel_reducer.settle()

    def _roundel_progress(self) -> Progress:
        reducer = self._roundel_reducer
        passes = 0 if reducer.passes.were_cleared() else reducer.passes.value
        return Progress(self._roundel_steps + reducer.reductions, passes)

    def _roundel_count_from(self, passes: int | None) -> None:
        super()._roundel_count_from(passes)
        self._roundel_reducer.count_from(passes)

    def _roundel_reducing(self, closure: Closure) -> Closure:
        def reducing() -> Any:
            loss = closure()
            self._roundel_finish()
            if self._roundel_alone or not isinstance(self, torch.optim.LBFGS):
                return loss
            # Its line search and its test for convergence must go the same way on every rank.
            op, process_set = self._roundel_allreduce.op, self._roundel_allreduce.process_set
            loss = torch.as_tensor(loss).detach()
            return allreduce(loss, op=op, process_set=process_set)

        return reducing

    def synchronize(self) -> None:
        """Makes sure that the gradients are reduced. Every rank calls it."""
        self._roundel_finish()
        self._roundel_reducer.synchronized = True

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this, `step` takes the gradients as they are. Use it after `synchronize`."""
        previous, self._roundel_skipping = self._roundel_skipping, True
        try:
            yield
        finally:
            self._roundel_skipping = previous

    def set_backward_passes_per_step(self, passes: int) -> None:
        super().set_backward_passes_per_step(passes)
        self._roundel_reducer.passes_per_step = passes

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._roundel_refuse_shards()
        self._roundel_follow()

    @uncompiled
    def _roundel_before_step(self, closure: Closure | None) -> Closure | None:
        if self._roundel_steps == 0:
            self._roundel_refuse_shards()  # FSDP may have taken the parameters over since.
        if self._roundel_skipping:
            if self._roundel_reducer.synchronized and not self._roundel_alone:
                self._roundel_reducer.confirm()
            self._roundel_reducer.stop_guarding()
            return closure
        if closure is not None:
            return self._roundel_reducing(closure)
        if self._roundel_reducer.synchronized:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() context after "
                "optimizer.synchronize(), so the gradients are reduced a second time",
                stacklevel=5,
            )
        self._roundel_finish(for_step=True)
        return None

    @uncompiled
    def _roundel_after_step(self) -> None:
        self._roundel_reducer.reset()

    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        closure = self._roundel_before_step(closure)
        self._roundel_count_step(self._roundel_reducer.parameters)
        result = super().step(*_unless_absent(closure, args), **kwargs)
        self._roundel_after_step()
        return result

    @uncompiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._roundel_reducer.reset()
        super().zero_grad(*args, **kwargs)


class AdasumWrapper(Wrapper):
    """Each rank steps by itself, and Adasum merges the changes."""

    def _roundel_copy_state(self, parameters: list[Tensor], root: int) -> None:
        """Each rank has a state of its own, so only the options are copied."""
        super()._roundel_copy_state([], root)

    def _roundel_share_overflow(self) -> None:
        """Gradients stay local, so an overflow on one rank is copied into those of the others."""
        self._roundel_spread_overflow(self._roundel_parameters())

    def synchronize(self) -> None:
        """Does nothing: what the ranks exchange exists only during `step`."""

    def skip_synchronize(self) -> NoReturn:
        raise AssertionError("Skipping synchronization is not supported when using Adasum")

    @uncompiled
    def step(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        parameters = self._roundel_parameters()
        self._roundel_count_step(parameters)
        weights = [each.detach() for each in parameters if each.requires_grad]
        starts = [weight.clone() for weight in weights]
        loss = super().step(*_unless_absent(closure, args), **kwargs)
        changes = [weight - start for weight, start in zip(weights, starts, strict=True)]
        try:
            self._roundel_allreduce.reduce_in_place(changes)
            for start, change in zip(starts, changes, strict=True):
                start.add_(change)
        finally:
            for weight, start in zip(weights, starts, strict=True):
                weight.copy_(start)
        return loss


def _is_finite(gradient: Tensor) -> bool:
    if gradient.is_sparse:
        _compat.SPARSE.require()
        gradient = gradient._values()
    return bool(gradient.isfinite().all())


def _unless_absent(closure: Closure | None, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Not every optimizer's `step` takes a closure."""
    return () if closure is None and not args else (closure, *args)


# The base's `step` runs the step hooks. Without this mark, loading a state would wrap ours to run
# them as well.
ReducingWrapper.step.hooked = AdasumWrapper.step.hooked = True  # type: ignore[attr-defined]
