"""Issues the library's ops, so that each meets its counterpart on the other ranks.

TensorFlow runs a graph's ops in any order that their inputs allow, but keeps program order among
ops that write to the same resource, also across nested functions, conditionals and loops. So each
op takes a resource as a token, and there is one token for each name. Ops of one name, and all
unnamed ops, then run in program order, which is how the engine pairs them, while differently named
ops do not wait for each other. Nothing depends on what a rank has traced before.

TensorFlow keeps no such order in TF1 graphs, or in the backward graph of a `tf.function` called
under an eager tape, and a SavedModel cannot hold the tokens. There ops pair by their node's name.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

from roundel.basics import ProcessSet, size
from roundel.errors import UsageError
from roundel.process_sets import is_registered
from roundel.tensorflow import _compiled, _devices, _library
from roundel.tensorflow._compat import GRAPHS, CondGradFuncGraph, ResourceVariable, in_save_context

_Function = TypeVar("_Function", bound=Callable[..., Any])


def no_autograph(function: _Function) -> _Function:
    """Spares `tf.function` the rewriting of code that never branches on a tensor."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


class UnknownProcessSetError(tf.errors.InvalidArgumentError, UsageError):  # type: ignore[misc]
    """A ValueError, and also what an op raises if its set was removed after it was traced."""


def _require_process_set(process_set_id: int | None, description: object) -> None:
    """The global set passes before `init` too, so that a function can be traced by then."""
    if process_set_id != 0 and not is_registered(process_set_id):
        message = f"{description} is not registered: pass it to add_process_set first"
        raise UnknownProcessSetError(None, None, message)


@dataclass(frozen=True)
class Address:
    """What an operation is paired by. An empty name means call order."""

    process_set: int
    name: str = ""
    #: The name holds even in a graph whose ops pair by node.
    exact: bool = False
    #: Set for gradients: the backward graph of a loop or conditional can capture no variable.
    token: tf.Tensor | None = field(default=None, compare=False)
    #: The members, which decide the shapes of compiled results.
    ranks: Sequence[int] = field(default=(), compare=False)
    #: Ends the error message if the ranks' calls do not fit together.
    advice: str = field(default="", compare=False)

    @classmethod
    def of(
        cls, process_set: ProcessSet, name: str | None = None, ignore_name_scope: bool = False
    ) -> "Address":
        _require_process_set(process_set.process_set_id, process_set)
        # A copy may carry a number that another set has now.
        number = 0 if process_set.process_set_id == 0 else process_set.group.id
        if not name:
            return cls(number, ranks=process_set.ranks)
        scope = "" if ignore_name_scope else tf.get_current_name_scope()
        full_name = f"{scope}/{name}" if scope else name
        return cls(number, full_name, ignore_name_scope, ranks=process_set.ranks)

    @classmethod
    def of_op(cls, op: tf.Operation) -> "Address":
        name = tf.get_static_value(op.inputs[-2]).tobytes().decode()
        token = None if op.get_attr("pair_by_node") else op.inputs[-1]
        is_in_graph = tf.inside_function() and not in_save_context()
        if (
            token is not None
            and is_in_graph
            and getattr(op, "graph", None) is not tf.compat.v1.get_default_graph()
        ):
            _order_backward_graph(cls(op.get_attr("process_set"), name))
        return cls(op.get_attr("process_set"), name, token=token)

    def part(self, suffix: str) -> "Address":
        """The address of another operation that belongs to this one."""
        return replace(self, name=f"{self.name}.{suffix}") if self.name else self


@functools.cache
def _token(process_set: int, name: str) -> tf.Variable:
    # tf.Variable would ask tf.function, which allows new variables in a first trace only.
    # It is a float, because a variable of int32 cannot lie on a GPU.
    with tf.init_scope(), _devices.at_home():
        return ResourceVariable(0.0, trainable=False, name="roundel_token")


def _shared_token() -> tf.Tensor:
    """Orders the ops that hold their thread, which must all wait for their turn."""
    return _token(0, "").handle


def _ordering_token(address: Address) -> tf.Tensor:
    if address.token is not None:
        return address.token
    if not _library.has_async_kernels:
        return _shared_token()
    return _token(address.process_set, address.name).handle


def _key(name: str) -> tf.Tensor:
    # An input and not an attribute, because eager mode keeps a kernel for each attribute value.
    with _devices.on_host():
        return tf.constant(np.frombuffer(name.encode(), np.uint8))


_eager_key = functools.lru_cache(maxsize=1024)(_key)


def _unordered_token() -> tf.Tensor:
    return tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name="roundel_token")


def _open_graphs() -> list[tf.Graph]:
    """From the function being built to the innermost of its branches and loop bodies."""
    GRAPHS.require()
    graphs = [tf.compat.v1.get_default_graph()]
    while getattr(graphs[0], "is_control_flow_graph", False):
        graphs.insert(0, graphs[0].outer_graph)
    return graphs


