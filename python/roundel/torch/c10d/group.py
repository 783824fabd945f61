"""`torch.distributed`'s collectives in terms of the engine's."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from roundel._native import Collective, Form, Group, call
from roundel.errors import MismatchError, UsageError
from roundel.options import Average, Max, Min, Product, Sum
from roundel.torch import forms
from roundel.torch.c10d.work import PendingWork, Work
from roundel.torch.sparse import start_sparse_allreduce
from roundel.torch.staging import (
    copy_back,
    follow_side_streams,
    is_on_gpu,
    is_reachable,
    on_stream,
    side_stream,
)
from roundel.torch.uncompiled import uncompiled

NAME = "roundel"

Tensors = list[Tensor]

_OPS = {
    dist.ReduceOp.SUM: Sum,
    dist.ReduceOp.AVG: Average,
    dist.ReduceOp.MIN: Min,
    dist.ReduceOp.MAX: Max,
    dist.ReduceOp.PRODUCT: Product,
}

# The blocking form and the asynchronous one.
_FORMS: dict[Collective, tuple[Form, Form]] = {
    Collective.ALLREDUCE: (
        forms.GROUPED_ALLREDUCE_IN_PLACE,
        forms.GROUPED_ALLREDUCE_ASYNC_IN_PLACE,
    ),
    Collective.BROADCAST: (forms.BROADCAST_IN_PLACE, forms.BROADCAST_ASYNC_IN_PLACE),
    Collective.ALLGATHER: (forms.GROUPED_ALLGATHER, forms.GROUPED_ALLGATHER_ASYNC),
    Collective.REDUCESCATTER: (forms.GROUPED_REDUCESCATTER, forms.GROUPED_REDUCESCATTER_ASYNC),
    Collective.ALLTOALL: (forms.ALLTOALL, forms.ALLTOALL_ASYNC),
    Collective.BARRIER: (Form(Collective.BARRIER), Form(Collective.BARRIER, blocking=False)),
}


class _Plan(NamedTuple):
    """What to ask of the engine, and how its result gets into the caller's `outputs`."""

    options: Any
    inputs: Tensor | Tensors | None
    outputs: Tensors
    deliver: Callable[[Any], None] | None = None
    op: int | None = None
    root: int | None = None
    splits: list[int] | list[list[int]] | None = None
    into: Tensors | None = None


def _runs_as(collective: Collective) -> Callable[[Callable[..., _Plan]], Callable[..., Work]]:
    """Makes a method that plans an operation start it. If it cannot, the other ranks learn why."""
    blocking, asynchronous = _FORMS[collective]

    def decorate(make_plan: Callable[..., _Plan]) -> Callable[..., Work]:
        @uncompiled
        @wraps(make_plan)
        def start(self: "RoundelProcessGroup", *args: Any, **kwargs: Any) -> Work:
            name = self._next_name()
            try:
                options, inputs, outputs, deliver, op, root, splits, into = make_plan(
                    self, *args, **kwargs
                )
            except Exception as error:
                self._group.decline(collective, name, str(error))
                raise
            # Older versions of PyTorch do not say whether the caller is about to wait.
            form = asynchronous if getattr(options, "asyncOp", True) else blocking
            arguments = self._group, form, inputs, name, op, 1.0, 1.0, 0, root, splits, into
            if form is asynchronous:
                stream = _stream_for(inputs)
                with nullcontext() if stream is None else on_stream(stream):
                    handle = call(*arguments)
                return self._pending.add(Work(self._pending, outputs, handle, deliver, stream))
            result = call(*arguments)
            if deliver:
                deliver(result)
            return Work(self._pending, outputs)

        return start

    return decorate


def _stream_for(inputs: Tensor | Tensors | None) -> Any:
    """None unless they are all on one GPU."""
    tensors = [inputs] if isinstance(inputs, Tensor) else inputs
    if not tensors or not is_on_gpu(tensors[0]):
        return None
    return side_stream(tensors[0]) if len({each.device for each in tensors}) == 1 else None


def _op_of(options: Any) -> int:
    """A group's methods also take the op itself in place of their options."""
    if options is None:
        return Sum
    op = getattr(options, "reduceOp", options)
    kind = getattr(op, "op", op)
    if kind not in _OPS:
        raise UsageError(
            f"ReduceOp.{kind.name} is not supported; use SUM, AVG, MIN, MAX or PRODUCT"
        )
    return _OPS[kind]


