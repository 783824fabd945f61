"""The layers that stay on one rank, and the forms that ids may have."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from roundel.errors import UsageError
from roundel.sharded_tables import check_axes, check_combiner, whole_number
from roundel.torch.uncompiled import uncompiled
from roundel.vocabulary import Vocabulary

UNIFORM_BOUND = 0.05


class Bags(NamedTuple):
    """Output i pools `ids[offsets[i] : offsets[i + 1]]`."""

    ids: Tensor
    offsets: Tensor
    #: The shape of the outputs, less their width.
    axes: tuple[int, ...]


def _integers(values: Any) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.as_tensor(values)
    if tensor.is_floating_point() or tensor.is_complex():
        raise UsageError(f"expected integers, not {tensor.dtype}")
    return tensor.long()


def bags_of(ids: Any, combiner: str | None) -> Bags:
    if isinstance(ids, tuple) and len(ids) == 2:
        values, starts = map(_integers, ids)
        check_axes(2, combiner, is_dense=False)
        if values.dim() != 1 or starts.dim() != 1:
            raise UsageError("in a pair (ids, offsets), each must have one axis")
        return Bags(values, torch.cat([starts, starts.new_tensor([len(values)])]), (len(starts),))
    ids = _integers(ids)
    check_axes(ids.dim(), combiner, is_dense=not (ids.is_nested or ids.is_sparse))
    if ids.is_nested:
        rows = ids.unbind()
        values = torch.cat(rows)
        sizes = values.new_tensor([len(row) for row in rows])
    elif ids.is_sparse:
        ids = ids.coalesce()
        values, sizes = ids.values(), torch.bincount(ids.indices()[0], minlength=len(ids))
    else:
        *axes, each = (*ids.shape, 1) if combiner is None else ids.shape
        offsets = torch.arange(math.prod(axes) + 1, device=ids.device) * each
        return Bags(ids.reshape(-1), offsets, tuple(axes))
    return Bags(values, torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]), (len(sizes),))


def pool(
    table: Tensor, rows: Tensor, offsets: Tensor, sizes: Tensor | None, sparse: bool
) -> Tensor:
    """The sum of each bag, divided by its size if `sizes` are given. An empty one gives zeros."""
    sums = torch.nn.functional.embedding_bag(
        rows.to(table.device), table, offsets[:-1].to(table.device), mode="sum", sparse=sparse
    )
    return sums if sizes is None else sums / sizes.to(table.device).clamp(min=1)[:, None]


def embedding_lookup(
    param: Tensor, ids: Any, combiner: str | None = None, *, sparse: bool = False
) -> Tensor:
    """`Embedding` as a function of the table `param`."""
    bags = bags_of(ids, check_combiner(combiner))
    sizes = bags.offsets.diff() if combiner == "mean" else None
    return pool(param, bags.ids, bags.offsets, sizes, sparse).reshape(*bags.axes, param.shape[1])


class Embedding(LazyModuleMixin, torch.nn.Module):  # type: ignore[misc]
    """A table that takes no memory until it is first called.

    Without a combiner it appends an axis to the ids; "sum" and "mean" pool their last.
    `embeddings_initializer` is "uniform", on ±0.05, or a function that fills a tensor in place.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: str | Callable[[Tensor], object] = "uniform",
        *,
        combiner: str | None = None,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        if embeddings_initializer != "uniform" and not callable(embeddings_initializer):
            raise UsageError(
                'embeddings_initializer must be "uniform" or a function, such as those of '
                f"torch.nn.init, not {embeddings_initializer!r}"
            )
        self.input_dim = whole_number("input_dim", input_dim, 1)
        self.output_dim = whole_number("output_dim", output_dim, 1)
        self.embeddings_initializer = embeddings_initializer
        self.combiner = check_combiner(combiner)
        self.sparse = sparse
        self.weight = torch.nn.UninitializedParameter()

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        if not self.has_uninitialized_params():
            return
        self.weight.materialize((self.input_dim, self.output_dim))
        with torch.no_grad():
            if callable(self.embeddings_initializer):
                self.embeddings_initializer(self.weight)
            else:
                self.weight.uniform_(-UNIFORM_BOUND, UNIFORM_BOUND)

    def forward(self, ids: Any) -> Tensor:
        return embedding_lookup(self.weight, ids, self.combiner, sparse=self.sparse)

    def extra_repr(self) -> str:
        return f"{self.input_dim}, {self.output_dim}, combiner={self.combiner}"


class IntegerLookup(torch.nn.Module):  # type: ignore[misc]
    """Numbers keys from 1 to `max_tokens` as the job first meets them. Later ones get 0.

    All ranks call it together, unless it is not `shared`. That is the default only beside a
    layer with `dp_input=False`. The vocabulary is in host memory, whatever `use_gpu`.
    """

    def __init__(
        self, max_tokens: int, use_gpu: bool = True, *, shared: bool | None = None
    ) -> None:
        super().__init__()
        self._vocabulary = Vocabulary(whole_number("max_tokens", max_tokens, 1), shared=shared)

    @uncompiled
    def forward(self, keys: Tensor) -> Tensor:
        keys = _integers(keys)
        return torch.from_numpy(self._vocabulary.look_up(keys.cpu().numpy())).to(keys.device)

    def get_vocabulary(self) -> list[int]:
        """-1, and then the keys by index."""
        return [-1, *self._vocabulary.keys().tolist()]

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self._vocabulary.keys())

    def set_extra_state(self, state: Tensor) -> None:
        self._vocabulary.restore(state.cpu().numpy())
