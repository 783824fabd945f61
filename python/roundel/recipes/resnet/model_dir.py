"""The folder of a run: who writes to it, and which of its checkpoints the run starts from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import roundel
from roundel.errors import UsageError
from roundel.recipes.files import atomically, remove_scratch_files, try_lock, unused_name
from roundel.recipes.models.saving import is_free_for_saved_model
from roundel.recipes.ranks import on_all
from roundel.recipes.resnet import checkpoints
from roundel.recipes.resnet.config import Config
from roundel.recipes.starting import is_restart, launch_id

#: Weights that were trained with other values of these would compute something else.
_MODEL_KEYS = (
    "model.num_classes",
    "model.model_params.rescale_inputs",
    *(f"train_dataset.{name}" for name in ("num_channels", "mean_subtract", "standardize")),
)
_OPTIMIZER = "model.optimizer.name"
_BUILDER = "train_dataset.builder"
#: Names the job whose checkpoints the folder has, if that job may be restarted.
_LAUNCH_FILE = ".launch"


def checkpoint_settings(config: Config) -> dict[str, Any]:
    return {key: config[key] for key in (*_MODEL_KEYS, _OPTIMIZER, _BUILDER)}


def check_fits(path: Path, config: Config) -> None:
    saved = checkpoints.read(path, with_arrays=False).settings
    exporting = config["mode"] == "export_only"
    keys = [*_MODEL_KEYS] if exporting else [*_MODEL_KEYS, _OPTIMIZER]
    # Real data may change its format, but a trial on synthetic data is not part of a real run.
    if not exporting and "synthetic" in (saved.get(_BUILDER), config[_BUILDER]):
        keys.append(_BUILDER)
    for key in keys:
        if saved.get(key) != config[key]:
            remedy = "give that run's params.yaml" if exporting else "use another --model_dir"
            cause = f"is {config[key]}, but {path} was trained with {saved.get(key)}; {remedy}"
            raise config.error(key, cause)


def latest_checkpoint(config: Config) -> Path | None:
    folder = config["model_dir"]
    epochs = checkpoints.epochs_in(Path(folder)) if folder else []
    return checkpoints.path_for(Path(folder), epochs[-1]) if epochs else None


def checkpoint_to_export(config: Config) -> Path:
    name = config["export.checkpoint"]
    path = Path(name.removesuffix(".npz") + ".npz") if name else latest_checkpoint(config)
    if path is None:
        raise UsageError(f"{config['model_dir']} has no checkpoint to export")
    check_fits(path, config)
    return path


def check_destination(config: Config) -> None:
    """Before training, so that a long run does not end with nowhere to put its model."""
    if (name := config["export.destination"]) is None:
        return
    path = Path(name)
    if path.suffix == ".keras":
        is_free = not path.is_dir()
    else:
        is_free = is_free_for_saved_model(path)
        kept = [config[key] for key in ("model_dir", "export.checkpoint") if config[key]]
        is_free &= not any(Path(each).resolve().is_relative_to(path.resolve()) for each in kept)
    nearest = next(each for each in path.resolve().parents or [path] if each.exists())
    if not is_free or not nearest.is_dir():
        raise config.error("export.destination", f"is {path}, where something else is in the way")


class ModelDir:
    """All ranks make this together. The first rank of each host tries to lock the folder, so a
    shared folder gets one writer, and hosts with folders of their own each keep a copy."""

    def __init__(self, config: Config, notify: Callable[[str], None]) -> None:
        self._config = config
        self._notify = notify
        self._lock: BinaryIO | None = None
        #: None on the ranks that write nothing.
        self.path: Path | None = None
        if config["model_dir"] is not None:
            on_all(lambda: self._claim() if roundel.rank() == 0 else None)
            on_all(lambda: self._claim() if roundel.rank() and not roundel.local_rank() else None)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def _claim(self) -> None:
        path = Path(self._config["model_dir"])
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("ab")
        except OSError as error:
            raise UsageError(f"cannot use {path} as --model_dir: {error.strerror}") from None
        is_held = try_lock(self._lock)
        if is_held is False and roundel.rank() == 0:
            raise UsageError(f"another run is writing to {path}")
        if is_held or roundel.rank() == 0:
            self.path = path

    def _resumes(self, folder: Path) -> bool:
        keys = ("train.resume_checkpoint", "train.callbacks.enable_backup_and_restore")
        if any(self._config[key] for key in keys):
            return True
        # A job that started afresh goes on after a restart, but only from its own checkpoints.
        mark = folder / _LAUNCH_FILE
        return is_restart() and mark.is_file() and mark.read_text() == launch_id()

    def checkpoint_to_resume(self) -> tuple[int, Path] | None:
        """The newest checkpoint on any host, and the rank that can read it."""
        own = latest_checkpoint(self._config) if self.path and self._resumes(self.path) else None
        on_all(lambda: check_fits(own, self._config) if own else None)
        found = [(rank, path) for rank, path in enumerate(roundel.allgather_object(own)) if path]
        return max(found, key=lambda each: each[1].name, default=None)

    def begin(self) -> None:
        """Makes the folder this run's. Nothing in it has changed before."""
        on_all(lambda: self._begin(self.path) if self.path else None)

    def _begin(self, folder: Path) -> None:
        remove_scratch_files(folder)
        epochs = checkpoints.epochs_in(folder)
        if not self._resumes(folder) if epochs else self._holds_other_results(folder):
            # Left in place they would be overwritten, or later be taken for this run's.
            aside = unused_name(folder, "previous")
            aside.mkdir()
            names = ("params.yaml", "model.keras", "metrics.json", "train", "validation")
            results = [folder / name for name in names if not self._holds_data(folder / name)]
            for path in results + [checkpoints.path_for(folder, epoch) for epoch in epochs]:
                if path.exists():
                    path.replace(aside / path.name)
            self._notify(f"starting afresh; the earlier run is now in {aside}")
        with atomically(folder / "params.yaml") as partial:
            partial.write_text(self._config.as_yaml(), encoding="utf-8")
        if name := launch_id():
            with atomically(folder / _LAUNCH_FILE) as partial:
                partial.write_text(name)

    def _holds_other_results(self, folder: Path) -> bool:
        settings = folder / "params.yaml"
        if settings.is_file() and settings.read_bytes() != self._config.as_yaml().encode():
            return True
        return any((folder / name).exists() for name in ("model.keras", "metrics.json"))

    @staticmethod
    def _holds_data(path: Path) -> bool:
        """TensorBoard's folders have the names of a data set's."""
        return path.is_dir() and any("tfevents" not in each.name for each in path.iterdir())
