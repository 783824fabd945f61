"""The methods of a sharded optimizer."""

import copy
import hashlib
import weakref
import zlib
from collections import defaultdict
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._core import collectives
from roundel._native import Handle, call
from roundel.errors import CollectiveError, MismatchError, UsageError
from roundel.options import Average, Max, Sum
from roundel.torch import forms, handover
from roundel.torch.compression import UNCOMPRESSED, wire_of
from roundel.torch.gradient_allreduce import GradientAllreduce
from roundel.torch.interception import unobserved
from roundel.torch.optimizer_state import copy_state
from roundel.torch.reducer import receive_handovers
from roundel.torch.sharded_optimizer import fused, trial, unfused
from roundel.torch.sharded_optimizer.outside_writes import OutsideWrites
from roundel.torch.sharded_optimizer.partition import Cut, Partition, axes_of, require_apart
from roundel.torch.sharded_optimizer.state import ShardedState, State, States
from roundel.torch.uncompiled import uncompiled
from roundel.torch.wrappers import Closure, ReducingWrapper

Work = list[tuple[State, Tensor, Cut]]

_DIGEST_BYTES = 8
# The watchdog quotes it if only some ranks come.
_GATHERING = "state_dict() of a sharded optimizer, which every rank must call"


def check_shardable(optimizer: Optimizer, op: int) -> set[str]:
    """Returns the keys of the state that do not have their parameter's shape."""
    if op not in (Average, Sum):
        raise UsageError("a sharded optimizer needs op=Average or op=Sum")
    keys = (_check_group(optimizer, type(optimizer), each) for each in optimizer.param_groups)
    return set().union(*keys)


def _check_group(optimizer: Optimizer, kind: type, group: State) -> set[str]:
    if any(each.is_complex() or each.layout is not torch.strided for each in group["params"]):
        raise UsageError("a sharded optimizer takes neither complex nor sparse parameters")
    return set() if fused.can_fuse(kind, group) else trial.scalar_keys(optimizer, kind, group)


def _options_of(groups: list[State]) -> list[tuple[str, Any]]:
    """A tensor on a device is left out, since reading it would make the host wait."""
    return [
        (name, value.tolist() if isinstance(value, Tensor) else value)
        for group in groups
        for name, value in sorted(group.items())
        if isinstance(value, int | float | tuple) or (isinstance(value, Tensor) and value.is_cpu)
    ]


def _note_writes(parameters: list[Tensor]) -> None:
    """Tells autograd, which does not see the engine's."""
    try:
        torch.autograd.graph.increment_version(parameters)
    except (TypeError, RuntimeError):  # Older versions take one tensor at a time.
        for parameter in parameters:
            torch.autograd.graph.increment_version(parameter)


