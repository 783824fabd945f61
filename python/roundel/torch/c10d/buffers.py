"""The caller's tensors as the engine's inputs, and the engine's results as the caller's outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roundel.errors import MismatchError, UsageError
from roundel.options import Average, Sum
from roundel.torch.staging import copy_back, is_reachable

Tensors = list[Tensor]

_COMPARED_AXES = 8
_FLOAT8 = frozenset(
    dtype
    for name, dtype in vars(torch).items()
    if name.startswith(("float8_", "float4_")) and isinstance(dtype, torch.dtype)
)


def only(given: Tensor | Tensors) -> Tensor:
    if isinstance(given, Tensor):
        return given
    if len(given) != 1:
        raise UsageError(f"a rank takes part with one tensor, not {len(given)}")
    return given[0]


def plain(tensor: Tensor, op: int | None = None) -> Tensor:
    """A view in a type of the engine's, to be reduced by `op` or else only moved.

    Complex numbers move and add as pairs, and the smallest floats move as bytes. For another op,
    the engine refuses those types.
    """
    if tensor.is_complex() and op in (None, Sum, Average):
        return torch.view_as_real(tensor)
    return tensor.view(torch.uint8) if op is None and tensor.dtype in _FLOAT8 else tensor


def compared(tensor: Tensor, op: int | None = None) -> Tensor:
    """As `plain`, for the engine to compare with other ranks'. Axes of length 1 do not count."""
    return plain(tensor.detach().squeeze() if 1 in tensor.shape else tensor, op)


def flat(tensor: Tensor, op: int | None = None) -> Tensor:
    return plain(tensor.detach(), op).reshape(-1)


def joined(tensors: Tensors, op: int | None = None) -> Tensor:
    return torch.cat([flat(tensor, op) for tensor in tensors])


def equal_parts(tensor: Tensor, count: int) -> Tensors:
    """Views that follow each other in row-major order."""
    if tensor.dim() > 0 and len(tensor) % count == 0:
        return list(tensor.tensor_split(count))
    return list(tensor.view(-1).tensor_split(count))


def _shape_numbers(tensor: Tensor) -> list[int]:
    """As many for every tensor: its elements, and the lengths of its first axes or else -1."""
    return [tensor.numel(), *[*tensor.shape, *[-1] * _COMPARED_AXES][:_COMPARED_AXES]]


def shape_row(tensor: Tensor) -> Tensor:
    """Tells the other ranks its shape, from its own device."""
    return torch.tensor([_shape_numbers(tensor)], device=tensor.device)


def lengths_of(tensors: Tensors) -> list[int]:
    return [plain(tensor).numel() for tensor in tensors]


def require_room(outputs: Tensors, inputs: Tensors, elements: int | None = None) -> None:
    if len(dtypes := {str(tensor.dtype) for tensor in (*inputs, *outputs)}) > 1:
        raise UsageError(f"the tensors must have one dtype, not {' and '.join(sorted(dtypes))}")
    room = sum(output.numel() for output in outputs)
    if elements is not None and room != elements:
        raise UsageError(f"the output has {room} elements, but the input calls for {elements}")


def direct_rooms(output_lists: Sequence[Tensors]) -> Tensors | None:
    """The tensors into which the engine may write: each result's output, if it has just one.

    On a GPU the others are made here, where their sizes are known and PyTorch's cache can serve.
    """
    rooms = []
    for outputs in output_lists:
        if len(outputs) == 1 and outputs[0].is_contiguous() and is_reachable(outputs[0]):
            rooms.append(plain(outputs[0]))
        elif outputs and not outputs[0].is_cpu and is_reachable(outputs[0]):
            rooms.append(plain(outputs[0]).new_empty(sum(lengths_of(outputs))))
        else:
            return None
    return rooms


def fill(outputs: Tensors, received: Tensor) -> None:
    """Deals the received elements out, in order, unless the engine has put them there."""
    lengths = lengths_of(outputs)
    if sum(lengths) != received.numel():
        raise MismatchError(
            f"{received.numel()} elements arrived for outputs that hold {sum(lengths)}"
        )
    is_direct = len(outputs) == 1 and is_reachable(outputs[0])
    if is_direct and outputs[0].data_ptr() == received.data_ptr():
        return
    for output, part in zip(map(plain, outputs), received.view(-1).split(lengths), strict=True):
        copy_back(output, part.view(output.shape))


def fill_each(output_lists: Sequence[Tensors], received: Tensors) -> None:
    for outputs, each in zip(output_lists, received, strict=True):
        fill(outputs, each)


def fill_from_peers(outputs: Tensors, expected: list[int], result: tuple[Tensor, Tensor]) -> None:
    received, lengths = result
    if lengths.tolist() != expected:
        raise MismatchError(
            f"the ranks sent {lengths.tolist()} elements, but this one expected {expected}"
        )
    fill(outputs, received)


def fill_unequal(outputs: Tensors, ranks: list[int], received: Tensors) -> None:
    """Takes the gathered elements and `shape_row`s. Only the number of axes may differ."""
    elements, rows = received
    for rank, output, row in zip(ranks, outputs, rows.tolist(), strict=True):
        sent = [length for length in row[1:] if length >= 0]
        if row[0] != output.numel() or (len(sent) == output.dim() and sent != list(output.shape)):
            raise MismatchError(
                f"rank {rank} sent the shape {sent}, but its output here has {list(output.shape)}"
            )
    fill(outputs, elements)
