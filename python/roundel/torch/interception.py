"""Lets an observer see what a script does with a tensor, such as a gradient.

A tensor's version misses writes through `.data`, and tells of others only once it is too late. So
an observed tensor takes a subclass of its class for a while. Autograd's own accumulation does not
go through Python, and so neither shows nor slows down.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel.torch import _compat
from roundel.torch.nested import tensors_in
from roundel.torch.uncompiled import uncompiled

_OBSERVER = "_roundel_observer"
_ALIASES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_QUERIES = frozenset(
    {
        *("dim", "ndimension", "size", "numel", "nelement", "stride", "element_size", "sparse_dim"),
        *("get_device", "is_complex", "is_conj", "is_contiguous", "is_floating_point", "__len__"),
        *("detach_", "requires_grad_", "__hash__", "empty_like", "zeros_like", "ones_like"),
    }
)
_AUGMENTED = frozenset({"iadd", "isub", "imul", "idiv", "itruediv", "ipow", "setitem"})

#: Within this context, observers see nothing.
unobserved = _compat.OPTIMIZER.get("torch._C:DisableTorchFunctionSubclass")
#: Not so there, nor in the backward pass of a loss that is a subclass of Tensor.
can_observe = _compat.OPTIMIZER.get("torch._C:_is_torch_function_enabled")
_use_count = _compat.OVERLAP.get("torch._C:_storage_Use_Count")


class Use(NamedTuple):
    #: The operation's name, without underscores or a prefix for lists. Assigning `.data` is "copy".
    operation: str
    #: The observed tensors among its arguments.
    operands: list[Tensor]
    #: The tensors that it overwrites, observed or not.
    targets: list[Tensor]
    #: All the tensors that it is given.
    arguments: list[Tensor]


class Observer:
    def __init__(self) -> None:
        self.is_active = True
        self._tensors: list[Tensor] = []

    def observe(self, tensors: Iterable[Tensor | None]) -> None:
        """A tensor has one observer, the latest."""
        for tensor in tensors:
            if tensor is not None:
                self._tensors.append(tensor)
                attach(tensor, self)

    def end(self) -> None:
        """Views and other results get their class back when they are next used."""
        self.is_active = False
        tensors, self._tensors = self._tensors, []
        for tensor in tensors:
            if tensor.__dict__.get(_OBSERVER) is self:
                release(tensor)

    def notice(self, use: Use) -> bool:
        """Runs before the operation. Returns whether to observe its results too."""
        raise NotImplementedError

    def inherit(self, result: Tensor) -> None:
        attach(result, self)


def release(tensor: Tensor) -> None:
    if tensor.__dict__.pop(_OBSERVER, None) is not None:
        tensor.__class__ = type(tensor).__base__


def is_observed_by(tensor: Tensor, observer: Observer) -> bool:
    return _observer_of(tensor) is observer


def memory_of(tensor: Tensor) -> int:
    """A number that a tensor has in common with its views."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)


def has_aliases(tensor: Tensor) -> bool:
    """Whether it can be written through another tensor, which no observer would see."""
    storage = tensor.untyped_storage()
    return bool(_use_count(storage._cdata) > 2)  # The tensor and `storage`.


def _observer_of(tensor: Tensor) -> Observer | None:
    observer: Observer | None = tensor.__dict__.get(_OBSERVER)
    return observer


def attach(tensor: Tensor, observer: Observer) -> None:
    """Unlike `Observer.observe`, it does not keep the tensor alive."""
    attributes = tensor.__dict__
    if _OBSERVER not in attributes:
        kind: type = type(tensor)
        tensor.__class__ = _observed_kind(kind)
    attributes[_OBSERVER] = observer


@functools.cache
def _observed_kind(kind: type) -> type:
    def dispatch(_: type, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        is_attribute, is_assignment = name in ("__get__", "__set__"), name == "__set__"
        if is_attribute:
            name = function.__self__.__name__
        if name in _QUERIES or (is_attribute and name not in _ALIASES):
            with unobserved():
                return function(*args, **kwargs or {})
        name = "copy_" if is_assignment else name
        return _run(name, function, args, kwargs or {})

    members = {"__slots__": (), "__torch_function__": classmethod(uncompiled(dispatch))}
    return type(kind.__name__, (kind,), members)


def _run(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    operation = name.removeprefix(_compat.FOREACH).strip("_")
    in_place = operation in _AUGMENTED if name.endswith("__") else name.endswith("_")
    targets = tensors_in(args[:1] if in_place else kwargs.get("out"))
    given = tensors_in(args, *kwargs.values())
    operands: dict[Observer, list[Tensor]] = {}
    for tensor in given:
        if observer := _observer_of(tensor):
            operands.setdefault(observer, []).append(tensor)
    for tensor in given:
        release(tensor)
    try:
        heirs = [
            observer
            for observer, own in operands.items()
            if observer.is_active and observer.notice(Use(operation, own, targets, given))
        ]
        result = function(*args, **kwargs)
    finally:
        for observer, own in operands.items():
            for tensor in own if observer.is_active else ():
                attach(tensor, observer)
    if heirs:
        for tensor in tensors_in(result):
            if not any(tensor is each for each in given):
                heirs[0].inherit(tensor)
    return result
