"""What a run tells: log lines in absl's format, the throughput, and TensorBoard's events."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import absl.logging
import tensorflow as tf

from roundel.recipes.files import writing
from roundel.recipes.ranks import on_all

log = logging.getLogger("roundel.resnet")
log.setLevel(logging.INFO)
log.propagate = False
log.addHandler(logging.StreamHandler())
log.handlers[-1].setFormatter(absl.logging.PythonFormatter())


class TimeHistory:
    """This rank's throughput. The clock runs only between `start` and `stop`, so validation and
    checkpoints do not count. Steps count from 0 in each run."""

    def __init__(
        self, batch: int, log_steps: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._batch = batch
        self._log_steps = log_steps
        self._clock = clock
        self._started = self._seconds = self._logged_seconds = 0.0
        self.steps = 0
        self.timestamps = [self._timestamp()]

    def _timestamp(self) -> str:
        return f"BatchTimestamp<batch_index: {self.steps}, timestamp: {time.time()}>"

    def start(self) -> None:
        self._started = self._clock()

    def stop(self) -> None:
        self._seconds += self._clock() - self._started

    def count_step(self) -> bool:
        """Returns whether a line is due."""
        self.steps += 1
        return self.steps % self._log_steps == 0

    def line(self) -> str:
        elapsed = self._seconds + self._clock() - self._started
        seconds, self._logged_seconds = elapsed - self._logged_seconds, elapsed
        self.timestamps.append(self._timestamp())
        rate = self._log_steps * self._batch / seconds
        return (
            f"TimeHistory: {seconds:.2f} seconds, {rate:.2f} examples/second "
            f"between steps {self.steps - self._log_steps} and {self.steps}"
        )

    @property
    def examples_per_second(self) -> float:
        return self.steps * self._batch / self._seconds if self.steps else 0.0


class Board:
    """Writes the runs `train` and `validation`, or nothing if there is no folder."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._writers: dict[Path, Any] = {}

    def write(self, run: str, step: int, values: Mapping[str, Any]) -> None:
        """All ranks call this together. Numbers become curves, and arrays histograms."""
        on_all(lambda: self._write(self._folder / run, step, values) if self._folder else None)

    def _write(self, folder: Path, step: int, values: Mapping[str, Any]) -> None:
        with writing(folder):
            if folder not in self._writers:
                self._writers[folder] = tf.summary.create_file_writer(str(folder))
            with self._writers[folder].as_default(step):
                for name, value in values.items():
                    kind = tf.summary.histogram if getattr(value, "ndim", 0) else tf.summary.scalar
                    kind(name, value)
            self._writers[folder].flush()
