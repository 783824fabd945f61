"""The commands train, eval, predict, benchmark and list, of `roundel` and of `tlt`.

Only a rank imports the code that does the work, so that help and usage errors come at once.
"""

import argparse
import copy
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import roundel
from roundel.errors import UsageError
from roundel.recipes import parsers
from roundel.recipes.flags import DATA_FLAGS, MODEL_FLAGS, Parser, check_data, collect, given
from roundel.recipes.framework import inherited, require
from roundel.recipes.inference import recommender
from roundel.recipes.listing import print_list
from roundel.recipes.models.description import find_saved_model
from roundel.recipes.ranks import on_all, say, warn
from roundel.recipes.starting import launch, launcher_flags, refuse_under_launcher, reporting

_Flags = argparse.Namespace

_TLT_HELP = """\
usage: tlt COMMAND [flags]

Roundel's transfer learning, under the name and with the flags of `tlt`.

  train      Train an image or text classifier from a pretrained model
  eval       Print the loss and accuracy of a trained model
  predict    Score images, texts, or the rows of a table
  benchmark  Time a model's forward pass
  export     Write a trained model as ONNX, a SavedModel or a Keras file
  list       List the models, use cases or frameworks

`tlt COMMAND --help` shows the flags of a command."""
_NOT_OFFERED = ("generate", "optimize", "quantize")


class _Command(NamedTuple):
    parser: Callable[[str], Parser]
    check: Callable[[_Flags], None]
    run: Callable[[_Flags], None]


def main(arguments: list[str], program: str = "roundel") -> int:
    """Runs the command that `arguments[0]` names, and returns the exit status.

    If the flags ask for ranks, the launcher takes this process over instead.
    """

    def dispatch() -> int:
        if arguments[0] == "list":
            print_list(parsers.listing(program).parse(arguments[1:]))
            return 0
        if arguments[0] == "predict":
            recommender.hand_over(arguments[1:])
        command, flags = _parse(arguments, program)
        typed = given(flags, "np", "hostfile", "nnodes", "nproc_per_node", "max_restarts")
        ranks = launcher_flags(copy.copy(flags))  # It fills in counts for the ranks that it starts.
        command.check(flags)
        roundel.init()
        refuse_under_launcher(["-np" if each == "--np" else each for each in typed])
        if ranks is not None and roundel.size() == 1:
            launch(["--no-prefix", *ranks], "roundel.recipes", arguments)
        return _run_here(command, flags)

    try:
        return reporting(f"{program} {arguments[0]}", dispatch)
    except SystemExit as stop:  # Of --help.
        return int(stop.code or 0)


def as_rank(arguments: list[str]) -> int:
    def run() -> int:
        if arguments[0] == "predict":
            recommender.hand_over(arguments[1:], is_own_rank=True)
        command, flags = _parse(arguments, "roundel")
        launcher_flags(flags)
        command.check(flags)
        roundel.init()
        return _run_here(command, flags)

    return reporting(f"roundel {arguments[0]}", run)


def tlt() -> NoReturn:
    arguments = sys.argv[1:]
    if not arguments:
        print(_TLT_HELP, file=sys.stderr)
        sys.exit(2)
    if arguments[0] in ("-h", "--help", "--version"):
        print(f"tlt (Roundel {roundel.__version__})" if arguments[0] == "--version" else _TLT_HELP)
        sys.exit(0)
    if arguments[0] == "export":
        sys.exit(importlib.import_module("roundel.export.cli").main(arguments[1:], "tlt"))
    sys.exit(main(arguments, "tlt"))


def _parse(arguments: Sequence[str], program: str) -> tuple[_Command, _Flags]:
    if arguments[0] not in _COMMANDS:
        problem = "Roundel does not offer it" if arguments[0] in _NOT_OFFERED else "no such command"
        raise UsageError(f"{problem}; there are {', '.join(_COMMANDS)}, export and list")
    command = _COMMANDS[arguments[0]]
    return command, command.parser(program).parse(arguments[1:])


def _run_here(command: _Command, flags: _Flags) -> int:
    if command.run is _predict:
        recommender.announce_keras_model()
    if flags.use_horovod:
        warn("--use_horovod has no effect: Roundel's launcher starts the ranks in either case")
    on_all(lambda: require("keras", "PIL"))
    command.run(flags)
    return 0


def data_options(flags: _Flags) -> Any:
    from roundel.recipes.data.sources import DataOptions
    from roundel.recipes.data.tables import TableOptions

    return collect(DataOptions, flags, table=collect(TableOptions, flags))


