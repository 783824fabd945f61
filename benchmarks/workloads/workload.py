"""What can be timed, and how one rank times it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import repeat
from time import perf_counter

Call = Callable[[], object]


@dataclass
class Workload:
    call: Call
    payload_bytes: int
    # A sum in place grows with each call. `refill` restores the input, good for `lifetime` calls.
    refill: Call = lambda: None
    lifetime: int = sys.maxsize
    # A digest of a model's weights.
    fingerprint: Callable[[], str] = str
    # What an optimizer keeps on this rank.
    state_bytes: int = 0
    # Surrounds each block, and is not timed.
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    _calls_left: int = 0

    def seconds(self, calls: int, barrier: Call) -> float:
        """The time that so many calls take, without the refills."""
        call = self.call
        total = 0.0
        while calls:
            if self._calls_left < min(calls, self.lifetime):
                self.refill()
                self._calls_left = self.lifetime
            burst = min(calls, self._calls_left)
            barrier()
            start = perf_counter()
            for _ in repeat(None, burst):
                call()
            total += perf_counter() - start
            calls -= burst
            self._calls_left -= burst
        return total
