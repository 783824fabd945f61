"""Compares the preprocessing layers that prepare a model's data outside it.

They cannot be given the root's state, since arrays and traced pipelines already hold what they
computed. A call only notes the layer, and so any rank may adapt or call one alone.
"""

import functools
import weakref
import zlib
from typing import Any, NamedTuple

import numpy as np

from roundel._native import checks_replicas
from roundel.basics import is_initialized, size
from roundel.errors import MismatchError
from roundel.keras._backend import dialect
from roundel.keras._preprocessing import adaptable_layers, read_learnt
from roundel.keras._replicas import layers_of
from roundel.keras._version import keras

_KINDS = "Normalization", "Discretization", "IntegerLookup", "StringLookup", "TextVectorization"
#: Adapting to the same samples in another order rounds differently.
_TOLERANCE = 1e-3

#: By id, those that were given data since the last comparison. The script may have dropped them.
_applied: dict[int, Any] = {}
#: By id, the layers of models that `fit` has been called on.
_in_models: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Learnt(NamedTuple):
    kind: str
    name: str
    #: A checksum, or 0 if there is none.
    vocabulary: int
    numbers: dict[str, Any]

    def is_like(self, other: "Learnt") -> bool:
        def facts(learnt: Learnt) -> object:
            return learnt.vocabulary, {key: each.shape for key, each in learnt.numbers.items()}

        def is_close(key: str) -> bool:
            scale = np.sqrt(np.abs(self.numbers["variance"])) if key == "mean" else _TOLERANCE
            pair = self.numbers[key], other.numbers[key]
            return bool(np.isclose(*pair, _TOLERANCE, _TOLERANCE * scale, equal_nan=True).all())

        return facts(self) == facts(other) and all(map(is_close, self.numbers))


def _note_calls(layer_class: Any) -> None:
    call = layer_class.__call__

    @functools.wraps(call)
    def note_and_call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        builds_a_model = bool(args) and type(args[0]).__name__.endswith("KerasTensor")
        if not builds_a_model and (not is_initialized() or size() > 1):
            _applied[id(layer)] = layer
        return call(layer, *args, **kwargs)

    vars(note_and_call)["autograph_info__"] = None  # TensorFlow need not convert it.
    layer_class.__call__ = note_and_call


def note_calls_of_input_layers() -> None:
    for kind in _KINDS:
        _note_calls(getattr(keras.layers, kind))


def exempt_layers_of(model: Any) -> None:
    _in_models.update({id(each): each for each in layers_of(model)})


def _arrays_of(layer: Any) -> dict[str, Any]:
    if not hasattr(getattr(layer, "mean", None), "graph"):
        return read_learnt(layer)
    # It was built in a trace, whose tensors have no values.
    if layer.input_mean is not None:
        return {"mean": layer.input_mean, "variance": layer.input_variance}
    return {"mean": dialect.read(layer.adapt_mean), "variance": dialect.read(layer.adapt_variance)}


def _learnt_by(layer: Any, part: Any) -> Learnt:
    arrays = _arrays_of(part)
    tokens = arrays.pop("vocabulary", None)
    checksum = 0 if tokens is None else zlib.crc32(repr(tokens.tolist()).encode())
    flat = (np.asarray(each, np.float64).ravel() for each in arrays.values())
    numbers = dict(zip(arrays, np.broadcast_arrays(*flat), strict=True))
    return Learnt(type(layer).__name__, layer.name, checksum, numbers)


def take_applied(model: Any) -> list[Learnt]:
    """What the layers hold that were called outside a model since the last time."""
    exempt_layers_of(model)  # It may have made some when it was built.
    layers = [_applied.pop(key) for key in list(_applied)]
    outside = [each for each in layers if id(each) not in _in_models and checks_replicas()]
    # Keras 2's text layer calls its lookup layer, which the script knows nothing of.
    parts = {id(part): (layer, part) for layer in outside[::-1] for part in adaptable_layers(layer)}
    return [_learnt_by(layer, part) for layer, part in parts.values()]


def compare_applied(reports: dict[int, list[Learnt]]) -> None:
    """A rank may use further layers, and names differ by rank. So it takes two ranks that each have
    a layer of one kind which the other lacks."""

    def lacking(member: int, other: int) -> dict[str, str]:
        own, theirs = reports[member], reports[other]
        return {each.kind: each.name for each in own if not any(map(each.is_like, theirs))}

    first, *others = reports
    for other in others:
        ours, theirs = lacking(first, other), lacking(other, first)
        if kinds := sorted(ours.keys() & theirs.keys()):
            raise MismatchError(
                f"the ranks prepare their data differently: the {kinds[0]} layer "
                f"{ours[kinds[0]]!r}, which is used outside the model, has other statistics or "
                f"another vocabulary on rank {other} than on rank {first}. Adapt it to the same "
                "data on every rank, before shard, or make it a layer of the model. If they are "
                "meant to differ, set ROUNDEL_CHECK_REPLICAS=0 before init()"
            )
