"""Keeps an optimizer with `op=Sum` from summing what the script has summed itself.

The script may have clipped or scaled the sum since, so no mark on a tensor would do. A gradient
counts as summed if it has the shape of something that was reduced since the last one, and is equal
on all ranks. Only gradients of such a shape cost anything.
"""

import threading
from collections.abc import Sequence
from typing import Any

from roundel._core import allreduce_watchers
from roundel.basics import Max, Sum
from roundel.keras._backend import backend

#: Unlike processors may clip a sum to different last bits.
_TOLERANCE = 1e-6


class _Unwatched(threading.local):
    """A context for the allreduces that Roundel makes itself."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


unwatched = _Unwatched()


class SumGuard:
    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer
        self._shapes: set[tuple[int, ...]] = set()
        #: Ranks trace a step at different times, so what happened outside a trace must not count.
        self._trace: object = None
        allreduce_watchers.watch(self)

    def _enter_current_trace(self) -> None:
        if (trace := backend.current_trace()) != self._trace:
            self._trace, self._shapes = trace, set()

    def note(self, tensors: list[Any]) -> None:
        if not unwatched.depth:
            self._enter_current_trace()
            self._shapes.update(map(backend.shape_of, tensors))

    def adjust(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Scales gradients so that the reducer makes one sum over the ranks of each."""
        self._enter_current_trace()
        shapes, self._shapes = self._shapes, set()
        results = list(gradients)
        members = self._reducer.member_count()
        #: By index, whether the reducer will average it.
        doubtful = {}
        for index, is_local in enumerate(self._reducer.which_are_local(variables)):
            gradient, variable = results[index], variables[index]
            if gradient is None or is_local or members == 1:
                continue
            is_tapes = backend.is_taken_as_reduced(gradient, variable)
            if is_tapes is False and not backend.is_kept_apart(variable, self._reducer.process_set):
                doubtful[index] = True
            elif is_tapes is None and tuple(variable.shape) in shapes:
                doubtful[index] = False
        if not doubtful:
            return results

        with unwatched:
            active, are_equal = self._compare([backend.dense(results[i]) for i in doubtful])
        for (index, is_averaged), is_equal in zip(doubtful.items(), are_equal, strict=True):
            factor = (is_equal / active + (1 - is_equal)) * (members if is_averaged else 1)
            results[index] = backend.scaled(results[index], factor)
        return results

    def _compare(self, gradients: list[Any]) -> tuple[Any, list[Any]]:
        """The number of ranks that have not joined, and for each gradient 1 if theirs are equal."""

        def reduce(tensors: list[Any], op: int) -> Any:
            process_set = self._reducer.process_set
            return backend.collectives.grouped_allreduce(tensors, op=op, process_set=process_set)

        extremes = reduce([*gradients, *(-each for each in gradients)], Max)
        pairs = zip(extremes[: len(gradients)], extremes[len(gradients) :], strict=True)
        flags = [backend.all_true(high + low <= _TOLERANCE * abs(high)) for high, low in pairs]
        are_equal = [backend.cast(each, "float32") for each in flags]
        return reduce([are_equal[0] * 0 + 1], Sum)[0], are_equal
