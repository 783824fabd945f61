"""What a run will do, worked out from the configuration and the data without any framework."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import roundel
from roundel.recipes.ranks import on_all, require_same
from roundel.recipes.resnet.config import Config
from roundel.recipes.resnet.records import Piece, count_records, find_files
from roundel.recipes.resnet.schedules import Schedule, make_schedule
from roundel.recipes.resnet.settings import IMAGENET_EXAMPLES

Notify = Callable[[str], None]

#: Counting waits for the storage, not for the processor.
_COUNTING_THREADS = 8


@dataclass(frozen=True)
class Split:
    #: Its section of the configuration.
    section: str
    #: Empty for synthetic data.
    files: list[Piece]
    examples: int
    #: On each rank.
    batch: int

    @property
    def records(self) -> int:
        return sum(file.length for file in self.files)


@dataclass(frozen=True)
class Plan:
    train: Split
    validation: Split | None
    epoch_steps: int
    schedule: Schedule


def _index(config: Config, section: str, notify: Notify) -> list[Piece]:
    """Each rank counts the records of some of the files."""
    paths = on_all(lambda: find_files(config, section, notify))
    require_same([(path, Path(path).stat().st_size) for path in paths], f"files for {section}")
    own = roundel.shard(paths)
    with ThreadPoolExecutor(_COUNTING_THREADS) as pool:
        counted = on_all(lambda: list(zip(own, pool.map(count_records, own), strict=True)))
    counts = dict(itertools.chain.from_iterable(roundel.allgather_object(counted)))
    return [Piece(path, 0, counts[path]) for path in paths]


def _split(config: Config, section: str, files: list[Piece], ranks: int, notify: Notify) -> Split:
    settings = config.section(section)
    batch = settings["batch_size"]
    if not settings["use_per_replica_batch_size"]:
        if batch % ranks:
            cause = f"is {batch} for all ranks together, which {ranks} ranks cannot share equally"
            raise config.error(f"{section}.batch_size", cause)
        batch //= ranks
    records = sum(file.length for file in files)
    examples = settings["num_examples"] or records or IMAGENET_EXAMPLES[section]
    if files and examples != records:
        notify(f"{section}.num_examples is {examples}, but the files hold {records} records")
    if section == "validation_dataset":
        steps = config["evaluation.steps"]
        examples = min(examples, records or examples, steps * batch * ranks if steps else examples)
    return Split(section, files, examples, batch)


def _plan(config: Config, files: dict[str, list[Piece]], ranks: int, notify: Notify) -> Plan:
    splits = {name: _split(config, name, each, ranks, notify) for name, each in files.items()}
    train = splits["train_dataset"]
    global_batch = train.batch * ranks
    epoch_steps = config["train.steps"] or train.examples // global_batch
    if epoch_steps == 0 or 0 < train.records < global_batch:
        available = min(train.examples, train.records or train.examples)
        cause = f"makes a step of {global_batch} examples, but there are only {available}"
        raise config.error("train_dataset.batch_size", cause)

    rate, epochs = config.section("model.learning_rate"), config["train.epochs"]
    if rate["name"] == "stepwise" and rate["boundaries"] and rate["examples_per_epoch"]:
        unit = rate["examples_per_epoch"] // global_batch
        if unit != epoch_steps and rate["boundaries"][0] < epochs:
            notify(
                f"model.learning_rate.boundaries count epochs of {unit} steps, not {epoch_steps}; "
                "to match them, leave out its examples_per_epoch"
            )
    if (rate["warmup_epochs"] or 0) > epochs:
        notify(f"the run ends before the {rate['warmup_epochs']:g} epochs of warm-up do")
    schedule = make_schedule(rate, global_batch, epoch_steps, epochs)
    return Plan(train, splits.get("validation_dataset"), epoch_steps, schedule)


def make_plan(config: Config, ranks: int, notify: Notify) -> Plan:
    """All ranks call this together. One process may call it to check a job of `ranks`."""
    sections = ["train_dataset"] + ["validation_dataset"] * (not config["evaluation.skip_eval"])
    files = {
        name: [] if config[f"{name}.builder"] == "synthetic" else _index(config, name, notify)
        for name in sections
    }
    return on_all(functools.partial(_plan, config, files, ranks, notify))
