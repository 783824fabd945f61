"""Checks, as they train, that the ranks' parameters stay alike."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel import _native
from roundel._core.sketches import (
    FLOATS,
    Manifest,
    Variable,
    coefficients_for,
    compare_in_full,
    model_number,
    sketch_on_device,
)
from roundel._native import ReplicaCheck
from roundel.process_sets import ProcessSet
from roundel.torch import forms
from roundel.torch.uncompiled import uncompiled


class _Download(NamedTuple):
    """Sketches that a device has been asked to copy to the host."""

    sketches: Tensor
    #: None for a device without events, whose copy has been waited for as its gradients' are.
    event: Any


class _Report(NamedTuple):
    check: ReplicaCheck
    model: int
    ticket: int
    manifest: Manifest
    parts: list[bytes | _Download]

    def events(self) -> list[Any]:
        downloads = (part for part in self.parts if isinstance(part, _Download))
        return [each.event for each in downloads if each.event is not None]

    def send(self) -> None:
        sketches = b"".join(
            part if isinstance(part, bytes) else bytes(part.sketches.view(torch.uint8).tolist())
            for part in self.parts
        )
        self.check.report(self.model, self.ticket, self.manifest.text, sketches)


class ReplicaWatch:
    """Serves one optimizer."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set
        self._parameters: list[Tensor] = []
        self._model = 0
        self._unsent: deque[_Report] = deque()

    @uncompiled
    def count_step(
        self, parameters: Sequence[Tensor], names: Mapping[int, str], passes: int = 1
    ) -> None:
        """Every member calls this before each update, with the replicated parameters in one order.

        `names` go by `id`, and may lack some. An update stands for `passes` backward passes.
        Raises MismatchError, at the same step on all members, once the parameters have drifted.
        """
        check = _native.replica_check(self._process_set.group)
        if check is None:
            return
        self._follow(parameters)
        ticket = check.count_step(self._model, passes)
        if ticket is not None:
            self._unsent.append(self._sketch(check, ticket, names))
        while self._unsent and all(event.query() for event in self._unsent[0].events()):
            self._unsent.popleft().send()

    @uncompiled
    def compare(self, parameters: Sequence[Tensor], names: Mapping[int, str]) -> None:
        """For when training is over. It waits for the members and their devices."""

        def report(check: ReplicaCheck, ticket: int) -> None:
            self._follow(parameters)
            last = self._sketch(check, ticket, names)
            for event in last.events():
                event.synchronize()
            last.send()

        self._unsent.clear()
        compare_in_full(self._process_set, report)

    def _follow(self, parameters: Sequence[Tensor]) -> None:
        if not _native.are_same_objects(parameters, self._parameters):
            self._parameters = list(parameters)
            self._model = model_number(each.numel() * _has_values(each) for each in parameters)

    def _sketch(self, check: ReplicaCheck, ticket: int, names: Mapping[int, str]) -> _Report:
        weights, variables = [], []
        for index, parameter in enumerate(self._parameters):
            # What no gradient reaches may be a statistic that each rank keeps for itself.
            trains = parameter.requires_grad or parameter.grad is not None
            if not trains or not _has_values(parameter):
                continue
            weight = parameter.detach()
            weight = torch.view_as_real(weight.resolve_conj()) if weight.is_complex() else weight
            dtype = str(weight.dtype).removeprefix("torch.")
            if dtype in FLOATS and weight.numel() > 0:
                name = names.get(id(parameter), f"parameter {index}, {list(parameter.shape)}")
                weights.append(weight)
                variables.append(Variable(dtype, weight.numel(), name))
        manifest = Manifest(variables)
        parts: list[bytes | _Download] = []
        for device, run in itertools.groupby(weights, lambda weight: weight.device):
            if device.type == "cpu":
                parts += [_native.sketch(weight, manifest.block, forms.LIBRARY) for weight in run]
            else:
                parts.append(_download(_sketch_on(device, list(run), manifest)))
        return _Report(check, self._model, ticket, manifest, parts)


def _has_values(parameter: Tensor) -> bool:
    is_dense = not torch.nn.parameter.is_lazy(parameter) and parameter.layout is torch.strided
    return is_dense and not parameter.is_meta


@functools.lru_cache(maxsize=16)
def _coefficients_on(device: torch.device, block: int) -> Tensor:
    on_host = torch.tensor(coefficients_for(block).tolist(), dtype=torch.float32, device="cpu")
    return on_host.to(device, non_blocking=True)


def _chunks(weights: list[Tensor], manifest: Manifest) -> Iterator[Tensor]:
    """The weights end to end, each padded to whole blocks, so that small ones share kernels."""
    zeros = torch.zeros(manifest.block, dtype=torch.float32, device=weights[0].device)
    pieces, held = [], 0
    for weight in weights:
        for piece in weight.reshape(-1).split(manifest.chunk):
            pieces += [piece.float(), zeros[: -len(piece) % manifest.block]]
            held += len(piece) + len(pieces[-1])
            if held >= manifest.chunk:
                yield torch.cat(pieces)
                pieces, held = [], 0
    if pieces:
        yield torch.cat(pieces)


def _sketch_on(device: torch.device, weights: list[Tensor], manifest: Manifest) -> Tensor:
    coefficients = _coefficients_on(device, manifest.block)
    chunks = _chunks(weights, manifest)
    sketches = [sketch_on_device(torch, each, manifest.block, coefficients) for each in chunks]
    return torch.cat(sketches).reshape(-1)


def _download(sketches: Tensor) -> _Download:
    module: Any = getattr(torch, sketches.device.type, None)
    if not (hasattr(module, "Event") and hasattr(module, "current_stream")):
        return _Download(sketches.to("cpu"), None)
    download = _Download(sketches.to("cpu", non_blocking=True), module.Event())
    download.event.record(module.current_stream(sketches.device))
    return download
