"""What the methods of a wrapped optimizer ask of its reduction, in either Keras."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Steps(Protocol):
    def leaving_it_to_apply(self) -> AbstractContextManager[None]: ...

    def on_computed(self, gradients: Sequence[Any], variables: Sequence[Any], /) -> list[Any]: ...

    def step(
        self,
        optimizer: Any,
        gradients: Sequence[Any],
        variables: list[Any],
        apply: Callable[..., Any],
        /,
    ) -> Any: ...

    def stateless_step(
        self,
        optimizer: Any,
        state: Sequence[Any],
        gradients: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[..., Any],
        /,
    ) -> Any: ...
