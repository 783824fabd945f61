"""Looks a batch up with PyTorch's operations, so that it stays on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._core.runtime import rank, size
from roundel._native import call
from roundel.device_lookup import Sizes
from roundel.process_sets import global_process_set
from roundel.sharded_tables import Shard, ShardedTables
from roundel.torch import forms
from roundel.torch.embedding._layers import Bags, pool
from roundel.torch.uncompiled import uncompiled

_NAME = "roundel.embedding"


def summarize(given: Sequence[Bags]) -> list[list[int]]:
    """For `ShardedTables.count`. If the ids are on a GPU, this waits for it, once."""
    facts = []
    for ids, offsets, _ in given:
        extremes = ids.aminmax() if len(ids) > 0 else ids.new_zeros(2)
        is_valid = (offsets[0] == 0) & (offsets.diff() >= 0).all()
        facts += [each.to(given[0].ids.device, torch.int64) for each in (*extremes, is_valid)]
    rows = torch.stack(facts).view(-1, 3).tolist() if facts else []
    return [[len(x.offsets) - 1, len(x.ids), *row] for x, row in zip(given, rows, strict=True)]


def _alltoall(values: Tensor, traffic: Sizes) -> Tensor:
    splits = [traffic(rank(), other) for other in range(size())]
    # It is made here, where its size is known and PyTorch's cache can serve.
    room = values.new_empty(sum(traffic(other, rank()) for other in range(size())))
    group = global_process_set.group
    received, _ = call(group, forms.ALLTOALL, values, _NAME, splits=splits, into=[room])
    return received


class _SendVectors(torch.autograd.Function):  # type: ignore[misc]
    """`anchors` put this on the path to every table's parameter, also on a rank that owns none."""

    @staticmethod
    def forward(
        ctx: Any, tables: ShardedTables, traffic: Sizes, pooled: Tensor, *anchors: Tensor
    ) -> Tensor:
        ctx.tables, ctx.traffic, ctx.anchors = tables, traffic, len(anchors)
        return _alltoall(pooled.detach(), traffic)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    @uncompiled
    def backward(ctx: Any, gradients: Tensor) -> Any:
        pooled = _alltoall(gradients.detach(), lambda one, other: ctx.traffic(other, one))
        ctx.tables.loads.updates += 1
        return None, None, pooled, *[None] * ctx.anchors


class Operations:
    """Those of `roundel.device_lookup`."""

    def __init__(
        self, tables: ShardedTables, held: Sequence[Tensor], sparse: Sequence[bool], home: Tensor
    ) -> None:
        self._tables, self._held, self._sparse, self._device = tables, held, sparse, home.device

    def _join(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        nothing = torch.empty(0, dtype=dtype, device=self._device)
        return torch.cat([nothing, *(each.to(self._device, dtype) for each in parts)])

    def split(self, values: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        # The unsafe kind lets outputs be changed in place, and is safe since `values` never is.
        parts: Sequence[Tensor] = values.unsafe_split_with_sizes(sizes)
        return parts

    def send_ids(self, parts: Sequence[Tensor], traffic: Sizes) -> Tensor:
        return _alltoall(self._join(parts, torch.int64), traffic)

    def send_vectors(self, parts: Sequence[Tensor], traffic: Sizes) -> Tensor:
        anchors = [each for each in self._held if len(each) == 0]
        return _SendVectors.apply(self._tables, traffic, self._join(parts, torch.float32), *anchors)

    def pool(self, shard: Shard, ids: Sequence[Tensor], lengths: Sequence[Tensor]) -> Tensor:
        rows, sizes = self._join(ids, torch.int64), self._join(lengths, torch.int64)
        offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        if shard.rows < self._tables.strategy.shapes[shard.table][0]:
            # A weight of zero would spare the host this count, but leave rows in a sparse gradient.
            is_own = (rows >= shard.first_row) & (rows < shard.first_row + shard.rows)
            offsets = torch.cat([sizes.new_zeros(1), is_own.cumsum(0)])[offsets]
            rows = rows[is_own] - shard.first_row
        is_mean = self._tables.combiners[shard.table] == "mean"
        table, sparse = self._held[shard.table], self._sparse[shard.table]
        pooled = pool(table, rows, offsets, sizes if is_mean else None, sparse).reshape(-1)
        if pooled.requires_grad and not shard.replicated:
            # Each rank's loss is one term of a mean over the ranks.
            pooled.register_hook(lambda gradient: gradient / size())
        return pooled

    def as_matrix(self, slices: Sequence[tuple[Tensor, int]]) -> Tensor:
        matrices = [values.view(len(values) // width, width) for values, width in slices]
        return matrices[0] if len(matrices) == 1 else torch.cat(matrices, 1)
