"""The flags that several commands share, and their parsing. This loads no framework."""

import argparse
import codecs
import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from roundel.errors import UsageError
from roundel.recipes.framework import BACKENDS
from roundel.recipes.models.catalog import USE_CASES

T = TypeVar("T")

MAX_RESTARTS = 10**6
MODEL_FLAGS = ("weights", "image_size", "resize", "max_seq_length", "hf_bert_tokenizer")
DATA_FLAGS = (
    *("dataset_dir", "dataset_name", "dataset_catalog", "dataset_file", "class_names"),
    *("delimiter", "encoding", "quoting", "header", "text_column", "label_column"),
)

_NOT_OFFERED_USE_CASES = ("anomaly_detection", "image_anomaly_detection", "text_generation")


class Parser(argparse.ArgumentParser):
    """Takes flags with hyphens or underscores, and raises `UsageError`."""

    def __init__(self, program: str, description: str, example: str | None = None) -> None:
        epilog = f"Flags take hyphens or underscores.{f' Example: {example}' if example else ''}"
        super().__init__(program, "%(prog)s [flags]", description, epilog, allow_abbrev=False)

    def parse(self, arguments: Sequence[str], one_dash: bool = False) -> argparse.Namespace:
        """With `one_dash`, "-name" is "--name", as in absl, and not "-n ame"."""
        long_flag = re.compile(r"^--?([a-zA-Z][^=]+)" if one_dash else r"^--([^=]+)")
        return self.parse_args(
            [long_flag.sub(lambda flag: "--" + flag[1].replace("_", "-"), a) for a in arguments]
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def collect(kind: type[T], flags: argparse.Namespace, **others: Any) -> T:
    """The dataclass with those of its fields that were given as flags."""
    names = [each.name for each in dataclasses.fields(kind)]  # type: ignore[arg-type]
    given = {name: value for name in names if (value := getattr(flags, name, None)) is not None}
    return kind(**{**given, **others})


def given(flags: argparse.Namespace, *names: str) -> list[str]:
    """Those of the flags that have a value, as they are typed."""
    values = {name: getattr(flags, name, None) for name in names}
    return [f"--{name.replace('_', '-')}" for name, value in values.items() if value is not None]


def whole(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text) or not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {lowest} to {highest}, not {text!r}"
            )
        return int(text)

    return parse


def non_negative(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number from 0 up, not {text!r}")
    return number


def positive(text: str) -> float:
    if non_negative(text) == 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return Path(text).expanduser()


def use_case(text: str) -> str:
    name = text.lower().replace("-", "_")
    if name not in USE_CASES:
        problem = "is not offered" if name in _NOT_OFFERED_USE_CASES else "is not a use case"
        raise argparse.ArgumentTypeError(f"{text!r} {problem}; there are {' and '.join(USE_CASES)}")
    return name


def _framework(text: str) -> str:
    return "pytorch" if text.lower() == "torch" else text.lower()


def _delimiter(text: str) -> str:
    character = "\t" if text.lower() in ("\\t", "tab") else text
    if len(character) != 1 or character in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one character or 'tab', not {text!r}")
    return character


def _encoding(text: str) -> str:
    try:
        b"    ".decode(text, "ignore")
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a text encoding") from None
    return codecs.lookup(text).name


def _class_names(text: str) -> list[str]:
    names = [each.strip() for each in text.split(",")]
    if not all(names) or len(set(names)) != len(names):
        raise argparse.ArgumentTypeError(f"must be distinct names between commas, not {text!r}")
    return names


def add_framework(parser: Parser, default: str) -> None:
    parser.add_argument(
        "-f", "--framework", type=_framework, choices=list(BACKENDS), help=f"Default: {default}"
    )


def add_batch_size(group: Any, default: int, meaning: str = "samples a rank") -> None:
    group.add_argument(
        "--batch-size",
        type=whole(1, 2**20),
        default=default,
        metavar="B",
        help=f"{meaning.capitalize()} (default: {default})",
    )


def add_model(parser: Parser, required: bool) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model-name",
        required=required,
        metavar="NAME",
        help="A name from `roundel list models` or its TF Hub URL, a Hugging Face id, or a folder",
    )
    add("--weights", metavar="PATH", help="Local weights in place of a download, or 'random'")
    add("--image-size", type=whole(8, 4096), metavar="PIXELS", help="Default: the model's own")
    add(
        "--resize",
        choices=["pad", "crop"],
        help="pad keeps the whole image, and crop fills the square with its middle. The default "
        "is pad for Keras Applications, and crop for other models",
    )
    add("--max-seq-length", type=whole(3, 2**16), metavar="N", help="Tokens a text (default: 128)")
    add("--hf-bert-tokenizer", metavar="NAME", help="Take the tokenizer of this other model")


