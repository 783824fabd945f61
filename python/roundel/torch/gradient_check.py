"""Finds reduced gradients that a script has changed, and differently on different ranks.

A clip by hand does that when its norm takes in anything that is a rank's own. The vote before each
step carries a probe of two small gradients, and only if the probes differ are all compared.
"""

import math
import struct
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from roundel._core.runtime import rank
from roundel._native import SKETCH_PROJECTIONS, call, sketch
from roundel.errors import MismatchError
from roundel.process_sets import ProcessSet
from roundel.torch import forms

PROBE_BYTES = 4
NO_PROBE = bytes(PROBE_BYTES)
_PROBED_GRADIENTS = 2
_MEASURED_BLOCK = 1 << 16
# Unlike processors differ by less in a norm, and so in the factor of a clip.
_TOLERANCE = 1e-4

# What has become of a reduced gradient.
ABSENT, IN_PLACE, REPLACED = range(3)


def _measure(gradient: Tensor) -> float:
    """A norm. With caches as cold as a step leaves them, PyTorch's takes as long as a vote."""
    if not (gradient.is_cpu and gradient.dtype is torch.float32):
        return float(torch.linalg.vector_norm(gradient).item())
    sketches = memoryview(sketch(gradient, _MEASURED_BLOCK, forms.LIBRARY)).cast("f")
    return math.hypot(*sketches[SKETCH_PROJECTIONS :: SKETCH_PROJECTIONS + 1])


def probe_of(gradients: Iterable[Tensor | None]) -> bytes:
    """With its complement, so that a maximum over the ranks shows whether all have the same."""
    norms: list[float] = []
    for gradient in gradients:
        if gradient is None or gradient.is_sparse:
            continue
        if norm := _measure(gradient):
            norms.append(norm)
            if len(norms) == _PROBED_GRADIENTS:
                break
    if not norms:
        return NO_PROBE
    digest = zlib.crc32(struct.pack(f"{len(norms)}d", *norms)) & 0xFFFF
    return struct.pack("HH", digest, digest ^ 0xFFFF)


def probes_agree(maximum: bytes | bytearray) -> bool:
    return maximum == NO_PROBE or sum(struct.unpack("HH", maximum)) == 0xFFFF


def _sketch(gradient: Tensor) -> Tensor:
    """The norm, and two sums that are no larger."""
    values = gradient.detach()
    values = values.coalesce().values() if values.is_sparse else values
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values.flatten().to(torch.float64 if values.is_cpu else torch.float32)
    sums = torch.stack([values.sum(), values[::3].sum()]) / math.sqrt(max(len(values), 1))
    return torch.cat([torch.linalg.vector_norm(values)[None], sums]).cpu()


def _spread(sketches: Tensor) -> float:
    return float((sketches.amax(0) - sketches.amin(0)).max())


def compare_gradients(
    parameters: list[Tensor], fates: list[int], names: dict[int, str], process_set: ProcessSet
) -> list[int]:
    """Every member calls it. Returns the positions at which ranks have assigned their own values.

    It raises if a gradient differs that was changed in place, or that only a factor sets apart.
    """
    own = torch.zeros(1, len(parameters), 5, dtype=torch.float64, device="cpu")
    own[0, :, 0] = rank()
    for position, (parameter, fate) in enumerate(zip(parameters, fates, strict=True)):
        if fate != ABSENT:
            own[0, position, 1] = fate
            own[0, position, 2:] = _sketch(parameter.grad)
    table = call(process_set.group, forms.ALLGATHER_FROM_ACTIVE, own, "roundel.gradients.compared")

    assigned, faults = [], []
    for position, parameter in enumerate(parameters):
        rows = table[:, position][table[:, position, 1] != ABSENT]
        sketches, norms = rows[:, 2:], rows[:, 2:3]
        if len(rows) < 2:
            continue
        tolerance = max(_TOLERANCE, 2 * torch.finfo(parameter.dtype).eps)
        if not _spread(sketches) > tolerance * norms.max():  # Also if they have overflowed.
            continue
        is_scaled = parameter.numel() > 1 and _spread(sketches / norms) <= tolerance
        if is_scaled or REPLACED not in rows[:, 1]:
            faults.append((position, rows))
        else:
            assigned.append(position)
    if not faults:
        return assigned

    position, rows = faults[0]
    name = names.get(id(parameters[position]))
    name = f"parameter {position}" if name is None else repr(name)
    other = rows[(rows[:, 2:] - rows[0, 2:]).abs().sum(1).argmax()]
    raise MismatchError(
        f"the gradient of {name} was changed differently on rank {rows[0, 0]:.0f} and rank "
        f"{other[0]:.0f} after its reduction (the norms are {rows[0, 2]:.6g} and {other[2]:.6g}), "
        "so the replicas would drift apart. Clip with torch.nn.utils.clip_grad_norm_ on every "
        "rank: a norm that you compute yourself differs between ranks if it takes in embedding "
        "shards or parameters that the optimizer does not hold, or left-over micro-batches before "
        "optimizer.synchronize(). Make a change that is meant to differ, such as noise or a "
        "weight, in the loss or in a tensor hook"
    )
