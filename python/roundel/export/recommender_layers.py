"""The part of a recommender's graph that has weights."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto

from roundel._native import Checkpoint
from roundel.export.graph import Graph, Value
from roundel.export.onnx_files import Companions

_WEIGHTS_FILE = "weights.bin"
_PIECE = 1 << 20  # Values.
_ALIGNMENT = 1 << 16  # A runtime can then map a table on any system, in place of reading it.
_FLOAT_BYTES = 4


class RecommenderLayers:
    def __init__(self, graph: Graph, checkpoint: Checkpoint, beside: Companions | None) -> None:
        """With `beside`, the weights stream into a file there, and are never all in memory."""
        self._graph = graph
        self._checkpoint = checkpoint
        self._shapes = checkpoint.shapes
        self._beside = beside

    def row(self, table: int, ids: Value) -> Value:
        return self._graph("Gather", self._weights(f"sparse/feature_{table}"), ids)

    def sum_of_rows(self, table: int, bags: Value) -> Value:
        """Negative ids pad a bag."""
        graph = self._graph
        counts = graph.cast(graph("GreaterOrEqual", bags, graph.constant(0)), np.float32)
        rows = self.row(table, graph("Max", bags, graph.constant(0)))
        counted = graph("Mul", rows, graph("Unsqueeze", counts, graph.constant([2])))
        return graph("ReduceSum", counted, graph.constant([1]), keepdims=0)

    def probability(self, numbers: Value | None, embeddings: Sequence[Value]) -> Value:
        graph, checkpoint = self._graph, self._checkpoint
        if numbers is None:  # The bottom MLP has learnt a constant, from padding alone.
            batch = graph("Shape", embeddings[0], end=1)
            numbers = graph("ConstantOfShape", graph("Concat", batch, graph.constant([1]), axis=0))
        x, width = numbers, max(checkpoint.numerical_features, 1)
        for layer in range(checkpoint.bottom_layers):
            x, width = self._dense(f"bottom_{layer}", x, width)
            x = graph("Relu", x)
        x, width = (self._dot if checkpoint.is_dot else self._cross)(x, width, embeddings)
        for layer in range(checkpoint.top_layers):
            x, width = self._dense(f"top_{layer}", graph("Relu", x) if layer else x, width)
        # onnxruntime's Sigmoid is a polynomial, which gives all very small scores the same value.
        odds_against = graph("Exp", graph("Neg", graph("Squeeze", x, graph.constant([1]))))
        return graph("Reciprocal", graph("Add", odds_against, graph.constant(1, np.float32)))

    def _dot(self, bottom: Value, width: int, embeddings: Sequence[Value]) -> tuple[Value, int]:
        if not embeddings:
            return bottom, width
        graph, count = self._graph, len(embeddings) + 1
        vectors = graph("Concat", *map(graph.as_column, [bottom, *embeddings]), axis=1)
        products = graph("MatMul", vectors, graph("Transpose", vectors, perm=[0, 2, 1]))
        below_diagonal = np.flatnonzero(np.tri(count, k=-1, dtype=bool))
        pairs = graph("Gather", graph("Flatten", products), graph.constant(below_diagonal), axis=1)
        return graph("Concat", bottom, pairs, axis=1), width + len(below_diagonal)

    def _cross(self, bottom: Value, width: int, embeddings: Sequence[Value]) -> tuple[Value, int]:
        graph = self._graph
        x = first = graph("Concat", bottom, *embeddings, axis=1)
        width += sum(self._shapes[f"sparse/feature_{i}"][1] for i in range(len(embeddings)))
        for layer in range(self._checkpoint.cross_layers):
            y, _ = self._dense(f"cross_{layer}_v", *self._dense(f"cross_{layer}_u", x, width))
            x = graph("Add", graph("Mul", first, y), x)
        return x, width

    def _dense(self, layer: str, x: Value, width: int) -> tuple[Value, int]:
        """Leaves out the kernel's last rows, which multiply the zeros that pad the input."""
        kernel, bias = f"dense/{layer}_kernel", f"dense/{layer}_bias"
        weights = [self._weights(kernel, width)]
        if bias in self._shapes:
            weights.append(self._weights(bias))
        return self._graph("Gemm", x, *weights), self._shapes[kernel][1]

    def _weights(self, array: str, rows: int | None = None) -> Value:
        shape = self._shapes[array]
        shape = [shape[0] if rows is None else rows, *shape[1:]]
        name = self._graph.unused(array)
        tensor = self._graph.proto.initializer.add(
            name=name, dims=shape, data_type=TensorProto.FLOAT
        )
        count = math.prod(shape)
        if self._beside is None:
            tensor.raw_data = self._checkpoint.read(array, count)
            return name
        offset = self._append(self._beside.add(_WEIGHTS_FILE), array, count)
        tensor.data_location = TensorProto.EXTERNAL
        place = {
            "location": self._beside.location(_WEIGHTS_FILE),
            "offset": offset,
            "length": count * _FLOAT_BYTES,
        }
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def _append(self, file: Path, array: str, count: int) -> int:
        with file.open("ab") as stream:
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            offset = stream.tell()
            for start in range(0, count, _PIECE):
                stream.write(self._checkpoint.read(array, min(_PIECE, count - start)))
        return offset
