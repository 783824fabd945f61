"""Trains the user's own compiled model on their saved `tf.data` sets."""

import hashlib
import mmap
import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

import roundel
from roundel.errors import UsageError
from roundel.recipes.copies import require_same_content
from roundel.recipes.data.feeds import Batch
from roundel.recipes.data.samples import Indices
from roundel.recipes.models.catalog import Source
from roundel.recipes.models.description import Description
from roundel.recipes.models.modes import for_inference, for_training
from roundel.recipes.models.pretrained import loading
from roundel.recipes.ranks import on_all, on_root, once_per_host, require_same, say, warn
from roundel.recipes.scores import Scores, score, softmax
from roundel.recipes.training.checkpoints import RunFolder
from roundel.recipes.training.epochs import run_epochs
from roundel.recipes.training.export import export, saved_before_restart
from roundel.recipes.training.options import TrainOptions
from roundel.recipes.training.trainer import Lesson, Trainer


class _Spool(NamedTuple):
    """A set's samples in a temporary file, where they can be read in any order."""

    path: Path
    ends: Indices
    targets: NDArray[Any]
    digest: str


class _SpoolFeed:
    lengths: Indices | None = None

    def __init__(self, spool: _Spool) -> None:
        self._ends = spool.ends
        with spool.path.open("rb") as stream:
            self._content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def load(self, indices: Indices, epoch: int | None = None) -> Batch:
        rows = [pickle.loads(self._content[self._ends[i] : self._ends[i + 1]]) for i in indices]
        return Batch(tf.nest.map_structure(_stacked, *rows))


def _stacked(*rows: NDArray[Any]) -> NDArray[Any]:
    """Batches of text may have been padded to different lengths."""
    shape = np.max([each.shape for each in rows], axis=0).astype(int)
    batch = np.zeros((len(rows), *shape), rows[0].dtype)
    for at, row in enumerate(rows):
        place: Any = at, *map(slice, row.shape)
        batch[place] = row
    return batch


