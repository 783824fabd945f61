"""However tables are placed, the model is the same; and the plan is checked before it is built."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import LAUNCHER, under
from tests.python.recommender.support import (
    arrays,
    assert_same,
    command,
    make_data,
    results,
    run,
    trained,
)

STRATEGIES = ["basic", "memory_balanced", "memory_optimized"]
MIXED = {"row_slice_threshold": 1500, "column_slice_threshold": 50, "data_parallel_threshold": 12}
PLACEMENTS = {
    "whole": ({}, r"  rank \d\n"),
    "columns": ({"column_slice_threshold": 20}, "columns 0-"),
    "rows": ({"row_slice_threshold": 1}, "rows 0-"),
    "replicas": ({"data_parallel_threshold": 10**6}, "replicated"),
    "mixed": (MIXED, "(?s)rows 0-.*replicated.*columns 0-"),
    "mapped": ({"cpu_offloading_threshold_gb": 0, **MIXED}, r"\(mapped\)"),
}
_alone = {}


def check_against_one_rank(data, network, **flags):
    if (data.path, network) not in _alone:
        _alone[data.path, network] = trained(data, network, epochs=2), results()["validation_loss"]
    weights, loss = _alone[data.path, network]
    result = run(data, network, epochs=2, save_checkpoint_path="sharded", **flags)
    assert_same(arrays("sharded"), weights, 1e-4)
    assert results()["validation_loss"] == pytest.approx(loss, 1e-5)
    return result


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("network", ["dlrm", "dcnv2"])
def test_every_strategy_trains_the_same_model(one_hot, network, strategy, ranks):
    flags = {"dist_strategy": strategy, "column_slice_threshold": 300}
    check_against_one_rank(one_hot, network, np=ranks, **flags)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("data_parallel", [False, True])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_every_placement_trains_the_same_model(ragged, placement, data_parallel, ranks):
    flags, in_plan = PLACEMENTS[placement]
    result = check_against_one_rank(
        ragged, "dcnv2", np=ranks, data_parallel_input=data_parallel, **flags
    )
    assert re.search(in_plan, result.stdout)


def test_the_strategy_decides_the_placement(tmp_path):
    data = make_data(tmp_path / "data", (9, 1, 2, 3, 4))
    owners = {}
    for strategy in STRATEGIES:
        plan = run(data, np=2, max_steps=0, dist_strategy=strategy).stdout
        owners[strategy] = "".join(re.findall(r"  rank (\d)\n", plan))
    assert owners == {"basic": "01010", "memory_balanced": "00011", "memory_optimized": "11000"}


@pytest.mark.parametrize("width", [1, 10])
def test_fewer_tables_than_ranks(tmp_path, width):
    data = make_data(tmp_path / "data", (30,))
    flags = {"embedding_dim": width, "bottom_mlp_dims": f"9,{width}"}
    result = run(data, np=3, save_checkpoint_path="sharded", **flags)
    assert ("rank 2 columns" in result.stdout) == (width == 10)
    assert_same(arrays("sharded"), trained(data, **flags), 1e-5)


@pytest.mark.parametrize("data_parallel", [False, True])
def test_fewer_samples_than_ranks(ragged, data_parallel):
    flags = {"batch_size": 2, "valid_batch_size": 1, "max_steps": 5, **MIXED}
    shared = trained(ragged, np=3, data_parallel_input=data_parallel, **flags)
    assert_same(shared, trained(ragged, **flags), 1e-5)


def test_threads_do_not_change_a_bit(ragged):
    flags = {"batch_size": 120, "epochs": 3}
    alone = trained(ragged, "dcnv2", intra_op_parallelism=1, **flags)
    assert_same(trained(ragged, "dcnv2", intra_op_parallelism=7, **flags), alone)


@pytest.mark.parametrize("data_parallel", [False, True])
def test_the_seed_alone_decides_synthetic_runs(data_parallel):
    flags = {"synthetic_dataset_cardinalities": "5000,7", "synthetic_dataset_hotness": "3,1"}
    flags |= {"synthetic_dataset_alpha": 1, "synthetic_dataset_valid_batches": 1}
    flags |= {"embedding_zeros_initializer": True, "max_steps": 6}
    alone = trained(None, **flags)
    # More rows have moved than one batch has ids, so each step drew its own.
    assert alone["feature_0"].any(axis=1).sum() > 3 * 37
    assert_same(trained(None, np=3, data_parallel_input=data_parallel, **flags), alone, 1e-5)
    other = trained(None, seed=8, **flags)
    assert (other["feature_0"].any(axis=1) != alone["feature_0"].any(axis=1)).any()


def test_initial_weights_depend_on_the_seed_and_not_on_placement(one_hot):
    alone = trained(one_hot, "dcnv2", max_steps=0, optimizer="sgd")
    assert_same(trained(one_hot, "dcnv2", max_steps=0, optimizer="sgd", np=3, **MIXED), alone)
    other = trained(one_hot, "dcnv2", max_steps=0, optimizer="sgd", seed=8)
    assert [
        name for name in alone if alone[name].any() and (other[name] == alone[name]).all()
    ] == []


def test_without_a_seed_the_ranks_share_the_one_that_is_printed(one_hot):
    result = run(one_hot, np=2, seed=None, save_checkpoint_path="unseeded")
    seed = re.search(r"Using --seed (\d+)", result.stdout)[1]
    assert_same(arrays("unseeded"), trained(one_hot, seed=seed), 1e-4)


def test_offloaded_tables_are_mapped_files_that_a_kill_does_not_leave_behind(one_hot, tmp_path):
    (folder := tmp_path / "offload").mkdir()
    flags = {"cpu_offloading_threshold_gb": 0, "offload_dir": folder, "epochs": 10**8}
    with subprocess.Popen(command(one_hot, **flags), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("step=") for line in process.stdout)
            maps = Path(f"/proc/{process.pid}/maps").read_text()
        finally:
            process.kill()
    assert maps.count(f"{folder}/roundel-table-") == 5
    assert list(folder.iterdir()) == []


def test_a_model_that_cannot_fit_is_refused_with_its_plan():
    flags = {"synthetic_dataset_cardinalities": "2000000000", "embedding_dim": 60000}
    flags |= {"bottom_mlp_dims": 60000}
    result = run(None, status=2, cpu_offloading_threshold_gb=10**9, **flags)
    assert "436.56 TiB" in result.stdout
    assert "the model does not fit: rank 0 needs 436.56 TiB" in result.stderr
    assert "but the disk of '.' has only" in run(None, status=2, **flags).stderr
    assert list(Path().iterdir()) == []


def test_all_ranks_of_a_host_count_against_its_memory():
    free = int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024
    rows = int(0.6 * free / 4 / 1000)
    flags = {"embedding_dim": 1000, "bottom_mlp_dims": 1000, "cpu_offloading_threshold_gb": 10**6}
    # Zeros touch no page, so this is harmless even if it is not refused.
    flags |= {"embedding_zeros_initializer": True, "max_steps": 0}
    cardinalities = f"{rows},{rows},{rows}"
    result = run(None, np=3, status=2, synthetic_dataset_cardinalities=cardinalities, **flags)
    assert result.stderr.count("3 ranks on the host of rank 0 need") == 1


def test_a_step_allocates_nothing(one_hot):
    def calls(epochs):
        flags = {"epochs": epochs, "evals_per_epoch": 0, "print_freq": 1e6}
        report = run(one_hot, "dcnv2", env={"LD_PRELOAD": "libmemusage.so"}, **flags).stderr
        if "Memory usage summary" not in report:
            pytest.skip("glibc's libmemusage.so is not there")
        return sum(map(int, re.findall(r"(?:alloc|mmap\S*)\s*\|\S*\s+(\d+)", report)))

    # As it loads, Highway times the clock, with some hundreds of calls more on a busy machine. The
    # run is so long that one call in an epoch, which is 3 steps, stands out from that.
    few, epochs = calls(10), 3000
    assert few > 0
    assert calls(10 + epochs) - few < epochs / 2


def test_under_the_launcher(one_hot):
    before = [LAUNCHER, "run", "-np", "2"]
    check_against_one_rank(one_hot, "dlrm", before=before)
    refused = run(one_hot, before=before, np=3, status=1)
    assert "-np is 3, but a launcher has started 2 ranks" in refused.stderr


def refusal_of_two_copies(data):
    in_own_folder = ["sh", "-c", 'cd "$ROUNDEL_RANK" && exec "$@"', "sh"]
    before = [LAUNCHER, "run", "--pass-bad-usage", "-np", "2", *in_own_folder]
    return run(data, before=before, dataset_path="data", status=2).stderr


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"cardinalities": (201, 3, 40, 1, 17)}, "feature spec or model flags"),
        ({"sizes": (120, 51)}, "length or batch size of the test split"),
    ],
)
def test_ranks_with_data_of_different_shapes_are_refused(tmp_path, other, message):
    make_data(tmp_path / "1/data", **other)
    assert message in refusal_of_two_copies(make_data(tmp_path / "0/data"))


@pytest.mark.parametrize(
    ("file", "byte"), [("train/y", 0), ("train/c2", 4 * 600), ("train/n0", -2), ("test/c0", 4)]
)
def test_ranks_with_different_samples_are_refused(tmp_path, file, byte):
    data, copy = (make_data(tmp_path / f"{rank}/data", sizes=(1100, 52)) for rank in "01")
    np.memmap(copy.path / f"{file}.bin", np.uint8)[byte] ^= 1
    assert f"differ in the samples of the {Path(file).parent} split" in refusal_of_two_copies(data)


def test_the_plan_counts_the_gradients_of_replicated_tables():
    def activations(**flags):
        shape = {"synthetic_dataset_cardinalities": 10**5, "synthetic_dataset_hotness": 100}
        shape |= {"batch_size": 2000, "synthetic_dataset_valid_batches": 0, "max_steps": 0}
        plan = run(None, np=2, embedding_dim=64, bottom_mlp_dims=64, **shape, **flags).stdout
        size, unit = re.findall(r"([\d.]+) ([KM])iB", plan)[3]
        return float(size) * {"K": 2**10, "M": 2**20}[unit]

    # A rank may use every row, and holds its own sums and then those of both ranks.
    extra = activations(data_parallel_threshold=10**7) - activations()
    assert extra == pytest.approx(3 * 10**5 * 64 * 4, rel=0.1)


def test_across_hosts(cluster, ragged):
    before = under(cluster.mpirun("openmpi", {"a": 2, "b": 1}), ["env", "-C", str(Path.cwd())])
    check_against_one_rank(ragged, "dcnv2", before=before, data_parallel_input=True, **MIXED)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_openmp_binding_does_not_confine_the_process(one_hot):
    variables = {**os.environ, "OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    arguments = command(one_hot, epochs=10**8)
    with subprocess.Popen(arguments, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("step=") for line in process.stdout)
            assert os.sched_getaffinity(process.pid) == os.sched_getaffinity(0)
        finally:
            process.kill()


def test_offloaded_tables_count_against_the_room_for_a_checkpoint():
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"], check=False).returncode:
        pytest.skip("this system allows no mount namespace")
    Path("disk").mkdir()
    script = 'mount -t tmpfs -o size=7m none disk && exec "$@"'
    before = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    flags = {"synthetic_dataset_cardinalities": 120000, "save_checkpoint_path": "disk/model"}
    flags |= {"cpu_offloading_threshold_gb": 0, "offload_dir": "disk", "max_steps": 1}
    result = run(None, np=2, status=2, before=before, **flags)
    assert "free beside the offloaded tables" in result.stderr
    assert "step=" not in result.stdout


def test_the_plan_counts_the_copy_of_the_best_weights(tmp_path):
    data = make_data(tmp_path / "data", (2**17,))
    flags = {"embedding_dim": 10, "optimizer": "adam", "max_steps": 0}
    # The table takes 5 MiB, and has two moments.
    assert re.search(r" 5\.00 MiB +10\.00 MiB", run(data, **flags).stdout)
    assert re.search(r" 5\.00 MiB +25\.0\d MiB", run(data, batch_size=None, **flags).stdout)


def test_threads_that_cannot_be_started_are_named(one_hot):
    before = ["sh", "-c", 'ulimit -s 8192 && ulimit -v 2000000 && exec "$@"', "sh"]
    errors = run(one_hot, status=1, before=before, intra_op_parallelism=4096).stderr
    assert re.search("cannot start a thread .* lower --intra_op_parallelism", errors)


def test_more_columns_than_the_process_may_open_files(tmp_path):
    data = make_data(tmp_path / "data", (3,) * 300, sizes=(40, 4))
    before = ["sh", "-c", 'ulimit -n 100 && exec "$@"', "sh"]
    assert "Evaluated 4 samples" in run(data, "dcnv2", before=before, embedding_dim=2).stdout
