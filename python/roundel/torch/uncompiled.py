"""Keeps torch.compile out of code that communicates."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `torch.compiler.disable`, but does not load the compiler, which takes seconds."""
    # Not a nonlocal variable: the compiler loses an assignment to one at a break in its graph.
    hidden: list[Callable[Arguments, Result]] = []

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not hidden:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **kwargs)
            hidden.append(torch.compiler.disable(function))
        return hidden[0](*args, **kwargs)

    return wrapper
