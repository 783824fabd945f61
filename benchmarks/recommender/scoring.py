"""Measures `roundel predict` on generated logs like Criteo's, and on a table of users and items.

    PYTHONPATH=python python benchmarks/recommender/scoring.py [--rows N]

Times are of the whole command: loading the model, and writing to the disk, are included. Cases
alternate, and each figure is a median.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from preparation import Case, generate_days, run_once

ROUNDEL = (sys.executable, "-m", "roundel")
MODELS = {
    "users and items": "--embedding_dim 16 --bottom_mlp_dims 16 --top_mlp_dims 64,1",
    "Criteo, small": "--embedding_dim 16 --bottom_mlp_dims 512,256,64,16 --top_mlp_dims 512,256,1",
}


def generate_table(path: Path, rows: int) -> Path:
    random = np.random.default_rng(0)
    columns = [random.integers(0, most, rows).tolist() for most in (50_000, 5_000, 10_000, 2)]
    with path.open("w") as file:
        file.write("user_id,item_id,price,clicked\n")
        file.writelines(f"{u},{i},{p / 100},{y}\n" for u, i, p, y in zip(*columns, strict=True))
    return path


def train(folder: Path, preparation: list[str | Path], flags: str) -> Path:
    """The weights do not matter to the speed, so a few steps do."""
    data, model = folder / "data", folder / "model"
    brief = "--max_steps 5 --batch_size 256 --optimizer sgd --learning_rate 0.1 --warmup_steps 0"
    for command in (
        ["data", *preparation, "--output", data],
        ["dlrm", "--dataset_path", data, "--save_checkpoint_path", model, *brief.split()],
    ):
        more = [*flags.split(), f"--log_path={folder}/log"] if command[0] == "dlrm" else []
        subprocess.run([*ROUNDEL, *map(str, command), *more], stdout=subprocess.DEVNULL, check=True)
    return model


def make_cases(scratch: Path, rows: int) -> list[tuple[Case, int]]:
    """Each with its rows."""
    table = generate_table(scratch / "table.csv", 10 * rows)
    days = generate_days(scratch / "logs", rows)
    logs = scratch / "logs.txt"
    logs.write_bytes(b"".join(day.read_bytes() for day in days))
    inputs: list[tuple[Path, int, list[str | Path]]] = [
        (table, 10 * rows, ["csv", "--train", table, "--label", "clicked"]),
        (logs, rows, ["criteo", *days]),
    ]
    cpus = sorted(os.sched_getaffinity(0))
    cases = []
    for (name, flags), (source, count, preparation) in zip(MODELS.items(), inputs, strict=True):
        model = train(scratch / source.name.replace(".", "_"), preparation, flags)
        command: list[str | Path] = [*ROUNDEL, "predict", "--model-dir", model, "--input", source]
        command += ["--output", scratch / "scores.csv"]
        size = source.stat().st_size
        cases += [(Case(name, command, size, each), count) for each in (cpus[:1], cpus)]
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=500_000, help="of logs; the table has 10 times")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="on the disk to measure")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.directory) as scratch:
        cases = make_cases(Path(scratch), flags.rows)
        rounds = [[run_once(case) for case, _ in cases] for _ in range(flags.repeats)]

    print(f"{'roundel predict':<18}cores       rows  rows a second  rows a CPU second")
    for (case, rows), timings in zip(cases, zip(*rounds, strict=True), strict=True):
        seconds, cpu = (statistics.median(values) for values in zip(*timings, strict=True))
        print(
            f"{case.name:<18}{len(case.cpus):>5}{rows:>11,}{rows / seconds:>15,.0f}"
            f"{rows / cpu:>19,.0f}"
        )


if __name__ == "__main__":
    main()
