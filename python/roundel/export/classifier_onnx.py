"""Converts a Keras classifier to ONNX, and keeps the result only if onnxruntime agrees."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx
from numpy.typing import NDArray
from onnx.numpy_helper import from_array

from roundel.errors import UsageError
from roundel.export.graph import BATCH, Graph, Value
from roundel.export.onnx_files import exporting
from roundel.recipes.framework import to_numpy
from roundel.recipes.models.description import Description
from roundel.recipes.models.images import ImageNetwork
from roundel.recipes.models.modes import entries_of
from roundel.recipes.models.network import Network
from roundel.recipes.models.pretrained import first_line
from roundel.recipes.ranks import say, some_of

_OPERATOR_SET = 18  # The first whose Resize can antialias.
_TOLERANCE = 1e-3
_FREE_SIZE = 64
_ALTERNATIVES = "Give --output a name that ends in .keras, or a folder for a SavedModel."


def export(
    model: Any, network: Network | None, description: Description | None, output: Path
) -> None:
    """`network` is that of the model, if `roundel train` built it."""
    try:
        samples = _samples(model, network)
        expected = [to_numpy(model(each, training=False)) for each in samples]
        proto = _converted(network.classifier() if network else model)
        if isinstance(network, ImageNetwork):
            _take_any_size(proto, network)
        _name_ends(proto, "probabilities" if network else "scores")
        names = [each.name for each in proto.graph.input]
        actual = _run(proto, names, samples)
    except MemoryError:
        raise
    except Exception as error:  # The converter and the runtime raise errors of every type.
        raise UsageError(
            f"this model cannot be written as ONNX: {first_line(error)}\n{_ALTERNATIVES}"
        ) from error
    ours, theirs = np.concatenate(actual), np.concatenate(expected)
    difference = np.abs(ours - theirs).max() / max(1, np.abs(theirs).max())
    if not difference <= _TOLERANCE:
        raise UsageError(
            f"as ONNX, this model's scores would be off by {difference:.2g}\n{_ALTERNATIVES}"
        )

    with exporting(proto, output):
        if description:
            proto.metadata_props.add(
                key="roundel.classes", value=json.dumps(description.class_names)
            )
    if network and not isinstance(network, ImageNetwork):
        say("ONNX has no tokenizer, so the graph takes tokens; a SavedModel takes texts")
    say(f"Inputs: {some_of(names)}\nonnxruntime and Keras differ by {difference:.1g}")


def _samples(model: Any, network: Network | None) -> list[Any]:
    """Batches of different shapes, which show if the graph has fixed one."""
    random = np.random.default_rng(0)
    if isinstance(network, ImageNetwork):
        size = network.input_size
        shapes = (2, size, size), (1, size + 7, 2 * size), (3, size, size - 5)
        return [random.uniform(0, 255, (*each, 3)).astype(np.float32) for each in shapes]
    if network:
        texts = network.feed(["the, a", "", "a"]).load(np.arange(3)).inputs
        return [network.synthetic_batch(1), texts]

    def draw(rows: int, entry: Any) -> NDArray[Any]:
        shape = rows, *(each or _FREE_SIZE for each in entry.shape[1:])
        if entry.dtype == "string":
            return np.full(shape, "the", object)
        largest = 255 if len(shape) == 4 else 2  # Pixels, or what may be ids or a mask.
        return random.uniform(0, largest, shape).astype(entry.dtype)

    return [keras.tree.map_structure(partial(draw, rows), entries_of(model)) for rows in (1, 3)]


def _converted(model: Any) -> onnx.ModelProto:
    """Keras' own export would make inputs of the constants that layers such as Normalization hold,
    and hide grouped convolutions in functions that the converter cannot enter."""
    entries = entries_of(model)
    specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in keras.tree.flatten(entries)]
    function = tf.function(
        lambda *inputs: model(keras.tree.pack_sequence_as(entries, inputs), training=False),
        input_signature=specs,
        autograph=False,
    )
    tf.config.run_functions_eagerly(True)  # Inner functions are then traced as plain code.
    try:
        traced = function.get_concrete_function()
    finally:
        tf.config.run_functions_eagerly(False)
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    proto: onnx.ModelProto = tf2onnx.convert.from_function(function, specs, _OPERATOR_SET)[0]
    held = {placeholder.name: value for value, placeholder in traced.graph.captures}
    used = {name for node in proto.graph.node for name in node.input}
    for entry in [each for each in proto.graph.input if each.name in held]:
        if entry.name in used:
            proto.graph.initializer.append(from_array(np.asarray(held[entry.name]), entry.name))
        proto.graph.input.remove(entry)
    _replace_erfc(proto)
    if unknown := {x.op_type for x in proto.graph.node if not onnx.defs.has(x.op_type, x.domain)}:
        raise NotImplementedError(f"ONNX lacks TensorFlow's {some_of(sorted(unknown))}")
    return proto


def _replace_erfc(proto: onnx.ModelProto) -> None:
    """TensorFlow's GELU uses it. ONNX lacks it, and the converter leaves it in place."""
    nodes = list(proto.graph.node)
    del proto.graph.node[:]
    graph = Graph(proto.graph)
    for node in nodes:
        if node.op_type == "Erfc":
            one, erf = graph.constant(1, np.float32), graph("Erf", node.input[0])
            graph.node("Sub", one, erf).output[0] = node.output[0]
        else:
            proto.graph.node.append(node)


def _take_any_size(proto: onnx.ModelProto, network: ImageNetwork) -> None:
    """Puts the model's own resizing in front. The converter cannot translate TensorFlow's."""
    nodes, pixels = list(proto.graph.node), proto.graph.input.pop().name
    del proto.graph.node[:]
    taken = [each.name for each in proto.graph.initializer]
    graph = Graph(proto.graph, [*taken, *(name for each in nodes for name in each.output)])
    images = graph.input("images", np.float32, "height", "width", 3)
    square = _square(graph, graph("Transpose", images, perm=[0, 3, 1, 2]), network.crops)
    outer, inner = graph("Shape", square, end=2), graph.constant([network.input_size] * 2)
    sizes = graph("Concat", outer, inner, axis=0)
    resized = graph("Resize", square, "", "", sizes, mode="linear", antialias=1, exclude_outside=1)
    graph.node("Transpose", resized, perm=[0, 2, 3, 1]).output[0] = pixels
    proto.graph.node.extend(nodes)


def _square(graph: Graph, planes: Value, crops: bool) -> Value:
    sides = graph("Shape", planes, start=2)
    side = graph("ReduceMin" if crops else "ReduceMax", sides)
    margins = graph("Div", graph("Abs", graph("Sub", sides, side)), graph.constant(2))
    if crops:
        return graph("Slice", planes, margins, graph("Add", margins, side), graph.constant([2, 3]))
    none = graph.constant([0, 0])  # onnxruntime's optimiser fails on a Pad that lists its axes.
    return graph("Pad", planes, graph("Concat", none, margins, none, margins, axis=0))


def _name_ends(proto: onnx.ModelProto, output_name: str) -> None:
    (output,) = proto.graph.output
    name = Graph(proto.graph, [each.name for each in proto.graph.input]).unused(output_name)
    proto.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
    output.name = name
    for each in (*proto.graph.input, output):
        each.type.tensor_type.shape.dim[0].dim_param = BATCH


def _run(proto: onnx.ModelProto, names: list[str], samples: list[Any]) -> list[NDArray[Any]]:
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    feeds = (dict(zip(names, keras.tree.flatten(each), strict=True)) for each in samples)
    return [session.run(None, each)[0] for each in feeds]
