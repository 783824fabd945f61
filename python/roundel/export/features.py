"""The part of a recommender's graph that makes of raw values what `roundel data` makes of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto

from roundel._native import Spelling
from roundel.export.graph import Graph, Value

ML_DOMAIN = "ai.onnx.ml"

_LARGEST_HALF = 65504
_LARGEST_DOUBLE = np.finfo(np.float64).max
# Exactly three zeros after the point may well be thousands.
_WHOLE_NUMBER = r"-?[0-9]+(\.(0|00|0000+))?"
_FITS_INT64 = r"0*[0-9]{1,18}"


def _double(graph: Graph, values: Any) -> Value:
    return graph.constant(values, np.float64)


def side_by_side(graph: Graph, columns: Sequence[Value]) -> Value:
    return graph("Concat", *map(graph.as_column, columns), axis=1)


def normalised(graph: Graph, raw: Value, preparation: Mapping[str, Any]) -> Value:
    """Takes and gives doubles, with a column for each numerical feature."""
    is_known = graph("Less", graph("Abs", raw), _double(graph, math.inf))
    for mark in preparation["missing_numbers"]:
        differs = graph("Not", graph("Equal", raw, _double(graph, mark)))
        is_known = graph("And", is_known, differs)

    if preparation["command"] == "csv":
        centre, spread, mean, deviation = (
            _double(graph, each) for each in zip(*preparation["normalizations"], strict=True)
        )
        compressed = _asinh(graph, graph("Div", graph("Sub", raw, centre), spread))
        values = graph("Div", graph("Sub", compressed, mean), deviation)
    elif preparation["logarithm"]:
        is_known = graph("And", is_known, graph("Greater", raw, _double(graph, -3)))
        values = graph("Log", graph("Add", raw, _double(graph, 3)))
    else:
        values = raw
    return graph("Where", is_known, values, _double(graph, preparation["missing_value"]))


def _asinh(graph: Graph, x: Value) -> Value:
    """Runtimes have Asinh for float32 only. Beyond 1e8, where the square could overflow, the
    function is ln(2x) to the last bit."""
    size = graph("Min", graph("Abs", x), _double(graph, _LARGEST_DOUBLE))
    root = graph("Sqrt", graph("Add", graph("Mul", size, size), _double(graph, 1)))
    near = graph("Log", graph("Add", size, root))
    far = graph("Add", graph("Log", size), _double(graph, math.log(2)))
    is_far = graph("Greater", size, _double(graph, 1e8))
    return graph("Mul", graph("Sign", x), graph("Where", is_far, far, near))


def rounded_to_half(graph: Graph, doubles: Value) -> Value:
    """As float32. A runtime may drop a cast to half precision and back, so this does the sums."""

    def single(values: Any) -> Value:
        return graph.constant(values, np.float32)

    bounds = _double(graph, -_LARGEST_HALF), _double(graph, _LARGEST_HALF)
    x = graph.cast(graph("Clip", doubles, *bounds), np.float32)
    # The logarithm may err next to a power of two, which the steps of both sides round to.
    logarithm = graph("Log", graph("Max", graph("Abs", x), single(2**-14)))
    exponent = graph("Add", graph("Div", logarithm, single(math.log(2))), single(14))
    steps = single(np.ldexp(1.0, np.arange(-24, 7)))
    step = graph("Gather", steps, graph.cast(exponent, np.int64))
    return graph("Mul", graph("Round", graph("Div", x, step)), step)  # Ties go to even.


def ids_of(
    graph: Graph, raw: Value, keys: Sequence[bytes], ids: Sequence[int], spelling: Spelling
) -> Value:
    """The id of the first of a value's spellings that is a key, or 0."""
    if not keys:
        return graph("Expand", graph.constant(0), graph("Shape", raw))
    spellings = [_first_part(graph, raw, maxsplit=0)]  # Without the spaces around it.
    if spelling != Spelling.EXACT:
        is_whole = graph("RegexFullMatch", spellings[0], pattern=_WHOLE_NUMBER)
        digits = _first_part(graph, spellings[0], delimiter=".", maxsplit=1)
        spellings.append(graph("Where", is_whole, digits, spellings[0]))
    if spelling == Spelling.ANY_ZEROS:
        fits = graph("RegexFullMatch", spellings[1], pattern=_FITS_INT64)
        digits = graph("Where", fits, spellings[1], graph.constant("0", object))
        shortest = graph.cast(graph.cast(digits, np.int64), object)
        spellings.append(graph("Where", fits, shortest, spellings[1]))

    encoder = graph.node(
        "LabelEncoder", side_by_side(graph, spellings), domain=ML_DOMAIN, default_int64=0
    )
    # Added in place, since the helpers would check and copy each of millions of values.
    encoder.attribute.add(name="keys_strings", type=AttributeProto.STRINGS, strings=keys)
    encoder.attribute.add(name="values_int64s", type=AttributeProto.INTS, ints=ids)
    found, *others = (
        graph("Gather", encoder.output[0], graph.constant(each), axis=1)
        for each in range(len(spellings))
    )
    for other in others:
        found = graph("Where", graph("Equal", found, graph.constant(0)), other, found)
    return found


def _first_part(graph: Graph, texts: Value, **splitting: Any) -> Value:
    parts = graph.node("StringSplit", texts, outputs=2, **splitting).output[0]
    # If all texts are blank, there are no parts.
    padded = graph("Concat", parts, graph.as_column(texts), axis=1)
    return graph("Gather", padded, graph.constant(0), axis=1)
