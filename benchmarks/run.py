"""Runs Roundel beside two MPIs, Horovod, TorchRec and Gloo, and writes tables and a plot.

Contenders take turns in short blocks while the others are stopped, so compare only the figures
of one run. `scripts/install-peers` installs all but Gloo; those that are missing are skipped.
"""

import argparse
import json
import os
import platform
import re
import signal
import sys
import textwrap
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from subprocess import CalledProcessError

from driver import cases, report
from driver.contenders import LAUNCHER, PACKAGE_ROOT, PEERS
from driver.isolation import leave_the_network
from driver.jobs import BenchmarkError
from driver.results import Results
from driver.session import Session


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=textwrap.fill(f"cases: {', '.join(cases.CASES)}"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--ranks", type=int, default=2, help="on one host, from 2 to 512 (default: 2)"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        metavar="CASE",
        help="cases, as in torch:wide, allreduce or 4MiB; or the suites " + ", ".join(cases.SUITES),
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=PEERS,
        help="those to run (default: all); with no name, Roundel runs alone",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--rounds", type=int, help="of every timed case (default: 10 to 48)")
    length.add_argument("--quick", action="store_true", help="3 rounds, for a rough look")
    parser.add_argument(
        "--output",
        type=Path,
        default=PACKAGE_ROOT.parent / "build" / "bench",
        metavar="FOLDER",
        help="for results.md, results.json and results.png (default: build/bench)",
    )
    arguments = parser.parse_args()
    if not 2 <= arguments.ranks <= 512:
        parser.error(f"--ranks is {arguments.ranks} but must be from 2 to 512")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds} but must be at least 1")
    if not LAUNCHER.exists():
        parser.error(f"{LAUNCHER} is missing; run `make build`")
    try:
        arguments.cases = cases.select(arguments.only or cases.SUITES)
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return arguments


def describe(session: Session) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    placement = session.placement
    return {
        "Machine": f"{len(os.sched_getaffinity(0))} {processor} CPUs",
        "Ranks": str(len(placement.cpus)),
        "CPUs by rank": ", ".join(map(str, placement.cpus)),
        "Settings for all": f"`{' '.join(f'{k}={v}' for k, v in placement.variables.items())}`",
        "Arguments": f"`{' '.join(sys.argv[1:])}`" if sys.argv[1:] else "none",
    }


def write(results: Results, folder: Path) -> None:
    # Matplotlib starts threads, and a process that has any cannot enter a user namespace.
    from driver import plot

    text = report.markdown(results)
    (folder / "results.md").write_text(text, encoding="utf-8")
    (folder / "results.json").write_text(json.dumps(asdict(results), indent=1) + "\n")
    plot.draw(results, folder / "results.png")
    print(f"\n{text}\nThe results are in {folder}")


def main() -> int:
    arguments = parse_arguments()
    leave_the_network()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        session = Session(arguments.ranks, arguments.peers, arguments.rounds, arguments.quick)
    except CalledProcessError as error:
        return error.returncode  # The launcher has said what is wrong.
    results = session.results
    results.setup |= describe(session)
    failure = None
    with closing(session):
        for case in arguments.cases:
            start = time.monotonic()
            try:
                if samples := cases.CASES[case](session):
                    results.samples[case] = samples
                session.release()
            except (BenchmarkError, KeyboardInterrupt) as error:
                failure = f"{case}: {str(error) or 'interrupted'}"
                results.setup["Incomplete"] = f"the run ended in {case}"
                break
            print(f"{case} took {time.monotonic() - start:.1f} s", flush=True)
    write(results, arguments.output)
    if failure:
        print(failure, file=sys.stderr)
    return 1 if failure else 0


if __name__ == "__main__":
    sys.exit(main())
