"""Sums this rank's gradients between updates."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from roundel.keras._backend import backend


class Accumulator:
    def __init__(self, passes_per_step: int, average: bool) -> None:
        self.passes_per_step = passes_per_step
        self._divisor = passes_per_step if average else 1
        self.passes = backend.new_zeros((), "int32")
        self._sums: dict[int, Any] = {}
        self._used: set[int] = set()

    @property
    def variables(self) -> list[Any]:
        return [self.passes, *self._sums.values()]

    def _sum_for(self, variable: Any) -> Any:
        if id(variable) not in self._sums:
            self._sums[id(variable)] = backend.new_zeros(variable.shape, variable.dtype)
        return self._sums[id(variable)]

    def add(self, gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
        """Returns whether an update is due, as a tensor."""
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None:
                self._sum_for(variable).assign_add(backend.dense(gradient))
                self._used.add(id(variable))
        self.passes.assign_add(1)
        return self.passes >= self.passes_per_step

    def take(self, variables: Sequence[Any]) -> list[Any]:
        sums = [self._sums[id(each)] if id(each) in self._used else None for each in variables]
        gradients = [None if total is None else total / self._divisor for total in sums]
        for total in sums:
            if total is not None:
                total.assign(backend.zeros_like(total))
        self.passes.assign(0)
        if backend.is_eager():
            self._used.difference_update(map(id, variables))
        return gradients

    def add_to(self, optimizer: Any) -> None:
        """Lists the sums among a Keras 3 optimizer's variables, from when it is built. They are the
        only state that `stateless_apply`, and so `fit` on JAX, carries from step to step."""

        def add_variables() -> None:
            for variable in optimizer._trainable_variables:
                self._sum_for(variable)
            optimizer._variables.extend(self.variables)

        def build(*args: Any, **kwargs: Any) -> None:
            type(optimizer).build(optimizer, *args, **kwargs)
            del vars(optimizer)["build"]
            add_variables()

        if optimizer.built:
            add_variables()
        else:
            vars(optimizer)["build"] = build

    def remove_from(self, optimizer: Any) -> None:
        """Undoes `add_to`."""
        own = set(map(id, self.variables))
        optimizer._variables[:] = [each for each in optimizer._variables if id(each) not in own]
        for method in ("build", "save_own_variables", "load_own_variables"):
            vars(optimizer).pop(method, None)

    def keep_out_of_files(self, optimizer: Any, host: Any) -> None:
        """Makes an optimizer save and load what a plain one does. The sums are listed in `host`."""

        def without_sums(method: str, store: Any) -> None:
            with self._hidden(host):
                getattr(type(optimizer), method)(optimizer, store)

        for method in ("save_own_variables", "load_own_variables"):
            vars(optimizer)[method] = functools.partial(without_sums, method)

    @contextlib.contextmanager
    def _hidden(self, host: Any) -> Iterator[None]:
        listed, own = host._variables[:], set(map(id, self.variables))
        host._variables[:] = [each for each in listed if id(each) not in own]
        try:
            yield
        finally:
            host._variables[:] = listed
