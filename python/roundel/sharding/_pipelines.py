"""Reads and rebuilds the steps of a `tf.data` pipeline, for which TensorFlow has no public API.

Each step is an object that keeps its constructor's arguments under their names. Whatever departs
from that raises `CannotRebuildError`.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from roundel.sharding import _compat

structure = _compat.PIPELINES.get(_compat.STRUCTURE)
context = _compat.PIPELINES.get(_compat.CONTEXT)

_STORED_AS = {"dataset": "_input_dataset", "options": "_options_attr"}
#: Arguments that are not kept, and whose defaults do not change the elements.
_DISPENSABLE = {"use_legacy_function", "slack_period", "log_warning", "use_default_device"}


class CannotRebuildError(Exception):
    pass


def kind_of(step: Any) -> str:
    """Such as "Shuffle" or "ParallelMap"."""
    return type(step).__name__.strip("_").removesuffix("V2").removesuffix("Dataset")


def unwrapped(step: Any) -> Any:
    """Some classes only stand for a pipeline of other steps."""
    for name in ("_impl", "_mapped_dataset"):
        if isinstance(inner := getattr(step, name, None), tf.data.Dataset):
            return unwrapped(inner)
    return step


def inputs_of(step: Any) -> list[Any]:
    return [unwrapped(each) for each in step._inputs()]


def steps_of(last: Any) -> list[Any]:
    """Each step once, and after its inputs."""
    steps = {id(step): step for each in inputs_of(last) for step in steps_of(each)}
    return [*steps.values(), last]


def op_types_of(step: Any) -> Iterator[str]:
    """Those in the functions that it applies, and in the functions that they call."""
    for wrapper in step._functions():
        graph = wrapper.function.graph.as_graph_def()
        yield from (node.op for node in graph.node)
        yield from (node.op for function in graph.library.function for node in function.node_def)


def generator_of(step: Any) -> tuple[Callable[..., Any], Any] | None:
    """The Python code behind `from_generator`, and its arguments."""
    try:
        start = inspect.getclosurevars(step._map_func._func).nonlocals["get_iterator_id_fn"]
        known = inspect.getclosurevars(start).nonlocals
        return known["generator_state"]._generator, known["args"]
    except (AttributeError, KeyError, TypeError):
        return None


def _as_traced(wrapper: Any) -> Callable[..., Any]:
    """Tracing the Python function again would read its closure as that is now."""

    def call(*parts: Any) -> Any:
        element = parts if type(wrapper._input_structure) is tuple else parts[0]
        outputs = wrapper.function(*structure.to_tensor_list(wrapper._input_structure, element))
        return structure.from_compatible_tensor_list(
            wrapper.output_structure, tf.nest.flatten(outputs)
        )

    return tf.autograph.experimental.do_not_convert(call)  # type: ignore[no-any-return]


def rebuilt(step: Any, replace: Callable[[Any], Any], seeds: tuple[int, int] | None = None) -> Any:
    """The same step on `replace(input)` for each input, and with its elements in a fixed order."""

    def renewed(value: Any) -> Any:
        if isinstance(value, tf.data.Dataset):
            return replace(unwrapped(value))
        return _as_traced(value) if hasattr(value, "output_structure") else value

    arguments: dict[str, Any] = {}
    for name in list(inspect.signature(type(step).__init__).parameters)[1:]:
        stored = _STORED_AS.get(name, f"_{name}")
        if name in ("deterministic", "sloppy"):
            arguments[name] = name == "deterministic"
        elif name == "seed" and seeds is not None:
            arguments[name] = seeds[1]
        elif name == "rerandomize_each_iteration":
            arguments[name] = step._rerandomize
        elif name in ("datasets", "data_inputs"):
            arguments[name] = tf.nest.map_structure(renewed, getattr(step, stored))
        elif hasattr(step, stored):
            arguments[name] = renewed(getattr(step, stored))
        elif name not in _DISPENSABLE:
            raise CannotRebuildError(kind_of(step))
    # The first of a step's two seeds is the global one. `set_seed` would also reset other state.
    eager = context.context()
    global_seed = eager._seed
    eager._seed = global_seed if seeds is None else seeds[0]
    try:
        return type(step)(**arguments)
    except Exception as error:
        raise CannotRebuildError(kind_of(step)) from error
    finally:
        eager._seed = global_seed
