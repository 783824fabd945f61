"""TensorBoard's event files, laid out as Keras' callback does. This needs no TensorFlow."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from roundel.recipes.files import writing

_RUNS = {
    "train": {"loss": "loss", "accuracy": "accuracy", "learning_rate": "learning_rate"},
    "validation": {"loss": "val_loss", "accuracy": "val_accuracy"},
}


def remove_events(folder: Path) -> None:
    """Also their folders, unless those hold something else."""
    for run in _RUNS:
        for each in (folder / run).glob("events.out.tfevents.*.roundel"):
            each.unlink()
    for each in (*(folder / run for run in _RUNS), folder):
        with contextlib.suppress(OSError):
            each.rmdir()


class EventLog(NamedTuple):
    """TensorBoard's own writer works on a thread, where a full disk would go unseen."""

    folder: Path
    file_name: str

    @classmethod
    def begin(cls, folder: Path, history: Sequence[Mapping[str, float]]) -> "EventLog":
        """Writes the history anew, since an interrupted run may have lost its last lines."""
        remove_events(folder)
        log = cls(folder, f"events.out.tfevents.{time.time():.0f}.roundel")
        for run in _RUNS:
            log._append(run, file_version="brain.Event:2")
        for record in history:
            log.add(record)
        return log

    def add(self, record: Mapping[str, float]) -> None:
        for run, keys in _RUNS.items():
            values = [
                {"tag": f"epoch_{name}", "simple_value": record[key]} for name, key in keys.items()
            ]
            self._append(run, step=int(record["epoch"]), summary={"value": values})

    def _append(self, run: str, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        path = self.folder / run / self.file_name
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as stream:
                RecordWriter(stream).write(
                    Event(wall_time=time.time(), **fields).SerializeToString()
                )
