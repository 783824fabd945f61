"""`roundel eval`: the loss and accuracy of a saved model."""

import functools
import operator
from pathlib import Path

from roundel.errors import UsageError
from roundel.recipes.copies import require_same_images
from roundel.recipes.data.samples import Samples
from roundel.recipes.data.sources import DataOptions, read_dataset
from roundel.recipes.inference.runner import claim_cores, load_runner, open_saved
from roundel.recipes.models.description import Description
from roundel.recipes.ranks import on_root, say, some_of
from roundel.recipes.scores import report_unreadable, score


def evaluate(
    model_dir: Path, framework: str | None, data: DataOptions, split: str | None, batch_size: int
) -> None:
    concurrency = claim_cores()
    saved = open_saved(model_dir, framework)
    samples = on_root(lambda: read_samples(data, saved.description, split))
    require_same_images(samples.inputs)
    runner = load_runner(saved)
    feed = runner.network.feed(samples.inputs)
    scores = score(feed, samples.labels, runner.probabilities, batch_size, concurrency)
    report_unreadable(list(scores.failures.values()))
    say(f"Samples: {len(scores.labels)}\nLoss: {scores.loss:.4f}\nAccuracy: {scores.accuracy:.4f}")
    say(f"[{float(scores.loss)}, {scores.accuracy}]")


def read_samples(data: DataOptions, description: Description, split: str | None) -> Samples:
    """Unless a split is named, samples that the model was not trained on, where that is known."""
    names = description.class_names
    if data.class_names and len(data.class_names) != len(names):
        raise UsageError(
            f"--class-names has {len(data.class_names)} names, and the model has {len(names)} "
            f"classes: {some_of(names)}"
        )
    dataset = read_dataset(data, description.use_case, class_names=names)
    splits = dataset.splits
    if sorted(dataset.class_names) == sorted(names):  # The same classes, perhaps in another order.
        splits = {key: each.renumbered(dataset.class_names, names) for key, each in splits.items()}
    whole = functools.reduce(operator.add, splits.values())
    if "train" in splits and splits["train"].digest() == description.data_digest:
        train, held_out = splits["train"].hold_out(description.seed)
        splits = {"validation": held_out, **splits, "train": train}
    chosen = split or next((each for each in ("test", "validation") if each in splits), "all")
    if chosen != "all" and chosen not in splits:
        raise UsageError(f"the data has no {chosen} split; it has {', '.join(splits)}")
    say(f"Split: {chosen}")
    return whole if chosen == "all" else splits[chosen]
