"""Allreduce of sparse tensors, as an allgather of their entries."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from roundel._native import Collective, Group, call
from roundel.errors import UsageError
from roundel.options import Average, Sum
from roundel.torch import _compat, forms
from roundel.torch.complex_pairs import as_pairs, from_pairs


def _find_fault(tensors: Sequence[Tensor], op: int) -> str | None:
    if op not in (Average, Sum):
        return "sparse tensors can be reduced with Average or Sum only"
    if not all(isinstance(tensor, Tensor) and tensor.is_sparse for tensor in tensors):
        return "a sparse allreduce takes tensors of the layout torch.sparse_coo"
    return None


def start_sparse_allreduce(
    tensors: Sequence[Tensor], group: Group, op: int, name: str | None
) -> Callable[[], list[Tensor]]:
    """Returns the function that waits for the results, which hold every rank's entries."""
    if fault := _find_fault(tensors, op):
        group.decline(Collective.ALLGATHER, name or "", fault)
        raise UsageError(fault)
    _compat.SPARSE.require()
    parts = []
    for tensor in tensors:
        # The third has no rows. It makes the engine check that the ranks' shapes agree, without
        # which an index from a peer could lie outside the tensor.
        shape_check = torch.empty((0, *tensor.shape), dtype=torch.uint8, device=tensor.device)
        parts += [tensor._indices().T, *as_pairs([tensor._values()]), shape_check]
    handle = call(group, forms.GROUPED_ALLGATHER_FROM_ACTIVE_ASYNC, parts, name)

    def wait() -> list[Tensor]:
        gathered = handle.wait()
        return [
            torch.sparse_coo_tensor(
                indices.T,
                from_pairs(values / len(group.ranks) if op == Average else values, like),
                like.shape,
                check_invariants=False,
            )
            for indices, values, like in zip(gathered[::3], gathered[1::3], tensors, strict=True)
        ]

    return wait
