"""Collectives in functions with `jit_compile=True`, and their gradients.

XLA cannot compile the library's ops, so here a collective is a custom call. Those block, and XLA
orders them by their data alone. Each therefore reads a token from a variable and writes one back:
XLA turns that into a chain of data, in program order, through calls, conditionals and loops.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from roundel._core import xla
from roundel.basics import Average, Sum, rank
from roundel.tensorflow import _devices
from roundel.tensorflow._compat import xla_call_module
from roundel.tensorflow._stablehlo import Attribute, Rows, module, reading_module

_CALLING_CONVENTION = 9
_Tensors = list[tf.Tensor]


@functools.cache
def _obstacle() -> str | None:
    """Registers the custom calls with TensorFlow's XLA, or says why that cannot be done."""
    try:
        library = ctypes.CDLL(str(Path(tf.__file__).parent / "libtensorflow_cc.so.2"))
        get_api = library["_ZN3xla3ffi12GetXlaFfiApiEv"]  # xla::ffi::GetXlaFfiApi()
    except (OSError, AttributeError):
        return "its XLA offers no foreign function interface"
    get_api.restype = ctypes.c_void_p
    try:
        xla.register(get_api())
    except RuntimeError as error:
        return str(error)
    return None


def xla_supported() -> bool:
    """Whether collectives can be part of a function with `jit_compile=True`.

    Not on an old TensorFlow, nor with an accelerator other than one CUDA GPU.
    """
    has_platform = not (_devices.has_accelerator() and _devices.why_not_on_gpu())
    return has_platform and _obstacle() is None


def is_compiling() -> bool:
    """Whether ops are being added to a function that XLA will compile."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def refusal(what: str, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"{what} cannot be compiled: {reason}. "
        "Call it outside the function that has jit_compile=True"
    )


@dataclass(frozen=True)
class Site:
    """Where in the job, and where in the program's order, a compiled collective takes place."""

    process_set: int
    ranks: Sequence[int]
    name: str
    advice: str
    #: Handles of the variables that order the call; the first carries the chain. They belong to
    #: the forward graph, because that of a loop's or conditional's gradient can capture no other.
    tokens: Sequence[tf.Tensor]

    def for_gradient(self) -> "Site":
        return replace(self, name=f"{self.name}.gradient") if self.name else self


def _call(
    target: str,
    site: Site,
    tensors: _Tensors,
    attributes: dict[str, Attribute],
    rows: Rows | None = None,
) -> _Tensors:
    """Results without `rows` have their operands' shapes, and their memory too if it is free."""
    attributes = {"name": site.name, "process_set": site.process_set, **attributes}
    if site.advice:
        attributes["advice"] = site.advice
    in_place = rows is None
    if not in_place:
        attributes["ranks"] = site.ranks  # The shapes are right for these members only.
    rows = rows or Rows()
    return _chain(
        target,
        site,
        tensors,
        lambda operands: module(f"roundel_{target}", operands, attributes, rows, in_place),
        [(rows.apply(tensor.shape.as_list()), tensor.dtype) for tensor in tensors],
    )


def show(target: str, site: Site, tensors: _Tensors, attributes: dict[str, Attribute]) -> None:
    """Adds a custom call that only reads its tensors, whose shapes must be known."""
    _chain(
        target,
        site,
        tensors,
        lambda operands: reading_module(f"roundel_{target}", operands, attributes),
        [],
    )


def call_host(site: Site, function: Callable[[xla.ReadOperand], None], tensors: _Tensors) -> None:
    """Has the compiled function call `function` here, and fail if that raises."""
    if obstacle := _obstacle():
        raise refusal(f"with TensorFlow {tf.__version__}, an embedding layer", obstacle)
    show("call_host", site, tensors, {"function": xla.number_host_function(function)})


def _chain(
    target: str,
    site: Site,
    tensors: _Tensors,
    write_module: Callable[[_Tensors], str],
    results: list[tuple[list[int | None], tf.DType]],
) -> _Tensors:
    """Calls a module that takes and returns the token first, after the site's earlier calls."""
    handles = [tf.convert_to_tensor(token) for token in site.tokens]
    # TensorFlow adds this dependency itself, except in the backward graph for an eager tape.
    latest_use = sorted(handles[0].consumers(), key=lambda op: op._id)[-1:]
    with tf.control_dependencies(latest_use):
        operands = [tf.raw_ops.ReadVariableOp(resource=handles[0], dtype=tf.float32), *tensors]
    operands[0].set_shape([])
    token, *outputs = xla_call_module(
        operands,
        version=_CALLING_CONVENTION,
        module=write_module(operands),
        Sout=[[], *(shape for shape, _ in results)],
        Tout=[tf.float32, *(dtype for _, dtype in results)],
        platforms=["CUDA" if _devices.is_home_on_gpu() else "CPU"],
        name=f"Roundel{target.title().replace('_', '')}",
    )
    for handle in handles:
        tf.raw_ops.AssignVariableOp(resource=handle, value=token)
    return list(outputs)


def gradient_like(output: tf.Tensor, gradient: Any) -> tf.Tensor:
    """Dense and of the output's type. A tape hands on `output_gradients` of any float type."""
    if gradient is None:
        return tf.zeros_like(output)
    return tf.cast(tf.convert_to_tensor(gradient), output.dtype)