def _order_backward_graph(address: Address) -> None:
    """The gradient of a loop or nested `tf.function` gets the token as an output of the forward op,
    in which the graph around it sees no resource that it knows. So it also writes to the token."""
    function, *inner_graphs = _open_graphs()
    token = of_forward = function.capture(_ordering_token(address))
    for graph in inner_graphs:  # A backward graph captures only from the one right around it.
        forward: Any = getattr(graph, "_forward_graph", None)
        is_branch = isinstance(graph, CondGradFuncGraph)
        if is_branch and forward.outer_graph is of_forward.graph:
            # A branch has the token through its forward graph, and must not get it twice.
            token = of_forward = forward.capture(of_forward)
        token = graph.capture(token)
    with _devices.at_home():
        tf.raw_ops.AssignVariableOp(resource=token, value=0.0)


def _graph_keeps_program_order() -> bool:
    return (
        _open_graphs()[0].experimental_acd_manager is not None
        and tf.compat.v1.executing_eagerly_outside_functions()
        and not in_save_context()
    )


def local_site(what: str) -> _compiled.Site:
    """For a compiled call that involves no other rank, and so needs no job."""
    if in_save_context() or not tf.compat.v1.executing_eagerly_outside_functions():
        raise _compiled.refusal(what, "a SavedModel or TF1 graph cannot hold its token")
    return _compiled.Site(0, [], "", "", [tf.convert_to_tensor(_shared_token())])


def _site(collective: str, address: Address) -> _compiled.Site:
    tokens = list(local_site(collective).tokens)
    size()  # The members are unknown before init.
    # The second token keeps the call in order with uncompiled ops of its name.
    if (address.process_set, address.name) != (0, ""):
        tokens.append(tf.convert_to_tensor(_token(address.process_set, address.name).handle))
    return _compiled.Site(
        address.process_set, list(address.ranks), address.name, address.advice, tokens
    )


def for_whole_models() -> Any:
    """A scope for a collective on all of a model's variables, whose copies may not fit a GPU."""
    uses_gpu = _devices.is_home_on_gpu() and not _compiled.is_compiling()
    return _devices.on_host() if uses_gpu else contextlib.nullcontext()


def issue(collective: str, address: Address, *inputs: Any, **attrs: Any) -> Any:
    """Runs a collective, or adds it to the graph being built."""
    if _compiled.is_compiling():
        return _compiled.issue(collective, _site(collective, address), *inputs, **attrs)

    attrs.update(process_set=address.process_set, advice=address.advice)
    is_eager = tf.executing_eagerly()
    # A SavedModel or TF1 graph may run where there are other devices, so it keeps to the CPU.
    has_token = is_eager or _graph_keeps_program_order()
    words = ["roundel", collective]
    if has_token and inputs and _devices.is_gpu_wanted():
        words.append("on_gpu")
    if is_eager or not _library.has_async_kernels:
        words.append("blocking")
    op = getattr(_library.wrappers, "_".join(words))
    if is_eager:
        with _devices.at_home():
            return op(
                *inputs, _eager_key(address.name), _shared_token(), pair_by_node=False, **attrs
            )

    node = f"Roundel{collective.title()}"
    if address.name:
        node += "_" + re.sub(r"\W", "_", address.name, flags=re.ASCII)
    with _devices.at_home() if has_token else _devices.on_host():
        token = _ordering_token(address) if has_token else _unordered_token()
        pair_by_node = not has_token and not address.exact
        return op(*inputs, _key(address.name), token, pair_by_node=pair_by_node, name=node, **attrs)


def _query(op: Callable[..., tf.Tensor], **attrs: Any) -> tf.Tensor:
    if not _compiled.is_compiling():
        with _devices.on_host():
            return op(**attrs)
    with tf.init_scope(), _devices.on_host():
        value = int(op(**attrs))
    return tf.constant(value, tf.int32, name=attrs["name"] or "Const")


def member_op(process_set_id: int) -> tf.Tensor:
    """This rank's place in a process set."""
    return _query(_library.wrappers.roundel_rank, process_set=process_set_id, name=None)


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """The number of ranks in a process set, as an int32 scalar read when the op runs."""
    if tf.executing_eagerly():
        _require_process_set(process_set_id, f"the process set {process_set_id}")
    return _query(_library.wrappers.roundel_size, process_set=process_set_id, name=name)


def rank_op(name: str | None = None) -> tf.Tensor:
    """`rank()` as an int32 scalar read when the op runs."""
    return _query(_library.wrappers.roundel_rank, name=name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    """`local_size()` as an int32 scalar read when the op runs."""
    return _query(_library.wrappers.roundel_local_size, name=name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    """`local_rank()` as an int32 scalar read when the op runs."""
    return _query(_library.wrappers.roundel_local_rank, name=name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 if this rank is in the process set, 0 if not, -1 before `init`, -3 for an unknown set."""
    return _query(_library.wrappers.roundel_included, process_set=process_set_id, name=name)
