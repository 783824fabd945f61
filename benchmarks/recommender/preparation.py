"""Measures `roundel data criteo` on generated logs with the shape of Criteo's terabyte.

    PYTHONPATH=python python benchmarks/recommender/preparation.py [--rows N] [--json FILE]

Times are of the whole command, writing to the disk included. Contenders alternate, and each figure
is a median. The peer is awk, which only counts the vocabularies: a small part of the work.
"""

import argparse
import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# Distinct values in each column of the full logs.
CARDINALITIES = (
    *(227605432, 39061, 3067956, 405283, 11, 2209, 11939, 155, 4, 977, 15, 292775614, 17296),
    *(40790948, 187188510, 590152, 12974, 109, 37, 7425, 20266, 4, 7123, 1544, 64, 130229467),
)
ALPHA = 1.05
DAYS = 5
MISSING = 0.1
COUNT_IN_AWK = "{ for (i = 15; i <= 40; i++) seen[i, $i]++ } END { print length(seen) }"
TARGET_MEGABYTES_PER_SECOND = 100

Bytes = NDArray[np.uint8]


def spell(values: NDArray[np.uint32], base: int, padded: bool) -> Bytes:
    """Eight digits and a tab for each value, with a zero byte for each digit that is left out."""
    field = np.full((9, len(values)), ord("\t"), np.uint8)
    digits = np.frombuffer(b"0123456789abcdef", np.uint8)
    for place in range(8):
        field[7 - place] = digits[values % base] * ((values > 0) | (padded or place == 0))
        values = values // base
    return field


def generate_lines(random: np.random.Generator, rows: int) -> bytes:
    fields = [
        spell(np.minimum(random.lognormal(column % 7, 2, rows), 9e7).astype(np.uint32), 10, False)
        for column in range(13)
    ]
    for column, cardinality in enumerate(CARDINALITIES):
        span = (cardinality + 1) ** (1 - ALPHA) - 1
        ranks = ((random.random(rows) * span + 1) ** (1 / (1 - ALPHA))).astype(np.uint32)
        hashes = (ranks + np.uint32(column)) * np.uint32(0x85EBCA6B)
        fields.append(spell((hashes ^ hashes >> 15) * np.uint32(0xC2B2AE35), 16, True))
    for field in fields:
        field[:8] *= random.random(rows, np.float32) >= MISSING
    fields[-1][8] = ord("\n")
    labels = spell((random.random(rows) < 0.03).astype(np.uint32), 10, False)
    return np.concatenate([labels, *fields]).T.tobytes().replace(b"\0", b"")


def generate_days(directory: Path, rows: int) -> list[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(rows)
    days = [directory / f"day_{day}" for day in range(DAYS)]
    for day in days:
        with day.open("wb") as file:
            for done in range(0, rows // DAYS, 20_000):
                file.write(generate_lines(random, min(20_000, rows // DAYS - done)))
            os.fsync(file.fileno())
    return days


def compress(day: Path) -> Path:
    packed = day.with_suffix(".gz")
    packed.write_bytes(gzip.compress(day.read_bytes(), compresslevel=1))
    return packed


@dataclass
class Case:
    name: str
    command: list[str | Path]
    text_bytes: int
    cpus: list[int]


@dataclass
class Result:
    name: str
    cores: int
    megabytes: float
    seconds: float
    cpu_seconds: float
    megabytes_per_second_per_core: float


def run_once(case: Case) -> tuple[float, float]:
    """Returns the wall and CPU seconds."""
    before, start = os.times(), time.perf_counter()
    subprocess.run(
        case.command,
        stdout=subprocess.DEVNULL,
        check=True,
        preexec_fn=lambda: os.sched_setaffinity(0, case.cpus),
    )
    seconds, after = time.perf_counter() - start, os.times()
    cpu = (after.children_user + after.children_system) - (
        before.children_user + before.children_system
    )
    return seconds, cpu


def make_cases(directory: Path, rows: int, output: Path) -> list[Case]:
    package = find_spec("roundel")
    if package is None or package.origin is None:
        sys.exit("Run `make build`, and set PYTHONPATH=python.")
    launcher = Path(package.origin).parent / "bin" / "roundel"
    prepare: list[str | Path] = [launcher, "data", "criteo", "--output", output]
    small = generate_days(directory / "small", rows // 10)
    large = generate_days(directory / "large", rows)
    small_bytes, large_bytes = (sum(day.stat().st_size for day in days) for days in (small, large))
    cpus = sorted(os.sched_getaffinity(0))
    every_value = "--frequency_threshold=0"
    cases = [
        Case("a tenth of the rows", [*prepare, *small], small_bytes, cpus[:1]),
        Case("all rows", [*prepare, *large], large_bytes, cpus[:1]),
        Case("all rows, all cores", [*prepare, *large], large_bytes, cpus),
        Case("all rows, threshold 0", [*prepare, every_value, *large], large_bytes, cpus[:1]),
        Case("a tenth, gzip", [*prepare, *map(compress, small)], small_bytes, cpus[:1]),
    ]
    if awk := shutil.which("awk"):
        count: list[str | Path] = [awk, "-F", "\t", COUNT_IN_AWK, *small]
        cases.append(Case("a tenth, counted by awk", count, small_bytes, cpus[:1]))
    return cases


def measure(cases: list[Case], output: Path, repeats: int) -> list[Result]:
    timings: list[list[tuple[float, float]]] = [[] for _ in cases]
    for _ in range(repeats):
        for case, timing in zip(cases, timings, strict=True):
            shutil.rmtree(output, ignore_errors=True)
            timing.append(run_once(case))
    results = []
    for case, timing in zip(cases, timings, strict=True):
        seconds, cpu = (statistics.median(values) for values in zip(*timing, strict=True))
        megabytes, cores = case.text_bytes / 1e6, len(case.cpus)
        results.append(
            Result(case.name, cores, megabytes, seconds, cpu, megabytes / seconds / cores)
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=3_000_000, help="about 240 bytes each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="on the disk to measure")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.directory) as scratch:
        output = Path(scratch) / "prepared"
        results = measure(make_cases(Path(scratch), flags.rows, output), output, flags.repeats)

    print(f"{'Criteo preparation':<26}cores      MB  seconds  CPU seconds  MB/s a core")
    for result in results:
        print(
            f"{result.name:<26}{result.cores:>5}{result.megabytes:>8.0f}{result.seconds:>9.2f}"
            f"{result.cpu_seconds:>13.2f}{result.megabytes_per_second_per_core:>13.0f}"
        )
    print(f"The target is {TARGET_MEGABYTES_PER_SECOND} MB/s a core.")
    print(f"Ten times the rows take {results[1].seconds / results[0].seconds:.1f} times as long.")
    if flags.json:
        flags.json.write_text(json.dumps([asdict(result) for result in results], indent=2) + "\n")


if __name__ == "__main__":
    main()