def _only(given: Tensor | Tensors) -> Tensor:
    if isinstance(given, Tensor):
        return given
    if len(given) != 1:
        raise UsageError(f"a rank takes part with one tensor, not {len(given)}")
    return given[0]


def _real(tensor: Tensor, op: int = Sum) -> Tensor:
    """Complex numbers move and add as pairs. For another op, the engine refuses their type."""
    return torch.view_as_real(tensor) if tensor.is_complex() and op in (Sum, Average) else tensor


def _flat(tensor: Tensor, op: int = Sum) -> Tensor:
    return _real(tensor.detach(), op).reshape(-1)


def _joined(tensors: Tensors, op: int = Sum) -> Tensor:
    return torch.cat([_flat(tensor, op) for tensor in tensors])


def _lengths(tensors: Tensors) -> list[int]:
    return [_real(tensor).numel() for tensor in tensors]


def _require_room(outputs: Tensors, inputs: Tensors, elements: int | None = None) -> None:
    if len(dtypes := {str(tensor.dtype) for tensor in (*inputs, *outputs)}) > 1:
        raise UsageError(f"the tensors must have one dtype, not {' and '.join(sorted(dtypes))}")
    room = sum(output.numel() for output in outputs)
    if elements is not None and room != elements:
        raise UsageError(f"the output has {room} elements, but the input calls for {elements}")


def _direct(output_lists: Sequence[Tensors]) -> Tensors | None:
    """The tensors into which the engine may write: each result's output, if it has just one.

    On a GPU the others are made here, where their sizes are known and PyTorch's cache can serve.
    """
    rooms = []
    for outputs in output_lists:
        if len(outputs) == 1 and outputs[0].is_contiguous() and is_reachable(outputs[0]):
            rooms.append(_real(outputs[0]))
        elif outputs and not outputs[0].is_cpu and is_reachable(outputs[0]):
            rooms.append(_real(outputs[0]).new_empty(sum(_lengths(outputs))))
        else:
            return None
    return rooms


def _fill(outputs: Tensors, received: Tensor) -> None:
    """Deals the received elements out, in order, unless the engine has put them there."""
    lengths = _lengths(outputs)
    if sum(lengths) != received.numel():
        raise MismatchError(
            f"{received.numel()} elements arrived for outputs that hold {sum(lengths)}"
        )
    is_direct = len(outputs) == 1 and is_reachable(outputs[0])
    if is_direct and outputs[0].data_ptr() == received.data_ptr():
        return
    for output, part in zip(map(_real, outputs), received.view(-1).split(lengths), strict=True):
        copy_back(output, part.view(output.shape))


def _fill_each(output_lists: Sequence[Tensors], received: Tensors) -> None:
    for outputs, each in zip(output_lists, received, strict=True):
        _fill(outputs, each)


def _fill_from_peers(outputs: Tensors, expected: list[int], result: tuple[Tensor, Tensor]) -> None:
    received, lengths = result
    if lengths.tolist() != expected:
        raise MismatchError(
            f"the ranks sent {lengths.tolist()} elements, but this one expected {expected}"
        )
    _fill(outputs, received)


def _all_to_all(
    options: Any, outputs: Tensors, expected: list[int], flat: Tensor, lengths: list[int]
) -> _Plan:
    deliver = partial(_fill_from_peers, outputs, expected)
    return _Plan(options, flat, outputs, deliver, splits=lengths, into=_direct([outputs]))


class RoundelProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    """Groups of the same ranks share a process set. Names keep their operations apart."""

    def __init__(self, group: Group, name: str) -> None:
        super().__init__(group.rank, len(group.ranks))
        self._group = group
        self._members = group.ranks
        self._name = name
        self._numbers = itertools.count()
        self._pending = PendingWork(on_one_host=group.hosts == 1)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    @property
    def group_name(self) -> str:
        return self._name

    def _get_backend(self, device: torch.device) -> SimpleNamespace:
        """PyTorch asks the part of a group that serves a device what else it can do."""
        return SimpleNamespace(supports_splitting=False, supports_coalescing=False)

    def _next_name(self) -> str:
        return f"torch.distributed.{self._name}.{next(self._numbers)}"

    def _one_each(self, tensors: Tensors) -> Tensors:
        if len(tensors) != len(self._members):
            raise UsageError(f"the list has {len(tensors)} tensors for {len(self._members)} ranks")
        return tensors

    def _root(self, options: Any) -> int:
        root: int = getattr(options, "rootRank", options or 0)
        if not 0 <= root < len(self._members):
            raise UsageError(f"a group of {len(self._members)} has no rank {root} to be the root")
        return root

    def _only_for(self, root: int, length: int) -> list[int]:
        return [length if rank == root else 0 for rank in range(len(self._members))]

    def _lengths_of_splits(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        size = len(self._members)
        if tensor.dim() == 0:
            raise UsageError("a scalar has no axis 0 to split; give it the shape [1]")
        rows = len(tensor)
        if len(splits) == 0 and rows % size:
            raise UsageError(f"{rows} rows do not divide among {size} ranks; pass split sizes")
        splits = [int(each) for each in splits] or [rows // size] * size
        if len(splits) != size or sum(splits) != rows or min(splits) < 0:
            raise UsageError(f"{splits} does not split {rows} rows among {size} ranks")
        row = math.prod(_real(tensor).shape[1:])
        return [each * row for each in splits]

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        if isinstance(tensors, Tensor):
            tensors = [tensors]
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        return self._allreduce_dense(tensors, opts)

    @_runs_as(Collective.ALLREDUCE)
    def _allreduce_dense(self, tensors: Tensors, opts: Any) -> _Plan:
        op = _op_of(opts)
        return _Plan(opts, [_real(_only(tensors), op)], tensors, None, op)

    @uncompiled
    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        name = self._next_name()
        try:
            op = _op_of(opts)
        except UsageError as error:
            self._group.decline(Collective.ALLGATHER, name, str(error))
            raise
        (total,) = start_sparse_allreduce([tensor.detach().coalesce()], self._group, op, name)()
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return self._pending.add(Work(self._pending, [tensor]).note_delivery())

    @_runs_as(Collective.ALLREDUCE)
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> _Plan:
        op = _op_of(opts)
        return _Plan(opts, [_real(tensor, op) for tensor in tensors], tensors, op=op)

    @_runs_as(Collective.BROADCAST)
    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> _Plan:
        tensor = _only(tensors)
        return _Plan(opts, _real(tensor), [tensor], root=self._members[self._root(opts)])

    @_runs_as(Collective.REDUCESCATTER)
    def reduce(self, tensors: Tensor | Tensors, opts: Any = None) -> _Plan:
        """The tensor is one row, which the root keeps."""
        tensor, op, root = _only(tensors), _op_of(opts), self._root(opts)
        deliver = partial(_fill_each, [[tensor] if root == self.rank() else []])
        row = _real(tensor.detach(), op)[None]
        return _Plan(opts, [row], [tensor], deliver, op, splits=[self._only_for(root, 1)])

    @_runs_as(Collective.ALLGATHER)
    def allgather(self, output_lists: Any, inputs: Tensor | Tensors, opts: Any = None) -> _Plan:
        tensor = _only(inputs)
        outputs = self._one_each(output_lists if inputs is tensor else output_lists[0])
        _require_room(outputs, [tensor])
        _require_room([outputs[self.rank()]], [], tensor.numel())
        deliver = partial(_fill_each, [outputs])
        return _Plan(opts, [_flat(tensor)], outputs, deliver, into=_direct([outputs]))

    @_runs_as(Collective.ALLGATHER)
    def allgather_coalesced(
        self, outputs_by_rank: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> _Plan:
        by_input = [self._one_each(list(each)) for each in zip(*outputs_by_rank, strict=True)]
        return self._plan_even_allgather(by_input, inputs, opts)

    @_runs_as(Collective.ALLGATHER)
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> _Plan:
        return self._plan_even_allgather([[output] for output in outputs], inputs, opts)

    def _plan_even_allgather(
        self, output_lists: list[Tensors], inputs: Tensors, opts: Any
    ) -> _Plan:
        """Each input is one row, so the engine checks that the ranks' are equally long."""
        for outputs, tensor in zip(output_lists, inputs, strict=True):
            _require_room(outputs, [tensor], tensor.numel() * len(self._members))
        rows = [_flat(tensor)[None] for tensor in inputs]
        every_output = [output for outputs in output_lists for output in outputs]
        deliver = partial(_fill_each, output_lists)
        return _Plan(opts, rows, every_output, deliver, into=_direct(output_lists))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @_runs_as(Collective.REDUCESCATTER)
    def reduce_scatter(
        self, outputs: Tensor | Tensors, input_lists: Any, opts: Any = None
    ) -> _Plan:
        output, op = _only(outputs), _op_of(opts)
        inputs = self._one_each(input_lists if outputs is output else input_lists[0])
        _require_room([output], inputs, inputs[self.rank()].numel())
        deliver, into = partial(_fill_each, [[output]]), _direct([[output]])
        flat, splits = [_joined(inputs, op)], [_lengths(inputs)]
        return _Plan(opts, flat, [output], deliver, op, splits=splits, into=into)

    @_runs_as(Collective.REDUCESCATTER)
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> _Plan:
        op, size = _op_of(opts), len(self._members)
        for output, tensor in zip(outputs, inputs, strict=True):
            if tensor.numel() % size:
                raise UsageError(f"{tensor.numel()} elements do not divide among {size} ranks")
            _require_room([output], [tensor], tensor.numel() // size)
        output_lists = [[output] for output in outputs]
        flat, deliver = [_flat(tensor, op) for tensor in inputs], partial(_fill_each, output_lists)
        return _Plan(opts, flat, outputs, deliver, op, into=_direct(output_lists))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @_runs_as(Collective.ALLTOALL)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> _Plan:
        _require_room(self._one_each(outputs), self._one_each(inputs))
        return _all_to_all(opts, outputs, _lengths(outputs), _joined(inputs), _lengths(inputs))

    @_runs_as(Collective.ALLTOALL)
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> _Plan:
        _require_room([output], [tensor])
        expected = self._lengths_of_splits(output, output_splits)
        lengths = self._lengths_of_splits(tensor, input_splits)
        return _all_to_all(opts, [output], expected, _flat(tensor), lengths)

    @_runs_as(Collective.ALLTOALL)
    def gather(self, output_lists: list[Tensors], inputs: Tensors, opts: Any = None) -> _Plan:
        root, tensor = self._root(opts), _only(inputs)
        outputs = self._one_each(output_lists[0]) if root == self.rank() else []
        _require_room(outputs, [tensor])
        flat, expected = _flat(tensor), _lengths(outputs) or [0] * len(self._members)
        return _all_to_all(opts, outputs, expected, flat, self._only_for(root, len(flat)))

    @_runs_as(Collective.ALLTOALL)
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> _Plan:
        root, flat, size = self._root(opts), _flat(tensor), len(self._members)
        outputs, expected = [], [0] * size
        if root == self.rank():
            outputs, expected = [output], [len(flat)] * size
            _require_room(outputs, [tensor], tensor.numel() * size)
        return _all_to_all(opts, outputs, expected, flat, self._only_for(root, len(flat)))

    @_runs_as(Collective.ALLTOALL)
    def scatter(self, outputs: Tensors, input_lists: list[Tensors], opts: Any = None) -> _Plan:
        root, output = self._root(opts), _only(outputs)
        inputs = [output.new_empty(0)] * len(self._members)
        if root == self.rank():
            inputs = self._one_each(input_lists[0])
        _require_room([output], inputs)
        expected = self._only_for(root, _real(output).numel())
        return _all_to_all(opts, [output], expected, _joined(inputs), _lengths(inputs))

    @_runs_as(Collective.BARRIER)
    def barrier(self, opts: Any = None) -> _Plan:
        earlier = self._pending.outstanding()

        def deliver(_: None) -> None:
            for work in earlier:
                work.settle()
            follow_side_streams()

        return _Plan(opts, None, [], deliver)

    def send(self, *arguments: object) -> NoReturn:
        raise UsageError(
            'the back end "roundel" has no send or recv; use a broadcast within a group of the two '
            'ranks, or new_group(backend="gloo")'
        )

    recv = recv_anysource = recvAnysource = send

    # The names that older versions of PyTorch call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
