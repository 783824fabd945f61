"""`roundel train`, as each rank runs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import roundel
from roundel.errors import UsageError
from roundel.recipes import framework
from roundel.recipes.copies import require_same_images
from roundel.recipes.data.samples import Samples
from roundel.recipes.data.sources import DataOptions, read_dataset
from roundel.recipes.files import make_writable_folder
from roundel.recipes.models import building
from roundel.recipes.models.catalog import TEXT
from roundel.recipes.models.description import Description
from roundel.recipes.models.network import ModelOptions
from roundel.recipes.ranks import on_all, on_root, say, some_of, warn
from roundel.recipes.training.checkpoints import RunFolder
from roundel.recipes.training.options import TrainOptions

HEAD_RATE = 1e-3
FINE_TUNING_RATE = 3e-5

_TEXT_DROPOUT = 0.1


@dataclass(frozen=True)
class _Data:
    train: Samples
    validation: Samples
    class_names: list[str]
    #: Of the samples that the validation samples were held out of, if they were.
    held_out_of: str | None
    digest: str


def train(
    model: ModelOptions,
    data: DataOptions,
    options: TrainOptions,
    session: Mapping[str, Any],
    catalog_splits: tuple[str, ...] = ("train",),
    fine_tuning_rate: float = FINE_TUNING_RATE,
) -> dict[str, Any]:
    """`session` is what the session log says of the command. Returns the metrics."""
    on_all(lambda: framework.choose(options.framework))
    source = building.identify(model, options.use_case)
    use_case = str(source.use_case)
    say(f"Use case: {use_case}")
    is_fine_tuning = use_case == TEXT if options.fine_tune is None else options.fine_tune
    rate = fine_tuning_rate if is_fine_tuning else HEAD_RATE
    scaling = on_all(lambda: options.scaled(rate, roundel.size()))
    samples = on_root(lambda: _read(data, use_case, options, catalog_splits))
    require_same_images([*samples.train.inputs, *samples.validation.inputs])
    on_root(options.check)
    say(
        f"Data: {len(samples.train)} training and {len(samples.validation)} validation samples in "
        f"{len(samples.class_names)} classes: {some_of(samples.class_names)}"
    )
    say(scaling.explanation)

    on_all(framework.load)
    import keras

    from roundel.recipes.training.export import export, saved_before_restart
    from roundel.recipes.training.transfer import Task, Transfer

    keras.utils.set_random_seed(options.seed)
    network = building.build(source, model, len(samples.class_names))
    weights = on_root(network.fingerprint)
    settings = [model, weights, is_fine_tuning, rate, samples.digest, samples.class_names]
    run = RunFolder(options.output_dir, source.folder_name, settings + options.identity())
    versions = options.output_dir / source.folder_name
    on_root(lambda: make_writable_folder(versions))
    say(f"Checkpoint directory: {run.parent}")

    dropout = _TEXT_DROPOUT if use_case == TEXT else 0.0
    task = Task(samples.train, samples.validation, samples.class_names, is_fine_tuning, dropout)
    description = Description(
        *(source.name, use_case, options.framework, samples.class_names, network.input_size),
        data_digest=samples.held_out_of,
        seed=options.seed,
    )
    log = {**session, "use_case": use_case, "fine_tune": is_fine_tuning}
    with run.claimed():
        if metrics := on_root(lambda: saved_before_restart(run, versions)):
            return metrics
        outcome = Transfer(network, task, options, run).run(scaling)
        return on_root(
            lambda: export(network.whole, description, outcome, scaling, log, run, versions)
        )


def _read(
    data: DataOptions, use_case: str, options: TrainOptions, catalog_splits: tuple[str, ...]
) -> _Data:
    if options.add_aug and use_case == TEXT:
        raise UsageError("--add-aug is for images, and this model takes text")
    dataset = read_dataset(data, use_case, catalog_splits)
    train = dataset.splits.get("train")
    if train is None:
        raise UsageError(f"the data has no split for training, only {', '.join(dataset.splits)}")
    names = dataset.class_names
    present = set(np.unique(train.labels).tolist())
    if len(present) < 2:
        only = names[train.labels[0]]
        raise UsageError(f"a classifier needs two classes or more, and all samples are {only!r}")
    if absent := [name for index, name in enumerate(names) if index not in present]:
        warn(f"these classes have no training samples: {some_of(absent)}")

    digest = train.digest()
    validation = dataset.splits.get("validation") or dataset.splits.get("test")
    if validation is not None:
        return _Data(train, validation, names, None, digest + validation.digest())
    rest, validation = train.hold_out(options.seed)
    if not validation:
        raise UsageError(f"{len(train)} samples are too few to keep a quarter for validation")
    return _Data(rest, validation, names, digest, digest)
