"""Wraps one of the custom calls of src/bindings/xla in a StableHLO module, for XlaCallModule."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

Attribute = int | float | str | Sequence[int]
_Shape = Sequence[int | None]

_ELEMENT_TYPES = {
    tf.bool: "i1",
    tf.uint8: "ui8",
    tf.int8: "i8",
    tf.uint16: "ui16",
    tf.int16: "i16",
    tf.uint32: "ui32",
    tf.int32: "i32",
    tf.uint64: "ui64",
    tf.int64: "i64",
    tf.float16: "f16",
    tf.bfloat16: "bf16",
    tf.float32: "f32",
    tf.float64: "f64",
}


class Rows(NamedTuple):
    """The length of a result's axis 0, as `(rows * times + plus) // over` of its operand's."""

    times: int = 1
    plus: int = 0
    over: int = 1

    def apply(self, shape: _Shape) -> list[int | None]:
        if not shape or shape[0] is None:
            return list(shape)
        return [(shape[0] * self.times + self.plus) // self.over, *shape[1:]]


def _type(shape: _Shape, dtype: tf.DType) -> str:
    if dtype not in _ELEMENT_TYPES:
        raise TypeError(f"collectives do not take tensors of type {dtype.name}")
    lengths = "".join("?x" if length is None else f"{length}x" for length in shape)
    return f"tensor<{lengths}{_ELEMENT_TYPES[dtype]}>"


def _literal(value: Attribute) -> str:
    if isinstance(value, str):
        return '"' + "".join(f"\\{byte:02X}" for byte in value.encode()) + '"'
    if isinstance(value, float):
        return f"0x{struct.pack('>d', value).hex()} : f64"
    if isinstance(value, int):
        return f"{value:d} : i64"
    return f"array<i64: {', '.join(map(str, value))}>"


def _row_major(axes: int) -> str:
    return f"dense<{list(reversed(range(axes))) or ''}> : tensor<{axes}xindex>"


def _alias(index: int) -> str:
    return (
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{index}], "
        f"operand_index = {index}, operand_tuple_indices = []>"
    )


def _compute_shape(index: int, operand_type: str, axes: int, rows: Rows) -> list[str]:
    """Statements that define %shape<index>, which XLA folds once it knows the operand's shape."""
    if axes == 0:
        return [f"%shape{index} = stablehlo.constant dense<> : tensor<0xi32>"]
    statements, parts = [], []
    for axis in range(axes):
        length = f"%length{index}_{axis}"
        statements.append(
            f"{length} = stablehlo.get_dimension_size %operand{index}, dim = {axis} "
            f": ({operand_type}) -> tensor<i32>"
        )
        for op, term in zip(("multiply", "add", "divide"), rows, strict=True) if axis == 0 else ():
            statements += [
                f"{length}_by = stablehlo.constant dense<{term}> : tensor<i32>",
                f"{length}_{op} = stablehlo.{op} {length}, {length}_by : tensor<i32>",
            ]
            length += f"_{op}"
        parts.append(f"{length}_part")
        statements.append(
            f"{parts[-1]} = stablehlo.reshape {length} : (tensor<i32>) -> tensor<1xi32>"
        )
    concatenate = (
        f"%shape{index} = stablehlo.concatenate {', '.join(parts)}, dim = 0 "
        f": ({', '.join(['tensor<1xi32>'] * axes)}) -> tensor<{axes}xi32>"
    )
    return [*statements, concatenate]


def _settings(attributes: Mapping[str, Attribute]) -> list[str]:
    config = ", ".join(f"{key} = {_literal(value)}" for key, value in attributes.items())
    return ["api_version = 4 : i32", "has_side_effect = true", f"backend_config = {{{config}}}"]


def reading_module(
    target: str, operands: Sequence[tf.Tensor], attributes: Mapping[str, Attribute]
) -> str:
    """The text of a module whose only result is the token. The operands' shapes must be known."""
    names = [f"%operand{index}" for index in range(len(operands))]
    types = [_type(operand.shape.as_list(), operand.dtype) for operand in operands]
    layouts = [_row_major(operand.shape.rank) for operand in operands]
    settings = [
        *_settings(attributes),
        f"result_layouts = [{layouts[0]}]",
        f"operand_layouts = [{', '.join(layouts)}]",
    ]
    parameters = ", ".join(map("{}: {}".format, names, types))
    return (
        f"module @roundel {{ func.func public @main({parameters}) -> {types[0]} {{\n"
        f"%token = stablehlo.custom_call @{target}({', '.join(names)}) "
        f"{{{', '.join(settings)}}} : ({', '.join(types)}) -> {types[0]}\n"
        f"return %token : {types[0]} }}}}"
    )


def module(
    target: str,
    operands: Sequence[tf.Tensor],
    attributes: Mapping[str, Attribute],
    rows: Rows,
    in_place: bool,
) -> str:
    """The module's text. Its function has one result for each operand, the token being first."""
    count = len(operands)
    shapes = [operand.shape.as_list() for operand in operands]
    names = [f"%operand{index}" for index in range(count)]
    types = [_type(shape, x.dtype) for shape, x in zip(shapes, operands, strict=True)]
    parameters = ", ".join(f"{name}: {type_}" for name, type_ in zip(names, types, strict=True))
    result_types = ", ".join(
        _type(rows.apply(shape), x.dtype) for shape, x in zip(shapes, operands, strict=True)
    )
    layouts = [_row_major(len(shape)) for shape in shapes]
    settings = [*_settings(attributes), f"result_layouts = [{', '.join(layouts)}]"]

    statements = []
    polymorphic = any(None in shape for shape in shapes)
    if polymorphic:
        for index, shape in enumerate(shapes):
            statements += _compute_shape(index, types[index], len(shape), rows)
            names.append(f"%shape{index}")
            types.append(f"tensor<{len(shape)}xi32>")
            layouts.append(_row_major(1))
        positions = list(range(count, 2 * count))
        settings.append(f"indices_of_shape_operands = dense<{positions}> : tensor<{count}xi64>")
    elif in_place:
        settings.append(f"output_operand_aliases = [{', '.join(map(_alias, range(1, count)))}]")
    settings.append(f"operand_layouts = [{', '.join(layouts)}]")
    statements += [
        f"%result:{count} = stablehlo.custom_call @{target}({', '.join(names)}) "
        f"{{{', '.join(settings)}}} : ({', '.join(types)}) -> ({result_types})",
        f"return {', '.join(f'%result#{index}' for index in range(count))} : {result_types}",
    ]
    return "\n".join(
        [
            "module @roundel attributes "
            f"{{jax.uses_shape_polymorphism = {str(polymorphic).lower()}}} {{",
            f"func.func public @main({parameters}) -> ({result_types}) {{",
            *statements,
            "}}",
        ]
    )
