"""Holds transfer learning and inference to their targets, on real data and pretrained models.

python benchmarks/recipes/acceptance.py --data DIR [--only flowers banking77 features predict]

DIR holds flowers/, with one folder a class, and banking77/, with train.csv and test.csv.
Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

IMAGE_MODEL = "timm/resnet18.a1_in1k"
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDEL = (sys.executable, "-m", "roundel")
TIMEOUT_SECONDS = 4 * 3600


class Finding(NamedTuple):
    subject: str
    value: float
    lowest: float | None = None
    highest: float | None = None

    @property
    def is_met(self) -> bool:
        if self.lowest is not None:
            return self.value >= self.lowest
        return self.highest is None or self.value <= self.highest

    def __str__(self) -> str:
        if self.lowest is None and self.highest is None:
            return f"| {self.subject} | {self.value:.4g} | | |"
        target = f"at most {self.highest:g}" if self.lowest is None else f"at least {self.lowest:g}"
        verdict = "met" if self.is_met else "MISSED"
        return f"| {self.subject} | {self.value:.4g} | {target} | {verdict} |"


def timed(*command: object) -> tuple[str, float]:
    """The command's output, and the seconds from its start to its exit."""
    words = list(map(str, command))
    started = time.perf_counter()
    done = subprocess.run(
        words, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout, time.perf_counter() - started


class Acceptance:
    def __init__(self, flags: argparse.Namespace, scratch: Path) -> None:
        self._flags = flags
        self._scratch = scratch
        self._flowers = flags.data.resolve() / "flowers"
        self._image_model: Path | None = None

    def _train(self, *flags: object) -> tuple[Path, dict[str, Any], float]:
        out, seconds = timed(*ROUNDEL, "train", "--output-dir", self._scratch, *flags)
        saved = Path(out.split("Saved model directory: ")[1].strip())
        return saved, json.loads((saved / "metrics.json").read_text()), seconds

    def _train_flowers(self, ranks: int, epochs: int) -> tuple[float, float]:
        flags = "--model-name", IMAGE_MODEL, "--dataset-dir", self._flowers
        self._image_model, metrics, seconds = self._train(*flags, "--epochs", epochs, "-np", ranks)
        return metrics["val_accuracy"], seconds

    def flowers(self) -> Iterator[Finding]:
        alone, _ = self._train_flowers(ranks=1, epochs=10)  # This one also pays for the download.
        rounds = [
            (self._train_flowers(2, epochs=10), self._train_flowers(2, epochs=1))
            for _ in range(self._flags.rounds)
        ]
        accuracy = rounds[0][0][0]
        ratio = statistics.median(ten[1] / one[1] for ten, one in rounds)
        yield Finding("flowers: validation accuracy on 2 ranks", accuracy, lowest=0.8)
        yield Finding("flowers: difference from 1 rank", abs(accuracy - alone), highest=0.03)
        yield Finding("flowers: time of 10 epochs over that of 1", ratio, highest=1.5)
        yield Finding("flowers: seconds for 10 epochs", statistics.median(x[1] for x, _ in rounds))

    def banking77(self) -> Iterator[Finding]:
        _, metrics, seconds = self._train(
            *("--model-name", TEXT_MODEL, "--dataset-dir", self._flags.data / "banking77"),
            *("--dataset-file", "train.csv", "--validation-file", "test.csv"),
            *("--fine-tune", "--epochs", 2, "-np", 2),
        )
        # The test set steers nothing: this is the last epoch, and not the best.
        yield Finding("banking77: test accuracy", metrics["val_accuracy"], lowest=0.9)
        yield Finding("banking77: seconds", seconds)

    def features(self) -> Iterator[Finding]:
        # KerasHub's BERT takes the tanh form of GELU, and that of transformers the exact one.
        limits = {IMAGE_MODEL: 1e-4, TEXT_MODEL: 1e-2}
        out, _ = timed(sys.executable, Path(__file__).with_name("features.py"), *limits)
        for each in (json.loads(line) for line in out.splitlines() if line.startswith("{")):
            subject = f"{each['model']}: relative error of the features"
            yield Finding(subject, each["relative_error"], highest=limits[each["model"]])

    def predict(self) -> Iterator[Finding]:
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) < 2:
            sys.exit("predict needs 2 cores")
        if self._image_model is None:
            self._train_flowers(ranks=2, epochs=1)
        listing = self._scratch / "inputs.txt"
        photos = sorted(self._flowers.glob("*/*.jpg")) * self._flags.copies
        listing.write_text("".join(f"{each}\n" for each in photos))

        def run(ranks: int) -> tuple[float, float]:
            out, whole = timed(
                *("taskset", "-c", ",".join(map(str, cores[:ranks])), *ROUNDEL, "predict"),
                *("--model-dir", self._image_model, "--input", listing, "-np", ranks),
                *("--output", self._scratch / f"{ranks}.csv"),
            )
            running = float(re.findall(r" in ([\d.]+) s ", out)[-1])
            print(f"predict on {ranks} rank(s): {running:.1f} s of {whole:.1f}", file=sys.stderr)
            return running, whole

        rounds = [(run(1), run(2)) for _ in range(self._flags.rounds)]
        running, whole = (statistics.median(a[at] / b[at] for a, b in rounds) for at in (0, 1))
        one, two = ((self._scratch / f"{n}.csv").read_bytes().splitlines() for n in (1, 2))
        differing = sum(a != b for a, b in zip(one, two, strict=True))
        subject = f"predict, {len(photos)} images"
        yield Finding(f"{subject}: speed-up of 2 ranks, once loaded", running, lowest=1.8)
        yield Finding(f"{subject}: speed-up of the whole command", whole)
        for ranks, runs in enumerate(zip(*rounds, strict=True), 1):
            rate = statistics.median(len(photos) / inner for inner, _ in runs)
            rest = statistics.median(outer - inner for inner, outer in runs)
            yield Finding(f"{subject}: images a second on {ranks} rank(s)", rate)
            yield Finding(f"{subject}: seconds to start and end {ranks} rank(s)", rest)
        yield Finding(f"{subject}: rows that differ", differing, highest=0)


def main() -> int:
    runs = ["flowers", "banking77", "features", "predict"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="Holds flowers and banking77")
    parser.add_argument("--only", nargs="+", choices=runs, default=runs)
    parser.add_argument("--rounds", type=int, default=3, help="Pairs of runs for each time ratio")
    parser.add_argument(
        "--copies", type=int, default=10, help="Times that predict takes each photo"
    )
    flags = parser.parse_args()
    if min(flags.rounds, flags.copies) < 1:
        parser.error("--rounds and --copies must be at least 1")

    all_met = True
    print("| Measure | Value | Target | |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        acceptance = Acceptance(flags, Path(scratch))
        for name in flags.only:
            for finding in getattr(acceptance, name)():
                print(finding, flush=True)
                all_met &= finding.is_met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
