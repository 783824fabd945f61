"""Puts code in front of a public function of PyTorch that offers no hook."""

import inspect
import types
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def divert(function: Function, replace: Callable[[Function], Function]) -> None:
    """Gives the function other code, since a script may have imported it by name already.

    `replace` gets the original, and returns what is to run in its place. A function that another
    library has replaced with a closure is left as it is.
    """
    inner = inspect.unwrap(function)
    if not isinstance(inner, types.FunctionType) or inner.__closure__:
        return
    original = types.FunctionType(inner.__code__, inner.__globals__, None, inner.__defaults__)
    original.__kwdefaults__ = inner.__kwdefaults__
    vars(original)["__signature__"] = vars(inner)["__signature__"] = inspect.signature(inner)

    def entry(*args: Any, _roundel: Any = None, **kwargs: Any) -> Any:
        return _roundel(*args, **kwargs)

    inner.__code__, inner.__defaults__ = entry.__code__, None
    inner.__kwdefaults__ = {"_roundel": replace(original)}
