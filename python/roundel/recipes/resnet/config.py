"""Merges the layers of a configuration, fills in what follows from them, and checks the whole."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from roundel.errors import UsageError
from roundel.recipes.resnet.settings import DATASETS, SETTINGS
from roundel.recipes.resnet.sources import Layer

_L2 = "model.model_params.use_l2_regularizer"
_RESCALE = "model.model_params.rescale_inputs"
_WARMUP = "model.learning_rate.warmup_epochs"


def _in_both(*names: str) -> list[str]:
    return [f"{dataset}.{name}" for name in names for dataset in DATASETS]


#: Keys that describe one thing, so that giving one gives all.
_TIED = [
    [*_in_both("num_classes"), "model.num_classes", "model.model_params.num_classes"],
    *(_in_both(name) for name in ("num_channels", "mean_subtract", "standardize")),
]
#: The validation set has these in common with the training set, unless it says otherwise.
_INHERITED = ("data_dir", "dtype", "image_size", "name")

_NEVER_USED = [
    *(f"runtime.{name}" for name in ("distribution_strategy", "num_gpus", "all_reduce_alg")),
    *_in_both("num_devices", "one_hot", "skip_decoding", "file_shuffle_buffer_size"),
    *("runtime.task_index", "train.set_epoch_loop", "model.model_params.batch_size"),
    *("validation_dataset.shuffle_buffer_size", "model.loss.name"),
    *(key for key in SETTINGS if key.startswith("validation_dataset.augmenter.")),
]
_OPTIMIZER_KEYS: dict[str, set[str]] = {
    "sgd": set(),
    "momentum": {"momentum", "nesterov"},
    "rmsprop": {"momentum", "decay", "epsilon"},
    "adam": {"beta_1", "beta_2", "epsilon"},
    "adamw": {"beta_1", "beta_2", "epsilon", "weight_decay"},
    "lars": {"momentum", "nesterov", "epsilon", "weight_decay"},
}
_BASE_RATE = {"initial_lr", "scale_by_batch_size"}
_SCHEDULE_KEYS = {
    "stepwise": _BASE_RATE | {"boundaries", "multipliers", "examples_per_epoch"},
    "exponential": _BASE_RATE | {"decay_epochs", "decay_rate", "staircase"},
    "cosine_with_warmup": set(),
    "polynomial": _BASE_RATE,
}
_AUGMENTER = {"augmenter.name", "augmenter.params.num_layers", "augmenter.params.magnitude"}
_BUILDER_KEYS = {
    "records": {"filenames", "split", "cache"} | _AUGMENTER,
    "tfds": {"filenames", "split", "cache", "name"} | _AUGMENTER,
    "synthetic": set(),
}
#: For a section, the key that selects a variant, and the keys that only some variants read.
_VARIANTS: dict[str, tuple[str, dict[str, set[str]]]] = {
    "model.optimizer": ("name", _OPTIMIZER_KEYS),
    "model.learning_rate": ("name", _SCHEDULE_KEYS),
    **dict.fromkeys(DATASETS, ("builder", _BUILDER_KEYS)),
}


class Config:
    """All settings by dotted key, as in `config["train.epochs"]`. Later layers win."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        merged = {key: given for layer in layers for key, given in layer.items()}
        self._merged = merged
        self._given = {key: given for key, given in merged.items() if given.value is not None}
        self._values = {key: setting.default for key, setting in SETTINGS.items()}
        self._values |= {key: given.value for key, given in self._given.items()}
        # Elsewhere null restores the default. Here it switches something off.
        for key in (_WARMUP, "model.learning_rate.scale_by_batch_size"):
            if key in merged:
                self._values[key] = merged[key].value
        self._derive()
        self._check()

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def section(self, name: str) -> dict[str, Any]:
        prefix = f"{name}."
        return {k.removeprefix(prefix): v for k, v in self._values.items() if k.startswith(prefix)}

    def error(self, key: str, cause: str) -> UsageError:
        """An error that says where `key` was set."""
        place = f"{self._given[key].place}: " if key in self._given else ""
        return UsageError(f"{place}{key} {cause}")

    def as_yaml(self) -> str:
        """A file that gives this configuration again."""
        tree: dict[str, Any] = {}
        for key, value in self._values.items():
            *sections, name = key.split(".")
            node = tree
            for section in sections:
                node = node.setdefault(section, {})
            node[name] = value
        return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)

    def given_as_json(self) -> str:
        """An override that gives this configuration again, with the same notices."""
        given = {key: each.value for key, each in self._merged.items()}
        return json.dumps(given, ensure_ascii=False)

    def notices(self) -> Iterator[str]:
        """What the user asked for and will not get, or may not have meant."""
        changed = {k for k, given in self._given.items() if given.value != SETTINGS[k].default}
        if idle := sorted(changed & set(self._idle_keys())):
            yield f"no effect in this run: {', '.join(idle)}"
        for key, given in self._merged.items():
            if given.value is None and self[key] == SETTINGS[key].default and self[key]:
                yield f"{key} has no value, so it is {self[key]}"
        optimizer = self.section("model.optimizer")
        if optimizer["name"] == "lars" and optimizer["weight_decay"] and self[_L2]:
            yield f"the weights decay twice: by LARS, and by {_L2}"
        if self["model_dir"] is None and self["mode"] == "train_and_eval":
            yield "there is no --model_dir, so no checkpoint or log is kept"

    def _idle_keys(self) -> Iterator[str]:
        yield from _NEVER_USED
        for section, (selector, read_by) in _VARIANTS.items():
            unread = set().union(*read_by.values()) - read_by[self[f"{section}.{selector}"]]
            yield from (f"{section}.{name}" for name in unread)
        if self["train_dataset.augmenter.name"] is None:
            yield from (f"train_dataset.{name}" for name in _AUGMENTER)
        if self["validation_dataset.dtype"] != self["train_dataset.dtype"]:
            yield "validation_dataset.dtype"
        if self["mode"] != "export_only":
            yield "export.checkpoint"
        if self["runtime.run_eagerly"]:
            yield "runtime.enable_xla"
        if not self["train.callbacks.enable_time_history"]:
            yield "train.time_history.log_steps"
        if self["evaluation.skip_eval"]:
            yield from ("evaluation.steps", "evaluation.epochs_between_evals")

    def _default(self, key: str, value: Any) -> None:
        if key not in self._given:
            self._values[key] = value

    def _derive(self) -> None:
        for keys in _TIED:
            given = [key for key in keys if key in self._given]
            for first, other in itertools.pairwise(given):
                if self[other] != self[first]:
                    theirs = f"{first} is {self[first]} ({self._given[first].place})"
                    raise self.error(other, f"is {self[other]}, but {theirs}; they must agree")
            for key in keys if given else ():
                self._default(key, self[given[0]])
        for name in _INHERITED:
            self._default(f"validation_dataset.{name}", self[f"train_dataset.{name}"])
        self._default(
            "runtime.loss_scale", 128.0 if self["train_dataset.dtype"] == "float16" else 1.0
        )
        if self[_RESCALE]:
            for key in _in_both("mean_subtract", "standardize"):
                self._default(key, False)
        if self["model.optimizer.name"] == "adamw":
            self._default("model.optimizer.weight_decay", 0.01)
        if self["model.optimizer.name"] == "lars":
            self._default("model.optimizer.weight_decay", 0.0002)
            self._default("model.optimizer.epsilon", 0.0)
            self._default(_L2, False)

    def _check(self) -> None:
        for key in _in_both("mean_subtract", "standardize"):
            if self[_RESCALE] and self[key] and key in self._given:
                raise self.error(key, f"and {_RESCALE} would both normalise the images; choose one")
        for key in _in_both("num_channels"):
            if self[key] == 2 and key in self._given:
                raise self.error(key, "must be 1 or 3, not 2")
        self._check_schedule()
        if self["mode"] == "export_only":
            if self["export.destination"] is None:
                raise self.error("export.destination", "is needed to export")
            if self["export.checkpoint"] is None and self["model_dir"] is None:
                raise UsageError("--model_dir or export.checkpoint is needed to export")

    def _check_schedule(self) -> None:
        rate = self.section("model.learning_rate")
        if rate["name"] == "exponential":
            for name in ("decay_epochs", "decay_rate"):
                if rate[name] is None:
                    cause = f"is exponential, which needs model.learning_rate.{name}"
                    raise self.error("model.learning_rate.name", cause)
        if rate["name"] == "stepwise":
            key, boundaries = "model.learning_rate.boundaries", rate["boundaries"]
            if boundaries != sorted(set(boundaries)):
                raise self.error(key, f"must increase, and {boundaries} does not")
            if len(rate["multipliers"]) != len(boundaries) + 1:
                counts = f"{len(boundaries)} boundaries and {len(rate['multipliers'])} multipliers"
                key = key if key in self._given else "model.learning_rate.multipliers"
                raise self.error(key, f"leaves {counts}; there must be one multiplier more")
