"""Runs `roundel dlrm` beside PyTorch, TorchRec and the matrix-product roof, and writes tables.

Contenders take turns while the others are stopped. A ratio is the median over the rounds, so
compare only the figures of one run. A case needs up to 15 GiB; --rows makes it smaller.
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from shapes import ALPHA, BATCH, CASES, Case, cardinalities
from stepping import Contender, ContenderError, SideBySide

HERE = Path(__file__).resolve().parent
LAUNCHER = HERE.parents[1] / "python/roundel/bin/roundel"
CPUS = sorted(os.sched_getaffinity(0))
MIB = 2**20
# The peers keep freed memory and ask for huge pages, so that page faults do not slow them.
PEER_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "THP_MEM_ALLOC_ENABLE": "1",
    "OMP_NUM_THREADS": str(len(CPUS)),
}
LIBRARIES = ("openblas", "mkl", "onednn")
TARGETS = {"default": "85 %, 1.3", "small": "80 %, 1.4", "multi-hot": "85 %, 5"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="cases")
    parser.add_argument("--part", choices=["speed", "scaling"], help="one kind of table")
    parser.add_argument("--rounds", type=int, default=15, help="turns of each (default: 15)")
    parser.add_argument("--seconds", type=float, default=0.4, help="of a turn (default: 0.4)")
    parser.add_argument("--rows", type=int, default=10**6, help="of a table at most (1000000)")
    parser.add_argument("--torchrec", metavar="PYTHON", help="an interpreter that has TorchRec")
    parser.add_argument("--output", type=Path, help="also write the Markdown to this file")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.rows) < 1:
        parser.error("--rounds and --rows must be positive")
    return arguments


def trainer(case: Case, rows: int, ranks: int = 1) -> list[str]:
    flags = {
        "dataset_type": "synthetic",
        "synthetic_dataset_cardinalities": ",".join(map(str, cardinalities(rows))),
        "synthetic_dataset_hotness": case.hotness,
        "synthetic_dataset_alpha": ALPHA,
        "batch_size": BATCH,
        "valid_batch_size": BATCH,
        "bottom_mlp_dims": ",".join(map(str, case.bottom)),
        "top_mlp_dims": ",".join(map(str, case.top)),
        "embedding_dim": case.width,
        "optimizer": "adam" if case.adam else "sgd",
        "learning_rate": case.rate,
        "warmup_steps": 0,
        "cpu": True,
        "seed": 0,
        "print_freq": 1,
        "log_path": os.devnull,
    }
    command = [str(LAUNCHER), "dlrm", *(f"--{name}={value}" for name, value in flags.items())]
    return command if ranks == 1 else [*command, "-np", str(ranks)]


def start(stack: ExitStack, name: str, command: Sequence[str], cpus: Sequence[int]) -> Contender:
    variables = {} if command[0] == str(LAUNCHER) else PEER_VARIABLES
    contender = stack.enter_context(closing(Contender(name, command, cpus, variables)))
    contender.warm_up(3)
    return contender


def race(
    contenders: Sequence[Contender | SideBySide], arguments: argparse.Namespace
) -> list[list[float]]:
    """The step time of each contender in each round."""
    times: dict[Contender | SideBySide, list[float]] = {contender: [] for contender in contenders}
    for index in range(arguments.rounds):
        for contender in contenders[:: -1 if index % 2 else 1]:
            times[contender].append(contender.take_turn(arguments.seconds))
    return list(times.values())


def table_bytes(case: Case, rows: int) -> int:
    return sum(cardinalities(rows)) * case.width * case.planes * 4


def require_memory(arguments: argparse.Namespace) -> None:
    """Two sets of tables are alive beside a few interpreters, and three to measure scaling."""
    tables = max(table_bytes(CASES[name], arguments.rows) for name in arguments.only)
    needs = {"speed": 2.2 * tables + 3072 * MIB, "scaling": 3.1 * tables + 512 * MIB}
    needed = needs.get(arguments.part, max(needs.values()))
    free = int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024
    if needed > free:
        raise ContenderError(f"this needs {needed / MIB:,.0f} MiB of free memory; lower --rows")


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return median(other / own for own, other in zip(ours, theirs, strict=True))


def scaling(two: Sequence[float], one: Sequence[float], batches: int = 1) -> str:
    """The median, and the quartiles: a neighbour on either CPU slows a whole round."""
    ratios = sorted(batches * other / own for own, other in zip(two, one, strict=True))
    quarter = len(ratios) // 4
    return f"{median(ratios):.2f} ({ratios[quarter]:.2f} to {ratios[-1 - quarter]:.2f})"


def rate(times: Sequence[float]) -> str:
    return f"{BATCH / median(times):,.0f}"


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def table(heading: str, columns: str, rows: Sequence[str]) -> str:
    names = columns.split("; ")
    return "\n".join([heading, "", row(*names), row(*["---"] * len(names)), *rows, ""])


def measure_speed(name: str, arguments: argparse.Namespace) -> tuple[str, str]:
    """A row of the main table, and one of the libraries that compete for the roof."""
    case = CASES[name]

    def against(python: str, *peers: str) -> list[list[float]]:
        with ExitStack() as stack:
            script, rest = [python, str(HERE / "peers.py")], [name, str(arguments.rows)]
            others = [start(stack, peer, [*script, peer, *rest], CPUS) for peer in peers]
            return race([roundel, *others], arguments)

    # Of two ways to write it in PyTorch, each case takes the one that suits its bags.
    peers = ["pytorch-tables" if case.hotness > 1 else "pytorch-one-table", *LIBRARIES]
    peers += ["traffic"] * (case.hotness > 1)
    torchrec_rate = torchrec_ratio = "-"
    with ExitStack() as outer:
        roundel = start(outer, "roundel", trainer(case, arguments.rows), CPUS)
        ours, pytorch, *rest = against(sys.executable, *peers)
        if arguments.torchrec:
            again, torchrec = against(arguments.torchrec, "torchrec")
            torchrec_rate, torchrec_ratio = rate(torchrec), f"{speedup(again, torchrec):.2f}"
    products, traffic = dict(zip(LIBRARIES, rest, strict=False)), rest[len(LIBRARIES) :]
    best = min(LIBRARIES, key=lambda library: median(products[library]))
    roof = list(map(sum, zip(products[best], *traffic, strict=True)))
    rates = [rate(ours), rate(roof), rate(pytorch), torchrec_rate]
    ratios = [f"{speedup(ours, roof) * 100:.0f} %", f"{speedup(ours, pytorch):.2f}", torchrec_ratio]
    return row(name, *rates, *ratios, TARGETS[name]), row(name, *map(rate, products.values()))


def measure_scaling(name: str, arguments: argparse.Namespace) -> str:
    case = CASES[name]
    with ExitStack() as stack:
        alone = start(stack, "1 rank", trainer(case, arguments.rows), CPUS[:1])
        pair = start(stack, "2 ranks", trainer(case, arguments.rows, ranks=2), CPUS[:2])
        twin = start(stack, "a second run", trainer(case, arguments.rows), CPUS[1:2])
        one, two, apart = race([alone, pair, SideBySide(alone, twin)], arguments)
        peak = alone.peak_bytes()
    tables = table_bytes(case, arguments.rows)
    size, unit = re.findall(r"([\d.]+) ([KMG])iB", alone.output)[3]
    activations = float(size) * 1024 ** (1 + "KMG".index(unit))
    memory = [f"{amount / MIB:,.0f}" for amount in (tables, 1.1 * tables + activations, peak)]
    ratios = [scaling(two, one), scaling(apart, one, batches=2)]
    return row(name, rate(one), rate(two), *ratios, *memory)


def main() -> int:
    arguments = parse_arguments()
    if not LAUNCHER.exists():
        print("compare.py: run `make build` first", file=sys.stderr)
        return 2
    tables = []
    try:
        require_memory(arguments)
        if arguments.part != "scaling":
            heading = f"Samples a second on {len(CPUS)} CPUs, batch {BATCH}."
            columns = "Case; Roundel; Roof; PyTorch; TorchRec; Of the roof; Times PyTorch; "
            columns += "Times TorchRec; Targets"
            pairs = [measure_speed(name, arguments) for name in arguments.only]
            tables.append(table(heading, columns, [speeds for speeds, _ in pairs]))
            heading = "The matrix products alone. The roof takes the fastest."
            columns = "Case; OpenBLAS; MKL; oneDNN"
            tables.append(table(heading, columns, [libraries for _, libraries in pairs]))
        if arguments.part != "speed" and len(CPUS) > 1:
            heading = "One CPU for each rank, and the memory of one rank in MiB. The ceiling is "
            heading += "the ratio of two runs that do not communicate, at the pace of the slower."
            columns = "Case; 1 rank; 2 ranks; Ratio (target 1.85); Ceiling; "
            columns += "Tables and state; Allowed; Peak"
            rows = [measure_scaling(name, arguments) for name in arguments.only]
            tables.append(table(heading, columns, rows))
    except ContenderError as error:
        print(f"compare.py: {error}", file=sys.stderr)
        return 1
    print(text := "\n".join(tables))
    if arguments.output:
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
