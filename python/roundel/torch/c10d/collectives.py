"""`torch.distributed`'s collectives in terms of the engine's."""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from roundel._native import Collective, Form, Group, call
from roundel.errors import UsageError
from roundel.options import Average, Max, Min, Product, Sum
from roundel.torch import forms
from roundel.torch.c10d.buffers import (
    Tensors,
    compared,
    direct_rooms,
    equal_parts,
    fill_each,
    fill_from_peers,
    fill_unequal,
    flat,
    joined,
    lengths_of,
    only,
    plain,
    require_room,
    shape_row,
)
from roundel.torch.c10d.profiling import is_profiling, profiled
from roundel.torch.c10d.work import PendingWork, Work
from roundel.torch.sparse import start_sparse_allreduce
from roundel.torch.staging import follow_side_streams, on_stream, side_stream_for
from roundel.torch.uncompiled import uncompiled

Item = TypeVar("Item")

_PREMULTIPLIED = dist.ReduceOp.PREMUL_SUM
_OPS = {
    dist.ReduceOp.SUM: Sum,
    _PREMULTIPLIED: Sum,
    dist.ReduceOp.AVG: Average,
    dist.ReduceOp.MIN: Min,
    dist.ReduceOp.MAX: Max,
    dist.ReduceOp.PRODUCT: Product,
    # As `ReduceOp` in include/roundel/request.h numbers them.
    dist.ReduceOp.BAND: 6,
    dist.ReduceOp.BOR: 7,
    dist.ReduceOp.BXOR: 8,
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


def _runs_as(
    collective: Collective, label: str
) -> Callable[[Callable[..., _Plan]], Callable[..., Work]]:
    """Makes a method that plans an operation start it. If it cannot, the other ranks learn why.

    `label` is the profiler's name for it.
    """
    blocking, asynchronous = _FORMS[collective]

    def run(self: "Collectives", plan: _Plan) -> Work:
        self._started += 1
        options, inputs, outputs, deliver, op, root, splits, into = plan
        # Older versions of PyTorch do not say whether the caller is about to wait.
        form = asynchronous if getattr(options, "asyncOp", True) else blocking
        arguments = self._group, form, inputs, None, op, 1.0, 1.0, 0, root, splits, into
        if form is asynchronous:
            stream = side_stream_for(inputs)
            with on_stream(stream):
                handle = call(*arguments)
            return self._pending.add(Work(self._pending, outputs, handle, deliver, stream))
        result = call(*arguments)
        if deliver:
            deliver(result)
        self._pending.check_earlier()
        return Work(self._pending, outputs)

    def decorate(make_plan: Callable[..., _Plan]) -> Callable[..., Work]:
        @uncompiled
        @wraps(make_plan)
        def start(self: "Collectives", *args: Any, **kwargs: Any) -> Work:
            try:
                plan = make_plan(self, *args, **kwargs)
            except Exception as error:
                self._group.decline(collective, "", str(error))
                raise
            if not is_profiling():
                return run(self, plan)
            # The inputs follow the outputs, where those are apart.
            tensors = [
                each for each in (*args, *kwargs.values())[:2] if isinstance(each, Tensor | list)
            ]
            return profiled(label, tensors[-1:], partial(run, self, plan))

        return start

    return decorate


def _op_of(options: Any) -> tuple[int, Any]:
    """With PREMUL_SUM's factor, or None. A method also takes the op in place of its options."""
    if options is None:
        return Sum, None
    op = getattr(options, "reduceOp", options)
    kind = getattr(op, "op", op)
    if kind not in _OPS:
        raise UsageError(f"ReduceOp.{kind.name} is not supported")
    if kind != _PREMULTIPLIED:
        return _OPS[kind], None
    if kind is op:
        raise UsageError("ReduceOp.PREMUL_SUM needs its factor")
    return Sum, op.__getstate__()[1]


def _times(tensor: Tensor, factor: Any) -> Tensor:
    """Each rank may have a factor of its own, so the engine's common one does not serve."""
    if factor is None:
        return tensor
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise UsageError(f"ReduceOp.PREMUL_SUM takes floating-point values, not {tensor.dtype}")
    return tensor.detach() * (factor.reshape(()) if isinstance(factor, Tensor) else factor)


def _all_to_all(
    options: Any, outputs: Tensors, expected: list[int], data: Tensor, lengths: list[int]
) -> _Plan:
    deliver = partial(fill_from_peers, outputs, expected)
    return _Plan(options, data, outputs, deliver, splits=lengths, into=direct_rooms([outputs]))


class Collectives(dist.ProcessGroup):  # type: ignore[misc]
    """The engine numbers a group's *members* by ascending rank, and PyTorch as they were listed."""

    def __init__(self, group: Group, ranks: list[int]) -> None:
        super().__init__(ranks.index(group.ranks[group.rank]), len(ranks))
        self._group = group
        self._ranks = ranks
        #: By member: its number in PyTorch's group. None where those are the same.
        self._order = None if ranks == group.ranks else [ranks.index(r) for r in group.ranks]
        self._pending = PendingWork(on_one_host=group.hosts == 1)
        self._started = 0

    def _get_sequence_number_for_group(self) -> int:
        return self._started

    def _by_member(self, items: list[Item]) -> list[Item]:
        """Takes one for each rank of PyTorch's group."""
        if len(items) != len(self._ranks):
            raise UsageError(f"the list has {len(items)} tensors for {len(self._ranks)} ranks")
        return items if self._order is None else [items[index] for index in self._order]

    def _parts_by_member(self, tensor: Tensor, rows: list[int] | None = None) -> Tensors:
        """Views that cover a tensor with a part for each rank. By default those are equal."""
        if self._order is None:
            return [tensor]
        parts = equal_parts(tensor, len(self._ranks)) if rows is None else tensor.split(rows)
        return self._by_member(list(parts))

    def _flat_by_member(
        self, tensor: Tensor, op: int | None = None, rows: list[int] | None = None
    ) -> Tensor:
        if self._order is None:
            return flat(tensor, op)
        return joined(self._parts_by_member(tensor.detach().contiguous(), rows), op)

    def _root(self, options: Any) -> int:
        root: int = getattr(options, "rootRank", options or 0)
        if not 0 <= root < len(self._ranks):
            raise UsageError(f"a group of {len(self._ranks)} has no rank {root} to be the root")
        return root

    def _only_for(self, root: int, length: int) -> list[int]:
        return self._by_member([length if rank == root else 0 for rank in range(len(self._ranks))])

    def _rows_of_splits(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        size = len(self._ranks)
        if tensor.dim() == 0:
            raise UsageError("a scalar has no axis 0 to split; give it the shape [1]")
        rows = len(tensor)
        if len(splits) == 0 and rows % size:
            raise UsageError(f"{rows} rows do not divide among {size} ranks; pass split sizes")
        splits = [int(each) for each in splits] or [rows // size] * size
        if len(splits) != size or sum(splits) != rows or min(splits) < 0:
            raise UsageError(f"{splits} does not split {rows} rows among {size} ranks")
        return splits

    def _lengths_of_rows(self, tensor: Tensor, rows: list[int]) -> list[int]:
        row = math.prod(plain(tensor).shape[1:])
        return self._by_member([each * row for each in rows])

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        if isinstance(tensors, Tensor):
            tensors = [tensors]
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        return self._allreduce_dense(tensors, opts)

    @_runs_as(Collective.ALLREDUCE, "all_reduce")
    def _allreduce_dense(self, tensors: Tensors, opts: Any) -> _Plan:
        only(tensors)
        return self._plan_allreduce(tensors, opts)

    @_runs_as(Collective.ALLREDUCE, "all_reduce")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> _Plan:
        return self._plan_allreduce(tensors, opts)

    def _plan_allreduce(self, tensors: Tensors, opts: Any) -> _Plan:
        op, factor = _op_of(opts)
        if factor is None:
            return _Plan(opts, [compared(tensor, op) for tensor in tensors], tensors, None, op)
        scaled = [compared(_times(tensor, factor).contiguous(), op) for tensor in tensors]
        return _Plan(opts, scaled, tensors, partial(fill_each, [[each] for each in tensors]), op)

    @uncompiled
    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        try:
            op, factor = _op_of(opts)
            own = _times(tensor, factor).detach().coalesce()
        except UsageError as error:
            self._group.decline(Collective.ALLGATHER, "", str(error))
            raise

        def run() -> Work:
            (total,) = start_sparse_allreduce([own], self._group, op, None)()
            with torch.no_grad():
                tensor.copy_(total.coalesce())
            return self._pending.add(Work(self._pending, [tensor]).note_delivery())

        return profiled("sparse_all_reduce", tensor, run) if is_profiling() else run()

    @_runs_as(Collective.BROADCAST, "broadcast")
    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> _Plan:
        tensor = only(tensors)
        return _Plan(opts, compared(tensor), [tensor], root=self._ranks[self._root(opts)])

    @_runs_as(Collective.REDUCESCATTER, "reduce")
    def reduce(self, tensors: Tensor | Tensors, opts: Any = None) -> _Plan:
        """The tensor is one row, which the root keeps."""
        tensor, (op, factor), root = only(tensors), _op_of(opts), self._root(opts)
        deliver = partial(fill_each, [[tensor] if root == self.rank() else []])
        row = compared(_times(tensor.detach(), factor), op)[None]
        return _Plan(opts, [row], [tensor], deliver, op, splits=[self._only_for(root, 1)])

    @_runs_as(Collective.ALLGATHER, "all_gather")
    def allgather(self, output_lists: Any, inputs: Tensor | Tensors, opts: Any = None) -> _Plan:
        tensor = only(inputs)
        listed = output_lists if inputs is tensor else output_lists[0]
        outputs = self._by_member(listed)
        require_room(outputs, [tensor])
        require_room([listed[self.rank()]], [], tensor.numel())
        if any(output.shape != outputs[0].shape for output in outputs):
            deliver = partial(fill_unequal, outputs, self._group.ranks)
            shape = shape_row(tensor)
            into = direct_rooms([outputs, [shape.new_empty(len(outputs), shape.numel())]])
            return _Plan(opts, [flat(tensor), shape], listed, deliver, into=into)
        # As one row, so that the engine compares the ranks' shapes.
        row = compared(tensor.detach())[None]
        deliver = partial(fill_each, [outputs])
        return _Plan(opts, [row], listed, deliver, into=direct_rooms([outputs]))

    @_runs_as(Collective.ALLGATHER, "all_gather")
    def allgather_coalesced(
        self, outputs_by_rank: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> _Plan:
        by_input = [self._by_member(list(each)) for each in zip(*outputs_by_rank, strict=True)]
        every_output = [output for outputs in outputs_by_rank for output in outputs]
        return self._plan_even_allgather(by_input, every_output, inputs, opts)

    @_runs_as(Collective.ALLGATHER, "all_gather")
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> _Plan:
        by_input = [self._parts_by_member(output) for output in outputs]
        return self._plan_even_allgather(by_input, outputs, inputs, opts)

    def _plan_even_allgather(
        self, output_lists: list[Tensors], results: Tensors, inputs: Tensors, opts: Any
    ) -> _Plan:
        """Each input is one row, so the engine checks that the ranks' are equally long."""
        for outputs, tensor in zip(output_lists, inputs, strict=True):
            require_room(outputs, [tensor], tensor.numel() * len(self._ranks))
        rows = [flat(tensor)[None] for tensor in inputs]
        deliver = partial(fill_each, output_lists)
        return _Plan(opts, rows, results, deliver, into=direct_rooms(output_lists))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @_runs_as(Collective.REDUCESCATTER, "reduce_scatter")
    def reduce_scatter(
        self, outputs: Tensor | Tensors, input_lists: Any, opts: Any = None
    ) -> _Plan:
        output, (op, factor) = only(outputs), _op_of(opts)
        listed = input_lists if outputs is output else input_lists[0]
        inputs = self._by_member(listed)
        require_room([output], inputs, listed[self.rank()].numel())
        deliver, into = partial(fill_each, [[output]]), direct_rooms([[output]])
        data, splits = [_times(joined(inputs, op), factor)], [lengths_of(inputs)]
        return _Plan(opts, data, [output], deliver, op, splits=splits, into=into)

    @_runs_as(Collective.REDUCESCATTER, "reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> _Plan:
        (op, factor), size = _op_of(opts), len(self._ranks)
        for output, tensor in zip(outputs, inputs, strict=True):
            if tensor.numel() % size:
                raise UsageError(f"{tensor.numel()} elements do not divide among {size} ranks")
            require_room([output], [tensor], tensor.numel() // size)
        output_lists = [[output] for output in outputs]
        data = [_times(self._flat_by_member(tensor, op), factor) for tensor in inputs]
        deliver = partial(fill_each, output_lists)
        return _Plan(opts, data, outputs, deliver, op, into=direct_rooms(output_lists))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @_runs_as(Collective.ALLTOALL, "all_to_all")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> _Plan:
        rooms, parts = self._by_member(outputs), self._by_member(inputs)
        require_room(rooms, parts)
        plan = _all_to_all(opts, rooms, lengths_of(rooms), joined(parts), lengths_of(parts))
        return plan._replace(outputs=outputs)

    @_runs_as(Collective.ALLTOALL, "all_to_all")
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> _Plan:
        require_room([output], [tensor])
        arriving = self._rows_of_splits(output, output_splits)
        leaving = self._rows_of_splits(tensor, input_splits)
        return _all_to_all(
            opts,
            self._parts_by_member(output, arriving),
            self._lengths_of_rows(output, arriving),
            self._flat_by_member(tensor, rows=leaving),
            self._lengths_of_rows(tensor, leaving),
        )._replace(outputs=[output])

    @_runs_as(Collective.ALLTOALL, "gather")
    def gather(self, output_lists: list[Tensors], inputs: Tensors, opts: Any = None) -> _Plan:
        root, tensor = self._root(opts), only(inputs)
        listed = output_lists[0] if root == self.rank() else []
        outputs = self._by_member(listed) if root == self.rank() else []
        require_room(outputs, [tensor])
        data, expected = flat(tensor), lengths_of(outputs) or [0] * len(self._ranks)
        plan = _all_to_all(opts, outputs, expected, data, self._only_for(root, len(data)))
        return plan._replace(outputs=listed)

    @_runs_as(Collective.ALLTOALL, "gather")
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> _Plan:
        root, data, size = self._root(opts), flat(tensor), len(self._ranks)
        lengths = self._only_for(root, len(data))
        if root != self.rank():
            return _all_to_all(opts, [], [0] * size, data, lengths)
        require_room([output], [tensor], tensor.numel() * size)
        plan = _all_to_all(opts, self._parts_by_member(output), [len(data)] * size, data, lengths)
        return plan._replace(outputs=[output])

    @_runs_as(Collective.ALLTOALL, "scatter")
    def scatter(self, outputs: Tensors, input_lists: list[Tensors], opts: Any = None) -> _Plan:
        root, output = self._root(opts), only(outputs)
        inputs = [output.new_empty(0)] * len(self._ranks)
        if root == self.rank():
            inputs = self._by_member(input_lists[0])
        require_room([output], inputs)
        expected = self._only_for(root, plain(output).numel())
        return _all_to_all(opts, [output], expected, joined(inputs), lengths_of(inputs))

    @_runs_as(Collective.BARRIER, "barrier")
    def _barrier(self, opts: Any = None) -> _Plan:
        earlier = self._pending.outstanding()

        def deliver(_: None) -> None:
            for work in earlier:
                work.settle()
            follow_side_streams()

        return _Plan(opts, None, [], deliver)

    # The names that older versions of PyTorch call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
