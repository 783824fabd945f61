"""The benchmarks run, reject wrong results and do their sums right. Nothing here tests speed."""

import json
import math
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from harness import ROOT

sys.path.append(str(ROOT / "benchmarks"))

from driver import cases, grid, report
from driver.results import Estimate, Results
from driver.session import turn_order
from driver.targets import TARGETS
from workloads import collectives
from workloads.resnet import gradient_shapes

MIB = 2**20
OURS = "Roundel in torch.distributed"


def run(program, *arguments, cache, **variables):
    return subprocess.run(
        [*program, *arguments],
        env={**os.environ, "ROUNDEL_DEV_CACHE": str(cache), **variables},
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )


def benchmark(folder, *arguments):
    """Peers are looked for in the folder, so the installed ones stay out."""
    program = [sys.executable, ROOT / "benchmarks" / "run.py", "--output", folder]
    return run(program, *arguments, cache=folder)


def samples_in(folder):
    return json.loads((folder / "results.json").read_text())["samples"]


@pytest.mark.long
def test_a_quick_run_measures_roundel_and_names_the_missing_peers(tmp_path):
    only = ["4B", "4MiB", "resnet50", "idle", "memory:100MiB"]
    peers = ["openmpi", "horovod"]
    done = benchmark(tmp_path, "--quick", "--ranks", "3", "--only", *only, "--peers", *peers)
    assert done.returncode == 0, done.stderr

    samples = samples_in(tmp_path)
    assert list(samples) == cases.select(only)
    assert set(samples["allreduce:4B"]) == {
        "Roundel",
        "Roundel, only staging",
        "Roundel in torch.distributed",
        "Local a += b",
    }
    assert len(samples["alltoall:4MiB"]["Roundel"]) == 3
    assert min(samples.pop("pingpong:4MiB")["Roundel in torch.distributed"]) > 0
    assert all(min(each["Roundel"]) > 0 for each in samples.values())
    text = (tmp_path / "results.md").read_text()
    assert all(f"install-peers {peer}" in text for peer in peers)
    assert "not measured" in text
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_a_quick_run_trains_every_model(tmp_path):
    done = benchmark(tmp_path, "--quick", "--only", "training")
    assert done.returncode == 0, done.stderr
    samples = samples_in(tmp_path)
    for case in report.TRAINING_CASES:
        assert {"Roundel", "Roundel, alone"} <= set(samples[case])
    assert {"Bare allreduce", "DDP on Roundel", "DDP on Gloo"} <= set(samples["torch:wide"])
    for case in cases.TOOL_CASES:
        assert set(samples[case]) == {OURS, f"{OURS}, alone", "Gloo", "Gloo, alone"}


def test_a_ping_pong_is_measured_beside_gloo(tmp_path):
    done = benchmark(tmp_path, "--quick", "--only", "pingpong")
    assert done.returncode == 0, done.stderr
    labels = {case: set(series) for case, series in samples_in(tmp_path).items()}
    assert labels == {"pingpong:8B": {OURS, "Gloo"}, "pingpong:4MiB": {OURS, "Gloo"}}


def test_two_hosts_are_measured_beside_raw_mpi(tmp_path, cluster):
    done = benchmark(tmp_path, "--quick", "--only", "openmpi:4B", "mpich:4B", "openmpi:wire")
    assert done.returncode == 0, done.stderr
    samples = samples_in(tmp_path)
    assert set(samples["openmpi:4B"]) == set(samples["mpich:4B"]) == {"Roundel", "Raw MPI"}
    # Each of two hosts sends half of the array to be summed, and then its half of the sum.
    sent = [each / (16 * MIB) for (each,) in samples["openmpi:wire"].values()]
    assert sent == pytest.approx([1, 1, 0.5], rel=0.05)


@pytest.mark.long
def test_a_quick_run_trains_across_a_shaped_link(tmp_path, cluster):
    done = benchmark(tmp_path, "--quick", "--only", "openmpi:torch", "mpich:tensorflow")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "results.md").read_text().count("Communication hidden") == 2