class ShardedWrapper(ReducingWrapper):
    """Leaves the gradients unreduced until the step, unless the script uses them before that."""

    state: States

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A loss scaler would otherwise leave the unscaling to a fused optimizer's own step."""
        return False

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        pass

    def _roundel_start(
        self, reduction: GradientAllreduce, names: dict[int, str], passes_per_step: int
    ) -> None:
        super()._roundel_start(reduction, names, passes_per_step)
        self._roundel_reducer.defers = True
        self._roundel_kind: type = type(self).__bases__[-1]
        self._roundel_state = ShardedState(reduction.process_set)
        self._roundel_writes = OutsideWrites()
        #: The members that have not joined.
        self._roundel_owners = list(range(len(reduction.process_set.ranks)))
        self._roundel_serial = handover.register_owner(self, reduction.process_set)
        # The hooks also run for the optimizer that was wrapped, whose tables these are.
        reference = weakref.ref(self)

        def loaded(_: Optimizer) -> None:
            if (optimizer := reference()) is not None:
                optimizer._roundel_state.partition = None

        def saved(caller: Optimizer, _: State) -> State | None:
            optimizer = reference()
            if optimizer is None or optimizer is caller or not optimizer._roundel_state.partition:
                return None
            whole: State = optimizer.state_dict()
            return whole

        self.register_load_state_dict_post_hook(loaded)
        self.register_state_dict_post_hook(saved)

    def add_param_group(self, param_group: State) -> None:
        super().add_param_group(param_group)
        keys = _check_group(self._roundel_plain_view(), self._roundel_kind, self.param_groups[-1])
        self._roundel_state.scalar_keys |= keys

    def _roundel_plain_view(self) -> Any:
        """Without the state, whose shapes would mislead a trial."""
        plain: Any = object.__new__(self._roundel_kind)
        vars(plain).update(vars(self), state={})
        return plain

    # Stepping.

    def step(self, closure: Closure | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._roundel_step()
        return loss

    @uncompiled
    def _roundel_step(self) -> None:
        reducer = self._roundel_reducer
        if self._roundel_skipping and not reducer.synchronized:
            self._roundel_finish(for_step=True)  # The end of the pass has not reduced them.
        self._roundel_before_step(None)
        self._roundel_count_step(reducer.parameters)
        are_reduced = not reducer.is_deferred
        with torch.no_grad(), unobserved():
            used, may_differ = self._roundel_agree(reducer.parameters)
            if may_differ:
                self._roundel_watch.compare(reducer.parameters, self._roundel_names)
            if not are_reduced and not self._roundel_can_scatter():
                reducer.reduce_deferred()
                are_reduced = True
            for is_fused, work in self._roundel_plan(used).items():
                try:
                    self._roundel_update(work, is_fused, are_reduced)
                except (UsageError, MismatchError, RuntimeError):
                    self._roundel_state.require_parts(self.state, used)
                    raise
            _note_writes(used)
            self._roundel_writes.note_step(used)
        self._roundel_after_step()
        if not are_reduced:
            reducer.guard_spent()

    @uncompiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """The reducer comes second, to see which gradients the parameters have lost."""
        with unobserved():
            super(ReducingWrapper, self).zero_grad(*args, **kwargs)
        self._roundel_reducer.reset()

    def _roundel_can_scatter(self) -> bool:
        """Only an allreduce serves a rank that has joined, or a user's compressor."""
        reduction = self._roundel_allreduce
        all_are_here = len(self._roundel_owners) == len(reduction.process_set.ranks)
        return all_are_here and wire_of(reduction.compression) is not None

    def _roundel_agree(self, parameters: list[Tensor]) -> tuple[list[Tensor], bool]:
        """Returns the parameters for which any rank has a gradient, and whether weights may differ.

        Ranks with different options or states would each train their own parts in their own way,
        and since the replicas would stay equal, nothing else could tell.
        """
        sharded, writes = self._roundel_state, self._roundel_writes
        cuts = sharded.partition.cuts if sharded.partition else {}
        options = _options_of(self.param_groups)
        layouts = [axes_of(each) for each in parameters if id(each) not in cuts]
        summary = (
            sum(map(bool, self.state.values()))
            if sharded.partition
            else sharded.summarize(self.state, parameters)
        )
        digests = [
            hashlib.blake2b(repr(each).encode(), digest_size=_DIGEST_BYTES).digest()
            for each in (options, summary, layouts, zlib.crc32(writes.sample()))
        ]
        # With their complements, a maximum changes them on every rank if they differ on any.
        own = b"".join(each + bytes(255 - byte for byte in each) for each in digests)
        has_gradients = bytes(each.grad is not None for each in parameters)
        votes = bytearray(own + bytes([writes.were_made()]) + has_gradients)
        try:
            collectives.allreduce_(
                np.frombuffer(votes, np.uint8),
                name="roundel.sharded.used",
                op=Max,
                process_set=sharded.process_set,
            )
        except MismatchError as error:
            raise MismatchError(
                "the ranks' sharded optimizers have different numbers of parameters, of which this "
                f"rank has {len(parameters)}; change the parameter groups on every rank"
            ) from error
        if not votes.startswith(own[: 2 * _DIGEST_BYTES]):
            raise MismatchError(
                "the ranks' sharded optimizers differ in an option, such as the learning rate, of "
                f"which this rank has {[each.get('lr') for each in self.param_groups]}; step the "
                "scheduler on every rank, and give it the same metric on all"
            )
        if not votes.startswith(own[: 4 * _DIGEST_BYTES]):
            raise MismatchError(
                "the ranks' sharded optimizers have loaded different states, or only some have "
                "cleared theirs; do the same on all, or call broadcast_optimizer_state after "
                "loading on one"
            )
        if not votes.startswith(own[: 6 * _DIGEST_BYTES]):
            raise MismatchError(
                "a sharded optimizer needs each parameter in the same memory format on all ranks"
            )
        used = list(compress(parameters, votes[len(own) + 1 :]))
        return used, not (votes.startswith(own + bytes(1)) and writes.has_seen(used))

    def _roundel_partition(self) -> Partition:
        sharded, parameters = self._roundel_state, self._roundel_reducer.parameters
        return sharded.partition or sharded.shard(self.state, parameters, self._roundel_owners)

    def _roundel_plan(self, used: list[Tensor]) -> dict[bool, Work]:
        """By whether it is fused."""
        partition = self._roundel_partition()
        groups = {}
        for group in self.param_groups:
            described = group, fused.can_fuse(self._roundel_kind, group)
            groups.update(dict.fromkeys(map(id, group["params"]), described))
        plan: dict[bool, Work] = defaultdict(list)
        for parameter in used:
            group, can_fuse = groups[id(parameter)]
            is_fused = can_fuse and fused.can_hold(parameter)
            plan[is_fused].append((group, parameter, partition.cut_of(parameter)))
        return plan

    def _roundel_update(self, work: Work, is_fused: bool, are_reduced: bool) -> None:
        if not is_fused or self._roundel_steps == 1:  # The engine refuses it too, with no names.
            require_apart([parameter for _, parameter, _ in work], self._roundel_names)
        reduction = self._roundel_allreduce
        wire = wire_of(reduction.compression)
        stays_whole = is_fused and not are_reduced and wire == UNCOMPRESSED
        gradients = []
        for _, parameter, cut in work:
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse:
                gradient = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            if not stays_whole or cut.axes is not None:
                gradient = cut.flatten(gradient)
            gradients.append(gradient[cut.own] if are_reduced else gradient)
        if not are_reduced and not stays_whole:
            factor = reduction.predivide_factor
            gradients = call(
                reduction.process_set.group,
                forms.GROUPED_REDUCESCATTER,
                gradients,
                "roundel.sharded.gradients",
                reduction.op,
                1 / factor,
                factor,
                wire,
                splits=[cut.splits for _, _, cut in work],
            )
        kind, keys = self._roundel_kind, self._roundel_state.scalar_keys
        if is_fused:
            fused.step(kind, self.state, work, gradients, reduction, not stays_whole)
        else:
            unfused.step(self, kind, work, gradients, keys, reduction.process_set)

    # Saving, loading and copying.

    @uncompiled
    def state_dict(self) -> Any:
        """That of the plain optimizer, in host memory. After a step, every rank must call it."""
        sharded, own = self._roundel_state, self.state
        if sharded.partition is None:
            return super().state_dict()
        self._roundel_follow()
        self._roundel_meet_owners()
        order = [each for group in self.param_groups for each in group["params"]]
        self.state = defaultdict(dict, sharded.gather(own, self._roundel_reducer.parameters, order))
        try:
            return super().state_dict()
        finally:
            self.state = own

    def _roundel_meet_owners(self) -> None:
        process_set = self._roundel_state.process_set
        here = torch.ones(1, dtype=torch.uint8, device="cpu")
        try:
            present = call(process_set.group, forms.ALLGATHER_FROM_ACTIVE, here, _GATHERING)
        except CollectiveError as error:
            error.args = (
                f"{error}. Call state_dict() on every rank, and save its result on one",
                *error.args[1:],
            )
            raise
        if len(present) < len(self._roundel_owners):
            receive_handovers(process_set)

    def load_state_dict(self, state_dict: State) -> None:
        """Takes a plain optimizer's, or a sharded one's from any number of ranks."""
        # PyTorch would cast the state that goes with master weights to its parameter's type.
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        parameters = (each for group in self.param_groups for each in group["params"])
        rest, precise = dict(state_dict["state"]), {}
        for number, parameter in zip(numbers, parameters, strict=False):
            if fused.MASTER in rest.get(number, {}) and fused.can_hold(parameter):
                precise[parameter] = copy.deepcopy(rest.pop(number))
        super().load_state_dict({**state_dict, "state": rest})
        self.state.update(precise)

    def _roundel_broadcast_state(self, parameters: list[Tensor], root: int) -> None:
        sharded = self._roundel_state
        process_set = sharded.process_set
        flags = torch.tensor([sharded.partition is None], device="cpu")
        are_whole = call(process_set.group, forms.ALLGATHER, flags, "roundel.sharded.forms")
        if are_whole[process_set.ranks.index(root)]:
            copy_state(self, parameters, root, process_set)
            sharded.partition = None
        elif are_whole.any():
            raise UsageError(
                f"rank {root} has only its shard of the optimizer's state, since another rank has "
                "loaded a state; broadcast from that rank"
            )
        else:
            copy_state(self, [], root, process_set)

    # Joining. See handover.Owner.

    def _roundel_copy_state(self, parameters: list[Tensor], root: int) -> None:
        """`_roundel_rejoin` has seen to all but the options."""
        super()._roundel_copy_state([], root)

    def _roundel_offer(self) -> Handle | None:
        if self._roundel_state.partition is None:
            return None
        parameters = self._roundel_reducer.parameters
        return self._roundel_state.offer(self.state, parameters, self._roundel_serial)

    def _roundel_take_over(self, member: int, heir: int, has_offered: bool) -> None:
        sharded, parameters = self._roundel_state, self._roundel_reducer.parameters
        if has_offered != (sharded.partition is not None):
            raise UsageError("only some ranks have loaded a sharded optimizer's state")
        if has_offered:
            sharded.take_over(self.state, parameters, self._roundel_serial, member, heir)
        self._roundel_owners.remove(member)

    def _roundel_has_lost_owners(self) -> bool:
        is_sharded = self._roundel_state.partition is not None
        members = len(self._roundel_state.process_set.ranks)
        return is_sharded and len(self._roundel_owners) < members

    def _roundel_rejoin(self, root: int | None) -> None:
        sharded = self._roundel_state
        self._roundel_writes.forget()
        if root is not None:
            sharded.spread_again(self.state, self._roundel_reducer.parameters, root)
        self._roundel_owners = list(range(len(sharded.process_set.ranks)))


# The base's `step` is called without its hooks, or not at all.
ShardedWrapper.step = Optimizer.profile_hook_step(ShardedWrapper.step)  # type: ignore[method-assign]
ShardedWrapper.step.hooked = True  # type: ignore[attr-defined]