def train_saved(folder: Path, options: TrainOptions, session: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metrics."""
    file, *sets = on_root(lambda: _contents(folder))
    require_same_content([file], f"copies of {file}")
    on_root(options.check)
    keras.utils.set_random_seed(options.seed)
    model = on_all(lambda: _load(file))
    (train, train_spool), (validation, validation_spool) = (_open(each, model) for each in sets)
    say(f"Data: {len(train)} training and {len(validation)} validation samples")

    optimizer, loss = model.optimizer, keras.losses.get(model.loss)
    scaling = on_all(lambda: options.scaled(float(optimizer.learning_rate), roundel.size()))
    schedule = options.schedule(scaling.rate, roundel.size(), is_fine_tuning=False)
    has_schedule = isinstance(optimizer.get_config().get("learning_rate"), dict)
    if has_schedule:
        warn("the optimizer has a schedule of its own, so its learning rate is not scaled")
    say(scaling.explanation.splitlines()[0] if has_schedule else scaling.explanation)

    gives_logits = bool(getattr(loss, "from_logits", False))
    width = on_all(lambda: _output_width(model, validation, file))
    names = [str(each) for each in range(max(2, width))]
    on_all(lambda: _labels(train_spool.targets, len(names)))
    labels = on_all(lambda: _labels(validation_spool.targets, len(names)))
    targets = train_spool.targets.reshape(len(train), -1)
    if width == 1:
        accuracy = keras.metrics.BinaryAccuracy("accuracy", threshold=0.0 if gives_logits else 0.5)
    elif targets.shape[1] == 1:
        accuracy = keras.metrics.SparseCategoricalAccuracy("accuracy")
    else:
        accuracy = keras.metrics.CategoricalAccuracy("accuracy")

    def probabilities(inputs: Any) -> NDArray[Any]:
        rows = np.asarray(model.predict_on_batch(inputs), np.float64).reshape(-1, width)
        if width == 1:
            rows = np.hstack([np.zeros_like(rows) if gives_logits else 1 - rows, rows])
        return softmax(rows) if gives_logits else rows

    def validate() -> Scores:
        return score(validation, labels, probabilities, options.batch_size)

    source = Source(file.stem)
    version = on_root(lambda: (file.stat().st_size, file.stat().st_mtime_ns))
    settings = [version, on_root(lambda: train_spool.digest + validation_spool.digest)]
    run = RunFolder(options.output_dir, source.folder_name, settings + options.identity())
    say(f"Checkpoint directory: {run.parent}")
    trainer = Trainer(
        *(Lesson(model, train, targets), scaling.batch, None if has_schedule else schedule),
        *(options.seed, optimizer, model.loss, accuracy),
    )

    def average_and_validate() -> Scores:
        _average_statistics(model)
        return validate()

    description = Description(source.name, str(options.use_case), options.framework, names, None)
    versions = options.output_dir / source.folder_name
    with run.claimed():
        if metrics := on_root(lambda: saved_before_restart(run, versions)):
            return metrics
        state = {"model": model.weights}
        outcome = run_epochs(trainer, average_and_validate, state, run, names, options)
        saved = for_inference(model)
        return on_root(lambda: export(saved, description, outcome, scaling, session, run, versions))


def _contents(folder: Path) -> tuple[Path, Path, Path]:
    """The model, the training set and the validation set."""
    if not folder.is_dir():
        raise UsageError(f"--tlt_saved_objects_dir {folder} is not a folder")
    sets = sorted(each.parent for each in folder.glob("*/dataset_spec.pb"))

    def named(word: str) -> list[Path]:
        return [each for each in sets if word in each.name.lower()]

    wanted = {
        "one .keras model": sorted(folder.glob("*.keras")),
        "one saved tf.data set with 'train' in its name": named("train"),
        "one saved tf.data set with 'val' or 'test' in its name": named("val") or named("test"),
    }
    for what, found in wanted.items():
        if len(found) != 1:
            raise UsageError(f"{folder} must hold {what}, and holds {len(found)}")
    model, train, validation = (found[0] for found in wanted.values())
    return model, train, validation


def _load(file: Path) -> Any:
    with loading(file):
        model = for_training(keras.saving.load_model(file))
    if getattr(model, "optimizer", None) is None or getattr(model, "loss", None) is None:
        raise UsageError(f"{file} was saved without an optimizer and a loss: compile it first")
    return model


def _open(folder: Path, model: Any) -> tuple[_SpoolFeed, _Spool]:
    spool = once_per_host(lambda: _write_spool(folder, model))
    try:
        require_same(spool.digest, f"samples in {folder}")
        return on_all(lambda: _SpoolFeed(spool)), spool
    finally:
        spool.path.unlink(missing_ok=True)  # It lives on until the last rank unmaps it.


def _write_spool(folder: Path, model: Any) -> _Spool:
    with loading(folder):
        # The default order of the shards depends on the number of CPUs.
        samples = tf.data.Dataset.load(str(folder), reader_func=lambda s: s.flat_map(lambda x: x))
    spec = samples.element_spec
    if not isinstance(spec, tuple) or len(spec) != 2 or tf.nest.is_nested(spec[1]):
        raise UsageError(f"{folder} must hold pairs of inputs and labels, and holds {spec}")
    # A model that is a subclass has no declared inputs, and then batches are assumed.
    declared = getattr(model, "inputs", None)
    if not declared or tf.nest.flatten(spec[0])[0].shape.rank == len(declared[0].shape):
        samples = samples.unbatch()

    ends, targets, digest = [0], [], hashlib.sha256()
    with tempfile.NamedTemporaryFile(prefix="roundel-", delete=False) as stream:
        try:
            with loading(folder):
                for inputs, target in samples.as_numpy_iterator():
                    record = pickle.dumps(tf.nest.map_structure(_as_array, inputs))
                    ends.append(ends[-1] + stream.write(record))
                    targets.append(target)
                    digest.update(record + np.asarray(target).tobytes())
            if not targets:
                raise UsageError(f"{folder} holds no samples")
        except BaseException:
            Path(stream.name).unlink()
            raise
    return _Spool(Path(stream.name), np.array(ends), np.array(targets), digest.hexdigest())


def _as_array(value: Any) -> NDArray[Any]:
    return np.asarray(value, object if isinstance(value, bytes) else None)


def _output_width(model: Any, feed: _SpoolFeed, file: Path) -> int:
    with loading(f"the saved samples into {file}"):
        outputs = model.predict_on_batch(feed.load(np.zeros(1, np.int64)).inputs)
    if not isinstance(outputs, np.ndarray) or outputs.ndim > 2:
        raise UsageError(f"{file} is not a classifier: it must give one row of scores a sample")
    return int(outputs.size)


def _labels(targets: NDArray[Any], classes: int) -> Indices:
    rows = targets.reshape(len(targets), -1)
    labels = rows[:, 0] if rows.shape[1] == 1 else rows.argmax(axis=1)
    if rows.shape[1] not in (1, classes) or not np.isin(labels, np.arange(classes)).all():
        raise UsageError(
            f"the model has {classes} classes, so labels are one-hot, or from 0 to {classes - 1}"
        )
    return np.asarray(labels, np.int64)


def _average_statistics(model: Any) -> None:
    """Each rank has gathered its own for batch normalisation, and all must score one model."""
    for each in model.non_trainable_weights:
        if each.name in ("moving_mean", "moving_variance"):
            each.assign(roundel.allreduce(each.numpy()))
