"""The command lines of train, eval, predict, benchmark and list."""

import argparse
from typing import Any

from roundel.recipes import flags
from roundel.recipes.flags import Parser, non_negative, path, whole

_TRAINED_WITH = "the one that trained the model"
_INHERITED = "KERAS_BACKEND, or else tensorflow"


class _NotOffered(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        parser.error(f"{flag} belongs to {self.const}, which Roundel does not offer")


def _refuse(parser: Parser, feature: str, *names: str) -> None:
    parser.add_argument(
        *names,
        action=_NotOffered,
        const=feature,
        nargs="?",
        default=argparse.SUPPRESS,
        help=argparse.SUPPRESS,
    )


def _add_model_dir(parser: Parser, required: bool = True, saver: str = "`roundel train`") -> None:
    parser.add_argument(
        "--model-dir",
        type=path,
        required=required,
        metavar="DIR",
        help=f"What {saver} saved. Of several versions, the newest is taken",
    )
    named = "" if required else f"; for a named one, {_INHERITED}"
    flags.add_framework(parser, _TRAINED_WITH + named)


def train(program: str) -> Parser:
    parser = Parser(
        f"{program} train",
        "Train an image or text classifier from a pretrained model. If it is interrupted, the same "
        "command resumes.",
        f"{program} train --model-name resnet18 --dataset-dir photos --output-dir out -np 2",
    )
    parser.add_argument(
        "--output-dir", type=path, required=True, metavar="DIR", help="Gets DIR/<model>/<version>"
    )
    flags.add_framework(parser, _INHERITED)
    parser.add_argument(
        "--use-case", type=flags.use_case, metavar="NAME", help="Default: the model's"
    )
    flags.add_model(parser, required=True)
    flags.add_data(parser, has_validation_file=True)
    add = flags.add_scaling(
        parser, batch_size=32, denominator="the batch size", warmup="a tenth, and at most 3"
    ).add_argument
    add(
        "--add-aug",
        action="append",
        choices=["hvflip", "hflip", "vflip", "rotate", "zoom"],
        help="Augment the images; may be repeated",
    )
    add(
        "--early-stopping", action="store_true", help="Stop after 10 epochs with no better val_loss"
    )
    add("--lr-decay", action="store_true", help="Divide the rate by 5 after 5 such epochs")
    add("--init-checkpoints", type=path, metavar="PATH", help="Start from a model or a checkpoint")
    add(
        "--checkpoint-minutes",
        type=non_negative,
        metavar="N",
        help="The time between checkpoints within an epoch (default: 10)",
    )
    flags.add_ranks(parser, restarts=True)
    parser.add_argument("--ipex-optimize", action="store_true", help=argparse.SUPPRESS)
    _refuse(parser, "anomaly detection", "--simsiam", "--cutpaste")
    _refuse(
        parser,
        "text generation",
        *("--instruction-key", "--context-key", "--response-key", "--prompt-with-context"),
        *("--prompt-without-context", "--lora-rank", "--lora-alpha", "--lora-dropout"),
    )
    return parser


def evaluate(program: str) -> Parser:
    parser = Parser(
        f"{program} eval",
        "Print the loss and accuracy of a trained model on labelled data.",
        f"{program} eval --model-dir out/resnet18 --dataset-dir photos",
    )
    _add_model_dir(parser)
    parser.add_argument("--model-name", help=argparse.SUPPRESS)
    parser.add_argument(
        "--split",
        choices=["train", "validation", "test", "all"],
        help="Default: test, or else validation or what training held out, or else all",
    )
    flags.add_batch_size(parser, 32)
    flags.add_data(parser)
    flags.add_ranks(parser)
    _refuse(parser, "text generation", "--prompt-with-context", "--prompt-without-context")
    return parser


def predict(program: str) -> Parser:
    parser = Parser(
        f"{program} predict",
        "Write the label and score of each image or text, or a recommender's score for each row of "
        "a table, in the order of the inputs.",
        f"{program} predict --model-dir out/resnet18 --input photos --output labels.csv -np 2",
    )
    _add_model_dir(parser, saver="`roundel train`, `dlrm` or `dcnv2`")
    parser.add_argument(
        "--input",
        type=path,
        required=True,
        metavar="PATH",
        help="A folder, an image, a CSV file, or a text file with one input a line. For a "
        "recommender, a table or Criteo's logs",
    )
    add = parser.add_argument
    add("--output", type=path, required=True, metavar="FILE", help="CSV, or JSON Lines if .jsonl")
    add(
        "--batch-size",
        type=whole(1, 2**20),
        metavar="B",
        help="Samples a rank (default: 32, and for a recommender 2048)",
    )
    flags.add_table(parser, has_labels=False)
    add = parser.add_argument_group(
        "recommenders (which take neither --framework nor --text-column)"
    ).add_argument
    add("--decimal", choices=["auto", "point", "comma"], help="The decimal mark of the input")
    add("--missing", metavar="A,B", help="Marks of a missing value, besides those of training")
    add(
        "--dataset-path",
        type=path,
        metavar="DIR",
        help="The prepared data that trained the model, if its checkpoint has no vocabularies",
    )
    add("--cpu", action="store_true", default=None, help="Compute on CPUs, even beside GPUs")
    add(
        "--cpu-offloading-threshold-gb",
        type=whole(0, 10**9),
        metavar="GB",
        help="The weights that a rank keeps on its GPU, or in memory (default: as in training)",
    )
    add("--offload-dir", type=path, metavar="DIR", help="Where CPUs map the rest (default: .)")
    flags.add_ranks(parser)
    return parser


def benchmark(program: str) -> Parser:
    parser = Parser(
        f"{program} benchmark",
        "Time the forward pass of a trained model (--model-dir) or a named one (--model-name), on "
        "synthetic inputs unless data is given.",
        f"{program} benchmark --model-name ResNet50 --weights random -np 2",
    )
    _add_model_dir(parser, required=False)
    flags.add_batch_size(parser, 32)
    add = parser.add_argument
    add("--warmup", type=whole(0, 10**6), default=10, metavar="N", help="Untimed batches (10)")
    add("--iterations", type=whole(1, 10**7), default=100, metavar="N", help="Timed batches (100)")
    add("--output-dir", type=path, metavar="DIR", help="Also write DIR/benchmark.json")
    flags.add_model(parser, required=False)
    flags.add_data(parser)
    flags.add_ranks(parser)
    return parser


def listing(program: str) -> Parser:
    parser = Parser(f"{program} list", "List the models, use cases or frameworks.")
    parser.usage = "%(prog)s [models | use_cases | frameworks] [flags]"
    parser.add_argument(
        "subject",
        nargs="?",
        default="models",
        type=lambda text: text.replace("-", "_"),
        choices=["models", "use_cases", "frameworks"],
        help="Default: models",
    )
    flags.add_framework(parser, "tensorflow; every model runs on all")
    parser.add_argument("--use-case", type=flags.use_case, metavar="NAME", help="Only its models")
    parser.add_argument("--verbose", action="store_true", default=None, help="Add their sources")
    parser.add_argument("--markdown", action="store_true", default=None, help=argparse.SUPPRESS)
    return parser