def session_of(flags: _Flags) -> dict[str, Any]:
    """What the session log keeps of the command."""
    chosen = {key: value for key, value in vars(flags).items() if value is not None}
    chosen["output_directory"] = chosen.pop("output_dir")
    return {**chosen, "distributed": roundel.size() > 1 or chosen.get("distributed", False)}


def _check_train(flags: _Flags) -> None:
    check_data(flags)
    flags.framework = flags.framework or inherited()
    if flags.ipex_optimize and flags.framework != "pytorch":
        raise UsageError("--ipex-optimize is for PyTorch")


def _train(flags: _Flags) -> None:
    from roundel.recipes.models.network import ModelOptions
    from roundel.recipes.training.command import train
    from roundel.recipes.training.options import TrainOptions

    if flags.ipex_optimize:
        warn("--ipex-optimize has no effect: Intel's extension for PyTorch is not used")
    if flags.scaling == "strong" and flags.batch_denom:
        warn("--batch-denom has no effect with strong scaling")
    echoed = {
        "Model name": flags.model_name,
        "Framework": flags.framework,
        "Dataset name": flags.dataset_name,
        "Training epochs": flags.epochs,
        "Dataset dir": flags.dataset_dir,
        "Dataset file": flags.dataset_file,
        "Output directory": flags.output_dir,
        "Distributed": True if flags.np or roundel.size() > 1 else None,
        "Number of nodes": flags.nnodes,
        "Number of processes per node": flags.nproc_per_node,
        "hostfile": flags.hostfile,
    }
    say("\n".join(f"{title}: {value}" for title, value in echoed.items() if value is not None))
    options = collect(TrainOptions, flags)
    train(collect(ModelOptions, flags), data_options(flags), options, session_of(flags))


def _check_model_dir(flags: _Flags) -> None:
    if not flags.hostfile:  # This host need not be one of those.
        find_saved_model(flags.model_dir)


def _check_evaluate(flags: _Flags) -> None:
    recommender.refuse_checkpoint(flags.model_dir, "eval")
    check_data(flags)
    _check_model_dir(flags)


def _evaluate(flags: _Flags) -> None:
    from roundel.recipes.inference.evaluate import evaluate

    if flags.model_name:
        warn("--model-name has no effect: the model's folder says which it is")
    evaluate(flags.model_dir, flags.framework, data_options(flags), flags.split, flags.batch_size)


def _check_predict(flags: _Flags) -> None:
    try:
        _check_model_dir(flags)
    except UsageError as error:
        if not flags.model_dir.exists():
            raise
        raise UsageError(f"{error}; nor is it a checkpoint of `roundel dlrm` or `dcnv2`") from None
    if flags.model_dir.exists() and (stray := given(flags, *recommender.FLAGS)):
        raise UsageError(f"{stray[0]} is for a recommender, and {flags.model_dir} is not one")


def _predict(flags: _Flags) -> None:
    from roundel.recipes.data.tables import TableOptions
    from roundel.recipes.inference.predict import predict

    table = collect(TableOptions, flags)
    batch_size = flags.batch_size or 32
    predict(flags.model_dir, flags.framework, flags.input, table, flags.output, batch_size)


def _check_benchmark(flags: _Flags) -> None:
    if (flags.model_dir is None) == (flags.model_name is None):
        raise UsageError("give either --model-dir or --model-name")
    if flags.model_dir is None:
        if stray := given(flags, *DATA_FLAGS):
            raise UsageError(f"{stray[0]} needs --model-dir; a named model gets synthetic inputs")
        return
    recommender.refuse_checkpoint(flags.model_dir, "inference")
    if stray := given(flags, *MODEL_FLAGS):
        raise UsageError(f"{stray[0]} needs --model-name; a trained model has its own")
    if given(flags, *DATA_FLAGS):
        check_data(flags)
    _check_model_dir(flags)


def _benchmark(flags: _Flags) -> None:
    from roundel.recipes.inference import benchmark
    from roundel.recipes.models.network import ModelOptions

    options = collect(benchmark.BenchmarkOptions, flags)
    if flags.model_dir is None:
        benchmark.benchmark_named(collect(ModelOptions, flags), options)
    else:
        data = data_options(flags) if given(flags, *DATA_FLAGS) else None
        benchmark.benchmark_saved(flags.model_dir, data, options)


_COMMANDS = {
    "train": _Command(parsers.train, _check_train, _train),
    "eval": _Command(parsers.evaluate, _check_evaluate, _evaluate),
    "predict": _Command(parsers.predict, _check_predict, _predict),
    "benchmark": _Command(parsers.benchmark, _check_benchmark, _benchmark),
}
