"""What preprocessing layers have learnt from data and hold outside their variables."""

from typing import Any

import numpy as np

import roundel
from roundel.basics import ProcessSet, rank
from roundel.errors import MismatchError
from roundel.keras import _compat
from roundel.keras._backend import backend, dialect
from roundel.keras._replicas import layers_of
from roundel.keras._version import IS_KERAS_3, keras

_Arrays = dict[str, Any]


def _is_lookup(layer: Any) -> bool:
    if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
        _compat.LOOKUP_LAYERS.require()
    return hasattr(layer, "lookup_table") and hasattr(layer, "_lookup_table_from_tokens")


def adaptable_layers(model: Any) -> list[Any]:
    kinds = keras.layers.Normalization, keras.layers.Discretization
    return [each for each in layers_of(model) if isinstance(each, kinds) or _is_lookup(each)]


def read_learnt(layer: Any) -> _Arrays:
    """Nothing, if the layer has yet to be built or adapted."""
    if isinstance(layer, keras.layers.Normalization):
        if not layer.built:
            return {}
        return {"mean": dialect.read(layer.mean), "variance": dialect.read(layer.variance)}
    if isinstance(layer, keras.layers.Discretization):
        boundaries = layer.bin_boundaries
        return {} if boundaries is None else {"bin_boundaries": np.asarray(boundaries)}
    if int(layer.lookup_table.size()) == 0:
        return {}
    keys, values = (each.numpy() for each in layer.lookup_table.export())
    indices, tokens = (keys, values) if layer.invert else (values, keys)
    found = {"vocabulary": tokens[np.argsort(indices)]}
    if layer.output_mode == "tf_idf":
        found["idf_weights"] = layer.idf_weights_const.numpy()
    return found


def _write_statistics(layer: Any, arrays: _Arrays) -> None:
    if not layer.built:
        shape = arrays["mean"].shape
        kept = {axis % len(shape) for axis in layer.axis}
        layer.build(tuple(each if axis in kept else None for axis, each in enumerate(shape)))
    convert = keras.ops.convert_to_tensor if IS_KERAS_3 else backend.dense
    for name, value in arrays.items():
        setattr(layer, name, convert(value))
        if layer.input_mean is not None:  # These are what a saved model holds.
            setattr(layer, f"input_{name}", value.squeeze())


def _write_vocabulary(layer: Any, arrays: _Arrays) -> None:
    import tensorflow as tf  # Keras' lookup layers need it on every back end.

    tokens = tf.constant(arrays["vocabulary"], layer.vocabulary_dtype)
    layer.lookup_table = layer._lookup_table_from_tokens(tokens)
    layer._frozen_vocab_size = layer.vocabulary_size()
    if layer.input_vocabulary is not None:
        layer.input_vocabulary = layer.get_vocabulary()
    if "idf_weights" in arrays:
        if IS_KERAS_3:
            layer.idf_weights = tf.Variable(arrays["idf_weights"], trainable=False)
        else:
            layer.idf_weights.assign(arrays["idf_weights"])
        layer.idf_weights_const = layer.idf_weights.value()


def _forget_traces(model: Any) -> None:
    """They hold the old values as constants."""
    model.test_function = model.predict_function = None
    if model.train_function is not None:
        model.make_train_function(force=True)


def learnt_arrays(model: Any) -> list[tuple[str, Any]]:
    layers = adaptable_layers(model)
    return [
        (f"{each.name}/{key}", array) for each in layers for key, array in read_learnt(each).items()
    ]


def broadcast_learnt(model: Any, root_rank: int, process_set: ProcessSet) -> None:
    layers = adaptable_layers(model)
    own = list(map(read_learnt, layers))
    name = "roundel.keras.preprocessing"
    roots = roundel.broadcast_object(own, root_rank, name, process_set)
    if len(roots) != len(own):
        raise MismatchError(
            f"the models differ: rank {root_rank}'s has {len(roots)} preprocessing layers that "
            f"adapt, and rank {rank()}'s has {len(own)}"
        )
    for layer, ours, theirs in zip(layers, own, roots, strict=True):
        if _has_adapted(ours) and not theirs:
            raise MismatchError(
                f"{layer.name!r} is adapted on rank {rank()} but not on rank {root_rank}, whose "
                "state all ranks start from: adapt it there"
            )
    differing = [
        (layer, theirs)
        for layer, ours, theirs in zip(layers, own, roots, strict=True)
        if theirs and not _are_equal(ours, theirs)
    ]
    for layer, arrays in differing:
        if "mean" in arrays:
            _write_statistics(layer, arrays)
        elif "vocabulary" in arrays:
            _write_vocabulary(layer, arrays)
        else:
            layer.bin_boundaries = arrays["bin_boundaries"].tolist()
    if differing:
        _forget_traces(model)


def _has_adapted(arrays: _Arrays) -> bool:
    if "mean" in arrays:
        return bool(arrays["mean"].any() or (arrays["variance"] != 1).any())
    return bool(arrays)


def _are_equal(ours: _Arrays, theirs: _Arrays) -> bool:
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[k], theirs[k]) for k in ours)


def apply_statistics(model: Any) -> None:
    """Makes `Normalization` layers compute with what has been written to their variables."""
    layers = [each for each in layers_of(model) if isinstance(each, keras.layers.Normalization)]
    before = list(map(read_learnt, layers))
    for layer in layers:
        layer.finalize_state()
    if not all(map(_are_equal, before, map(read_learnt, layers))):
        _forget_traces(model)
