"""A training step with the timeline running, and without."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from workloads.workload import Workload


def step(library: Any, framework: str, model: str, traced: bool) -> Workload:
    @contextlib.contextmanager
    def tracing() -> Iterator[None]:
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            library.hvd.start_timeline(file.name)
            yield
            library.hvd.stop_timeline()

    build = import_module(f"workloads.{framework}_training").step
    workload: Workload = build(library, model, together=True)
    if traced:
        workload.setting = tracing
    return workload
