"""What the driver can ask of a rank."""

from __future__ import annotations

import ctypes
import gc
from importlib import import_module
from typing import Any

from workloads import footprint, libraries
from workloads.workload import Workload


class Commands:
    def __init__(self, module: str, rank: int, size: int, folder: str) -> None:
        self.library = libraries.load(module, rank, size, folder)
        self._workloads: dict[str, Workload] = {}

    def init(self) -> None:
        self.library.init()

    def prepare(self, label: str, builder: str, options: dict[str, Any]) -> int:
        """Builds a workload with `builder`, a "module.function" of this package."""
        module, function = builder.split(".")
        build = getattr(import_module(f"workloads.{module}"), function)
        self._workloads[label] = build(self.library, **options)
        return self._workloads[label].payload_bytes

    def block(self, label: str, calls: int, untimed: int) -> float:
        """Seconds a call, after untimed ones that win the caches back from the last contender."""
        workload, barrier = self._workloads[label], self.library.barrier
        with workload.setting():
            workload.seconds(untimed, barrier)
            seconds = workload.seconds(calls, barrier)
            barrier()  # A reply wakes the driver, which would take a core from a rank still timing.
        return seconds / calls

    def fingerprint(self, label: str) -> str:
        return self._workloads[label].fingerprint()

    def state_bytes(self, label: str) -> int:
        return self._workloads[label].state_bytes

    def release(self) -> None:
        """Frees the workloads and their pages, so that the next case does not inherit huge ones."""
        self._workloads.clear()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)

    def idle_share(self, seconds: float, waiting: bool) -> float:
        return footprint.idle_share(self.library, seconds, waiting)

    def extra_memory(self, nbytes: int) -> int:
        return footprint.extra_memory(self.library, nbytes)