def _differentiable(
    forward: Callable[[_Tensors], _Tensors],
    backward: Callable[[_Tensors, _Tensors], _Tensors],
    tensors: _Tensors,
) -> _Tensors:
    """`backward` takes the floating inputs, and the gradients of their outputs."""
    floating = [index for index, tensor in enumerate(tensors) if tensor.dtype.is_floating]
    if not floating:
        return forward(tensors)

    def run(*inputs: tf.Tensor) -> tuple[_Tensors, Callable[..., Any]]:
        outputs = forward(list(inputs))

        def gradient(*grads: Any) -> list[tf.Tensor | None]:
            dense = [gradient_like(outputs[i], grads[i]) for i in floating]
            for grad, index in zip(dense, floating, strict=True):
                grad.set_shape(outputs[index].shape)
            results = dict(
                zip(floating, backward([inputs[i] for i in floating], dense), strict=True)
            )
            return [results.get(index) for index in range(len(inputs))]

        return outputs, gradient

    return list(tf.custom_gradient(run)(*tensors))


def _reduction(
    reduce_op: int, prescale: float = 1.0, postscale: float = 1.0, compression: int = 0
) -> dict[str, Attribute]:
    # The ops hold their factors as float32, and a peer that runs one must find ours equal.
    factors = {"prescale": float(np.float32(prescale)), "postscale": float(np.float32(postscale))}
    return {"op": int(reduce_op), "compression": int(compression), **factors}


def _allreduce(site: Site, tensors: _Tensors, **options: Any) -> _Tensors:
    return _differentiable(
        lambda inputs: _call("allreduce", site, inputs, _reduction(**options)),
        lambda _, grads: _allreduce(site.for_gradient(), grads, **options),
        tensors,
    )


def _broadcast(site: Site, tensors: _Tensors, root_rank: int) -> _Tensors:
    def backward(_: _Tensors, grads: _Tensors) -> _Tensors:
        attributes = {**_reduction(Average), "root": int(root_rank)}
        return _call("reduce", site.for_gradient(), grads, attributes)

    return _differentiable(
        lambda inputs: _call("broadcast", site, inputs, {"root": int(root_rank)}), backward, tensors
    )


def _allgather(site: Site, tensors: _Tensors, skip_joined: bool) -> _Tensors:
    del skip_joined  # The results' shapes are fixed, so no rank can be left out.
    return _differentiable(
        lambda inputs: _call("allgather", site, inputs, {}, Rows(times=len(site.ranks))),
        lambda _, grads: _reducescatter(site.for_gradient(), grads, reduce_op=Average),
        tensors,
    )


def _alltoall(site: Site, tensors: _Tensors) -> _Tensors:
    return _differentiable(
        lambda inputs: _call("alltoall", site, inputs, {}, Rows()),
        lambda _, grads: _alltoall(site.for_gradient(), grads),
        tensors,
    )


def _reducescatter(site: Site, tensors: _Tensors, **options: Any) -> _Tensors:
    attributes = _reduction(**options)
    members = len(site.ranks)
    higher_members = sum(member > rank() for member in site.ranks)
    own_share = Rows(plus=higher_members, over=members)

    def backward(inputs: _Tensors, grads: _Tensors) -> _Tensors:
        factor = options.get("prescale", 1.0) * options.get("postscale", 1.0)
        factor *= members if options["reduce_op"] == Sum else 1
        # Shares differ by up to a row. They travel padded, because their lengths may not be known.
        totals = [tf.shape(tensor)[0] for tensor in inputs]
        padded = []
        for grad, total in zip(grads, totals, strict=True):
            missing = (total + members - 1) // members - tf.shape(grad)[0]
            padded.append(tf.pad(grad * factor, [[0, missing]] + [[0, 0]] * (grad.shape.rank - 1)))
            padded[-1].set_shape([None, *grad.shape[1:]])
        results = []
        gathered = _allgather(site.for_gradient(), padded, skip_joined=False)
        for tensor, rows, total in zip(inputs, gathered, totals, strict=True):
            longest = (total + members - 1) // members
            shares = [
                rows[member * longest :][: (total + members - 1 - member) // members]
                for member in range(members)
            ]
            results.append(tf.concat(shares, axis=0))
            results[-1].set_shape(tensor.shape)
        return results

    return _differentiable(
        lambda inputs: _call("reducescatter", site, inputs, attributes, own_share),
        backward,
        tensors,
    )


_COLLECTIVES: dict[str, Callable[..., _Tensors]] = {
    "allgather": _allgather,
    "allreduce": _allreduce,
    "alltoall": _alltoall,
    "broadcast": _broadcast,
    "reducescatter": _reducescatter,
}


def issue(collective: str, site: Site, tensors: _Tensors, **options: Any) -> _Tensors:
    """Adds a collective to the function being traced. `options` are the attributes of its op."""
    if obstacle := _obstacle():
        raise refusal(f"with TensorFlow {tf.__version__}, {collective}", obstacle)
    if any(tensor.shape.rank is None for tensor in tensors):
        raise ValueError(
            f"a compiled {collective} must know how many axes its tensors have: use tf.ensure_shape"
        )
    return _COLLECTIVES[collective](site, tensors, **options)
