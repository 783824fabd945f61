"""Times DLRM and DCNv2 on one GPU, in turn with the same models in PyTorch.

Both have the trainer's default widths, Criteo's tables and bf16 products. DCNv2's tables and their
moments take 50 GB, so the two cannot stay on the GPU together, and each turn is a new process.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

from shapes import CRITEO, GPU_ALPHA, cardinalities

import roundel

LAUNCHER = Path(roundel.__file__).parent / "bin" / "roundel"
#: Each turn prints the mean time of so many spans of steps, of which the first warms up.
SPANS = 4


def ours(network: str, arguments: argparse.Namespace) -> list[str]:
    flags = {
        "dataset_type": "synthetic",
        "synthetic_dataset_cardinalities": ",".join(map(str, cardinalities(arguments.rows))),
        "synthetic_dataset_hotness": 1,
        "synthetic_dataset_alpha": GPU_ALPHA,
        "synthetic_dataset_valid_batches": 1,
        "batch_size": arguments.batch,
        "valid_batch_size": arguments.batch,
        "max_steps": SPANS * arguments.steps,
        "print_freq": arguments.steps,
        "amp": True,
        "cpu": arguments.device == "cpu",
        "seed": 0,
        "log_path": os.devnull,
    }
    return [str(LAUNCHER), network, *(f"--{name}={value}" for name, value in flags.items())]


def theirs(network: str, arguments: argparse.Namespace) -> list[str]:
    sizes = arguments.rows, arguments.batch, arguments.steps, SPANS
    program = Path(__file__).with_name("gpu_peer.py")
    return [sys.executable, str(program), network, arguments.device, *map(str, sizes)]


def seconds_of_a_step(command: list[str], device: str) -> float:
    output = subprocess.check_output(command, text=True)
    if device == "cuda" and (surprise := re.search(r"Using the CPU.*|.*\(pinned\)", output)):
        raise SystemExit(f"the trainer is not wholly on the GPU: {surprise[0]}")
    times = re.findall(r"^step=.*step_time=([\d.]+)", output, re.M)
    return median(map(float, times[1:])) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=["dlrm", "dcnv2"])
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the benchmark itself")
    add("--rows", type=int, default=max(CRITEO), help="the most that a table has")
    add("--batch", type=int, default=65536)
    add("--steps", type=int, default=50, help="in each of a turn's spans")
    add("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    print("| Model | Roundel, samples/s | PyTorch, samples/s | Times PyTorch | By round |")
    print("|---|---|---|---|---|")
    for network in [arguments.only] if arguments.only else ["dlrm", "dcnv2"]:
        commands = ours(network, arguments), theirs(network, arguments)
        rounds = [
            [arguments.batch / seconds_of_a_step(each, arguments.device) for each in commands]
            for _ in range(arguments.rounds)
        ]
        own, peer = map(median, zip(*rounds, strict=True))
        ratios = [first / second for first, second in rounds]
        by_round = ", ".join(f"{each:.2f}" for each in ratios)
        print(f"| {network} | {own:,.0f} | {peer:,.0f} | {median(ratios):.2f} | {by_round} |")


if __name__ == "__main__":
    main()
