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
    hidden: Callable[Arguments, Result] | None = None

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal hidden
        if hidden is None:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **kwargs)
            hidden = torch.compiler.disable(function)
        return hidden(*args, **kwargs)

    return wrapper