def test_two_hosts_are_skipped_with_the_reason_where_they_cannot_be_made(tmp_path):
    program = [sys.executable, ROOT / "benchmarks" / "run.py", "--output", tmp_path]
    done = run(program, "--only", "mpich", cache=tmp_path, PATH=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert samples_in(tmp_path) == {}
    assert re.search(
        r"Skipped .* on 2 hosts.*: .*test hosts", (tmp_path / "results.md").read_text()
    )


def test_a_failing_contender_ends_the_run_with_its_error(tmp_path):
    programs = tmp_path / "peers" / "openmpi" / "bin"
    programs.mkdir(parents=True)
    for program in (programs / "python", programs / "mpirun"):
        program.write_text("#!/bin/sh\necho a broken installation >&2\nexit 1\n")
        program.chmod(0o755)
    done = benchmark(tmp_path, "--only", "4B")
    assert done.returncode == 1
    assert "Open MPI did not start" in done.stderr
    assert "a broken installation" in done.stderr
    assert "Incomplete" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "4B", "5B"], "no case matches '5B'"),
        (["--ranks", "1"], "from 2 to 512"),
        (["--rounds", "0"], "at least 1"),
        (["--rounds", "5", "--quick"], "not allowed with"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, message):
    done = benchmark(tmp_path, *arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_filters():
    assert cases.select(["wide"]) == ["torch:wide", "tensorflow:wide"]
    assert cases.select(["torch:deep", "1GiB"]) == ["memory:1GiB", "torch:deep"]
    assert "torch:allreduce" not in cases.select(["allreduce", "collectives"])
    assert cases.select(cases.SUITES) == list(cases.CASES)
    assert cases.select(["4B", "mpich:4MiB"]) == ["allreduce:4B", "mpich:4MiB"]
    assert cases.select(["wire"]) == ["openmpi:wire", "mpich:wire"]
    assert len(cases.select(["overlap"])) == 4
    assert cases.select(["fsdp2", "8B"]) == ["pingpong:8B", "tools:fsdp2"]
    assert "recommender" not in cases.select(["collectives", "training", "hosts"])
    assert {target.case for target in TARGETS} <= set(cases.CASES)


def test_turns_rotate_and_groups_stay_together():
    orders = ["".join(turn_order(["abc", "", "XY"], index)) for index in range(3)]
    assert orders == ["abcXY", "YXbca", "XYcab"]


def test_a_ratio_pairs_the_rounds():
    # The ratio of the medians would be 3.
    results = Results(samples={"case": {"a": [2, 30, 40], "b": [1, 10, 40]}})
    assert results.ratio("case", "a", "b") == Estimate(2, 1.5, 2.5)
    assert results.ratio("case", "a", "absent") is None


def test_added_times_are_compared_within_each_round():
    series = {"a": [11, 26], "a, alone": [10, 20], "b": [34, 48], "b, alone": [30, 40]}
    results = Results(samples={"case": series})
    assert results.added_time("case", "a", "b") == Estimate(0.5, 0.375, 0.625)
    assert results.added_time("case", "a", "absent") is None


def test_the_summary_of_the_grid_is_filed_under_no_cell():
    samples = {case: {"Roundel": [1.0], "Open MPI": [2.0]} for case in grid.CELLS}
    targets = (
        report.markdown(Results(samples=samples)).partition("## Targets")[2].partition("##")[0]
    )
    rows = [line.split("|") for line in targets.splitlines() if line.startswith("| ")]
    assert [(row[1].strip(), row[5].strip()) for row in rows[1:]] == [("grid", "met")] * 2


def test_the_report_judges_made_up_timings():
    samples = {
        "allreduce:4B": {"Roundel": [3e-6], "Open MPI": [1e-6], "Horovod": [1.2e-3]},
        "allreduce:4MiB": {"Roundel": [2.0], "Roundel, only staging": [4.0], "Open MPI": [3.0]},
        "allreduce:1KiB": {"Roundel in torch.distributed": [2.0], "Gloo": [5.0]},
        "broadcast:4MiB": {"Roundel": [1.0]},
        "idle:waiting": {"Roundel": [0.01]},
        "memory:1GiB": {"Roundel": [32 * MIB]},
        "torch:wide": {"Roundel": [0.05], "Roundel, alone": [0.045], "Bare allreduce": [0.004]},
        "mpich:100MiB": {"Roundel": [1.2], "Raw MPI": [1.0]},
        "mpich:wire": {"1 rank a host": [8], "2 ranks a host": [16], "2 ranks a host, fp16": [8]},
        "mpich:torch": {"Roundel": [1.5], "Roundel, alone": [1.0], "Bare allreduce": [1.25]},
    }
    text = report.markdown(Results(samples=samples)).replace("\N{MULTIPLICATION SIGN}", "x")
    targets = text.partition("## Targets")[2].partition("##")[0]
    rows = [line.split("|") for line in targets.splitlines() if line.startswith("| ")]
    assert [[cell.strip() for cell in (row[1], *row[3:6])] for row in rows[1:]] == [
        ["allreduce:4B", "at least 100x", "400x", "met"],
        ["allreduce:4B", "at most 2.00x", "3.00x", "missed"],
        ["allreduce:4MiB", "at least 1.50x", "1.50x", "met"],
        ["allreduce:4MiB", "at least 1.20x", "0.75x", "missed"],
        ["allreduce:4B", "at least 3.00x", "-", "not measured"],
        ["allreduce:1KiB", "at least 3.00x", "2.50x", "missed"],
        ["allreduce:4MiB", "at least 3.00x", "-", "not measured"],
        ["broadcast:4MiB", "at least 1.00x", "-", "not measured"],
        ["idle:waiting", "under 1.00 %", "1.00 %", "missed"],
        ["memory:1GiB", "at most 32.0 MiB", "32.0 MiB", "met"],
        ["torch:wide", "at least 0.930", "0.900", "missed"],
        ["torch:wide", "at most 0.50x", "-", "not measured"],
        ["torch:wide", "at most 1.30x", "1.25x", "met"],
        ["mpich:100MiB", "at most 1.10x", "1.20x", "missed"],
        ["mpich:wire", "at most 1.02x", "2.00x", "missed"],
        ["mpich:wire", "at most 0.51x", "0.50x", "met"],
        ["mpich:torch", "at least 50.0 %", "60.0 %", "met"],
    ]
    assert "3.00 µs" in text
    assert "1.20 ms" in text


def test_the_report_compares_the_back_ends():
    alone = {f"{OURS}, alone": [0.1], "Gloo, alone": [0.2]}
    samples = {
        "pingpong:8B": {OURS: [1e-5], "Gloo": [4e-5]},
        "pingpong:4MiB": {OURS: [1e-3], "Gloo": [2e-3]},
        "tools:trainer": {OURS: [0.11], "Gloo": [0.24], **alone},
        "tools:fsdp2": {OURS: [0.12], "Gloo": [0.24], **alone},
    }
    text = report.markdown(Results(samples=samples)).replace("\N{MULTIPLICATION SIGN}", "x")
    lines = [line for line in text.splitlines() if line.startswith(("| pingpong", "| tools"))]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert [row[2:] for row in rows[:4]] == [
        ["at least 3.00x", "4.00x", "met"],
        ["at least 3.00x", "2.00x", "missed"],
        ["at most 0.33x", "0.25x", "met"],
        ["at most 0.33x", "0.50x", "missed"],
    ]
    assert rows[4:] == [
        ["pingpong:8B", "10.0 µs", "40.0 µs", "4.00x"],
        ["pingpong:4MiB", "1.00 ms", "2.00 ms", "2.00x"],
        ["tools:trainer", "100 ms", "110 ms", "200 ms", "240 ms", "0.25x"],
        ["tools:fsdp2", "100 ms", "120 ms", "200 ms", "240 ms", "0.50x"],
    ]


def test_resnet50_has_its_published_size():
    shapes = gradient_shapes()
    assert (len(shapes), sum(map(math.prod, shapes))) == (161, 25_557_032)


@pytest.mark.parametrize("collective", ["allreduce", *cases.EXCHANGES])
def test_a_library_that_does_not_communicate_is_caught(collective):
    library = SimpleNamespace(rank=1, size=2, **{collective: lambda array: lambda: array})
    options = {} if collective == "allreduce" else {"collective": collective}
    build = collectives.exchange if options else collectives.allreduce
    with pytest.raises(RuntimeError, match="wrong"):
        build(library, nbytes=40_000, **options)


@pytest.mark.parametrize("size", [2, 3, 64])
def test_repeated_sums_stay_finite_and_normal(size):
    total = collectives.summed_pattern(size)
    extremes = []

    def allreduce(array):
        def call():
            fresh = np.array_equal(array, collectives.pattern(0))
            array[:] = total if fresh else array * size
            extremes.extend([array.min(), array.max()])

        return call

    library = SimpleNamespace(rank=0, size=size, allreduce=allreduce)
    workload = collectives.allreduce(library, total.nbytes)
    for calls in 1, 200, 799:
        workload.seconds(calls, barrier=lambda: None)
    assert len(extremes) == 2 * 1001
    assert np.finfo(np.float32).tiny <= min(extremes)
    assert np.isfinite(extremes).all()


def test_install_peers_says_what_it_needs(tmp_path):
    (tmp_path / "peers" / "openmpi" / "bin").mkdir(parents=True)
    (tmp_path / "peers" / "openmpi" / "bin" / "python").symlink_to(sys.executable)

    def install(*names):
        program = ["/bin/bash", ROOT / "scripts" / "install-peers"]
        return run(program, *names, cache=tmp_path, PATH=str(tmp_path))

    assert install("openmpi").returncode == 0
    unknown, missing = install("openmpi", "nccl"), install("horovod")
    assert (unknown.returncode, missing.returncode) == (2, 1)
    assert "no peer 'nccl'" in unknown.stderr
    assert "micromamba, mamba or conda" in missing.stderr
