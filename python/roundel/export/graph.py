"""Builds an ONNX graph, one operator at a time."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

#: The name of a tensor in the graph.
Value = str

BATCH = "batch"


class Graph:
    def __init__(self, proto: onnx.GraphProto, reserved: Collection[str] = ()) -> None:
        """No value that this makes has a reserved name, such as that of a user's column."""
        self.proto = proto
        self._reserved = set(reserved)
        self._numbers = itertools.count()

    def unused(self, name: str) -> Value:
        while name in self._reserved:
            name += "_"
        self._reserved.add(name)
        return name

    def input(self, name: str, dtype: DTypeLike, *sizes: int | str) -> Value:
        self.proto.input.append(_batch_of(name, dtype, sizes))
        return name

    def output(self, name: str, value: Value, *sizes: int | str) -> Value:
        name = self.unused(name)
        self.proto.node.append(helper.make_node("Identity", [value], [name]))
        self.proto.output.append(_batch_of(name, np.float32, sizes))
        return name

    def constant(self, values: Any, dtype: DTypeLike = np.int64) -> Value:
        name = self.unused(f"constant/{next(self._numbers)}")
        self.proto.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def __call__(self, operator: str, *inputs: Value, **attributes: Any) -> Value:
        return self.node(operator, *inputs, **attributes).output[0]  # type: ignore[no-any-return]

    def node(
        self, operator: str, *inputs: Value, outputs: int = 1, **attributes: Any
    ) -> onnx.NodeProto:
        """The node as the graph holds it."""
        names = [self.unused(f"{operator}/{next(self._numbers)}") for _ in range(outputs)]
        self.proto.node.append(helper.make_node(operator, inputs, names, names[0], **attributes))
        return self.proto.node[-1]  # type: ignore[no-any-return]

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def as_column(self, value: Value) -> Value:
        return self("Unsqueeze", value, self.constant([1]))


def _batch_of(name: str, dtype: DTypeLike, sizes: Sequence[int | str]) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, [BATCH, *sizes])