def add_data(parser: Parser, has_validation_file: bool = False) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--dataset-dir", type=path, metavar="DIR", help="Class folders, or where the data lies")
    add("--dataset-name", metavar="NAME", help="A set from TensorFlow Datasets, such as cifar10")
    add("--dataset-catalog", metavar="NAME", help="tf_datasets, which is the only one")
    add("--dataset-file", type=path, metavar="CSV", help="Texts or image paths, and their labels")
    if has_validation_file:
        add("--validation-file", type=path, metavar="CSV", help="Default: a quarter of the data")
    add("--class-names", type=_class_names, metavar="A,B", help="The names of labels 0, 1, ...")
    add_table(parser, has_labels=True)


def add_table(parser: Parser, has_labels: bool) -> None:
    add = parser.add_argument_group("CSV files (by default worked out from the file)").add_argument
    add("--delimiter", "--separator", type=_delimiter, metavar="C", help="One character, or 'tab'")
    add("--encoding", type=_encoding, metavar="NAME", help="Such as cp1252; UTF-8 by default")
    add("--quoting", choices=("doubled", "backslash", "none"), help="How a text holds a quote")
    add("--header", action=argparse.BooleanOptionalAction, help="Whether the first row has names")
    add("--text-column", metavar="NAME", help="The column of inputs: a name, or a number from 1")
    if has_labels:
        add("--label-column", metavar="NAME", help="The column of labels")


def add_scaling(parser: Parser, batch_size: int, denominator: str, warmup: str) -> Any:
    """Returns the group, for further flags about training."""
    group = parser.add_argument_group("training")
    add = group.add_argument
    add("--epochs", type=whole(1, 10**6), default=1, metavar="N", help="Default: 1")
    add_batch_size(group, batch_size, "samples a rank; with strong scaling, over all ranks")
    add(
        "--scaling",
        type=str.lower,
        choices=["weak", "strong"],
        help="weak (default) multiplies the rate by sqrt(B / D), and strong by the ranks",
    )
    add("--batch-denom", type=whole(1, 2**20), metavar="D", help=f"Default: {denominator}")
    add("--learning-rate", "--lr", type=positive, metavar="RATE", help="Before scaling")
    add(
        "--fine-tune",
        action=argparse.BooleanOptionalAction,
        help="Train all layers, or only the last. The default is all for text, the last for images",
    )
    add("--warmup-epochs", type=non_negative, metavar="N", help=f"Default: {warmup}")
    add("--seed", type=whole(0, 2**31 - 1), metavar="N", help="Default: 0")
    return group


def add_ranks(parser: Parser, restarts: bool = False) -> None:
    add = parser.add_argument_group("ranks").add_argument
    add("-np", "--np", "--num-proc", type=whole(1, 2**16), metavar="N", help="The number of ranks")
    add("--hostfile", type=path, metavar="FILE", help="The hosts; one host needs none")
    add("--nnodes", type=whole(1, 2**16), metavar="N", help="Take the first N hosts")
    add("--nproc-per-node", type=whole(1, 512), metavar="K", help="Ranks on each host")
    add("-d", "--distributed", action="store_true", help="Implied by each of the flags above")
    add("--use-horovod", action="store_true", help="Roundel's launcher serves in either case")
    add(
        "--start-timeout",
        "--hvd-start-timeout",
        type=positive,
        metavar="SECONDS",
        help="How long ranks wait for each other at the start",
    )
    if restarts:
        add(
            "--max-restarts",
            type=whole(0, MAX_RESTARTS),
            metavar="N",
            help="After a failure, start the ranks again and resume, at most N times",
        )


def check_data(flags: argparse.Namespace) -> None:
    """Checks the flags of `add_data` against each other."""
    if flags.dataset_catalog not in (None, "tf_datasets"):
        raise UsageError(
            f"--dataset-catalog {flags.dataset_catalog} is not offered; tf_datasets is, with "
            "every framework"
        )
    if flags.dataset_catalog and not flags.dataset_name:
        raise UsageError("--dataset-catalog needs --dataset-name")
    if flags.dataset_file is None and flags.dataset_dir and flags.dataset_dir.is_file():
        flags.dataset_dir, flags.dataset_file = (
            flags.dataset_dir.parent,
            Path(flags.dataset_dir.name),
        )
    if flags.dataset_dir is None and flags.dataset_file is None:
        raise UsageError("--dataset-dir is required")
    if flags.dataset_name and (others := given(flags, "dataset_file", "encoding")):
        raise UsageError(f"give --dataset-name or {others[0]}, not both")
    about_tables = (
        *("validation_file", "delimiter", "quoting", "header", "text_column", "label_column"),
    )
    if flags.dataset_file is None and (stray := given(flags, *about_tables)):
        raise UsageError(f"{stray[0]} needs --dataset-file")
