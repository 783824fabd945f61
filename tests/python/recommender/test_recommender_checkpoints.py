"""A checkpoint is whole or absent, and a resumed run is the run that was interrupted."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from harness import stop
from recommender.support import (
    arrays,
    assert_same,
    command,
    make_data,
    manifest,
    progress,
    run,
    trained,
)

FIXTURE = Path(__file__).parent / "checkpoint_v1"
SCHEDULE = {"epochs": 3, "warmup_steps": 6, "decay_start_step": 7, "decay_steps": 5}
SYNTHETIC = {"synthetic_dataset_cardinalities": "120000,9", "synthetic_dataset_valid_batches": 1}


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize("network", ["dlrm", "dcnv2"])
@pytest.mark.parametrize("pause", [3, 4], ids=["between epochs", "within an epoch"])
def test_a_resumed_run_equals_an_unbroken_one_to_the_bit(ragged, network, pause):
    unbroken = trained(ragged, network, **SCHEDULE)
    run(ragged, network, max_steps=pause, save_checkpoint_path="part", **SCHEDULE)
    both = {"restore_checkpoint_path": "part", "save_checkpoint_path": "part"}
    result = run(ragged, network, **both, **SCHEDULE)
    assert progress(result, "step") == list(range(pause + 1, 10))
    assert_same(arrays("part"), unbroken)
    assert names_in("part") == ["current", "dense", "save-2", "sparse"]
    assert np.array_equal(np.load("part/sparse/feature_0.npy"), unbroken["feature_0"])


@pytest.mark.parametrize("ranks", [3, 1])
def test_saved_on_four_ranks_it_resumes_on_others(ragged, ranks):
    placement = {"column_slice_threshold": 100, "data_parallel_threshold": 12}
    run(ragged, "dcnv2", np=4, max_steps=4, save_checkpoint_path="part", **placement, **SCHEDULE)
    flags = {"restore_checkpoint_path": "part", "row_slice_threshold": 1500, **SCHEDULE}
    result = run(ragged, "dcnv2", np=ranks, save_checkpoint_path="resumed", **flags)
    assert ("replicated" in result.stdout) == (ranks > 1)
    assert_same(arrays("resumed"), trained(ragged, "dcnv2", **SCHEDULE), 1e-4)


def test_tables_of_several_chunks_and_the_synthetic_seed_survive():
    first = {"np": 3, "column_slice_threshold": 1000, "seed": 99}
    run(None, max_steps=2, save_checkpoint_path="part", **first, **SYNTHETIC)
    second = {"np": 2, "row_slice_threshold": 1000, "seed": None}
    resumed = trained(None, max_steps=4, restore_checkpoint_path="part", **second, **SYNTHETIC)
    assert_same(resumed, trained(None, max_steps=4, seed=99, **SYNTHETIC), 1e-4)


def test_resuming_with_another_batch_size_or_optimizer(one_hot):
    run(one_hot, max_steps=2, save_checkpoint_path="out")
    both = {"restore_checkpoint_path": "out", "save_checkpoint_path": "out"}
    result = run(one_hot, batch_size=20, optimizer="adam", learning_rate=0.01, **both)
    assert "so 14 samples are seen again" in result.stderr
    assert "no state for Adam" in result.stderr
    assert manifest("out")["position"] == {"step": 5, "epoch": 1, "sample": 0}
    assert manifest("out")["adam"]["steps"] == 3
    assert "nothing is left to train" in run(one_hot, **both).stderr


def test_the_checkpoint_decides_the_architecture(one_hot):
    weights = trained(one_hot, "dcnv2", optimizer="sgd")
    result = run(one_hot, "dlrm", restore_checkpoint_path="out", save_checkpoint_path="copy")
    assert "--top_mlp_dims has no effect: the checkpoint's architecture is used" in result.stderr
    assert_same(arrays("copy"), weights)


@contextmanager
def saving_for_ever(ranks):
    """Yields the process, and the pid of each rank."""
    flags = {"checkpoint_freq": 2, "save_checkpoint_path": "out", "np": ranks, **SYNTHETIC}
    with subprocess.Popen(command(None, **flags), stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(Path("out/current").exists)
            yield process, sorted(leaves(process.pid), key=rank_of)
        finally:
            stop(process)


def leaves(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(word) for file in lists for word in file.read_text().split()]
    return [leaf for child in children for leaf in leaves(child)] or [pid]


def rank_of(pid):
    return re.findall(rb"\bROUNDEL_RANK=(\d+)", Path(f"/proc/{pid}/environ").read_bytes())


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def stops_within_a_save(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
    if [file.name for file in Path("out").glob("save.partial/sparse/*")] == ["feature_0.npy"]:
        return True
    os.kill(pid, signal.SIGCONT)
    return False


@pytest.mark.parametrize(("ranks", "victim"), [(1, 0), (2, 0), (2, 1)])
def test_a_kill_during_a_save_leaves_the_previous_one_whole(ranks, victim):
    with saving_for_ever(ranks) as (process, pids):
        wait_until(lambda: stops_within_a_save(pids[0]))
        before = arrays("out")
        refused = run(None, status=2, save_checkpoint_path="out", **SYNTHETIC)
        os.kill(pids[victim], signal.SIGKILL)
        if victim != 0:
            os.kill(pids[0], signal.SIGCONT)
        assert process.wait(60) != 0
    assert "another run is saving there" in refused.stderr
    assert_same(arrays("out"), before)

    step = manifest("out")["position"]["step"]
    resumed = trained(None, max_steps=step + 1, restore_checkpoint_path="out", **SYNTHETIC)
    assert names_in("out") == ["current", "dense", f"save-{step // 2 + 1}", "sparse"]
    assert_same(resumed, trained(None, max_steps=step + 1, **SYNTHETIC), 1e-4)


def test_a_run_that_does_not_resume_keeps_the_save_that_it_finds(one_hot):
    trained_table = trained(one_hot)["feature_0"]
    result = run(one_hot, seed=8, checkpoint_freq=1, save_checkpoint_path="out")
    assert "does not resume from 'out/save-1', which is kept" in result.stderr
    assert names_in("out") == ["current", "dense", "save-1", "save-4", "sparse"]
    assert np.array_equal(np.load("out/save-1/sparse/feature_0.npy"), trained_table)


def test_one_command_starts_a_job_and_restarts_it(one_hot):
    both = {"restore_checkpoint_path": "job", "save_checkpoint_path": "job", "np": 2}
    assert "starts afresh" in run(one_hot, max_steps=2, **both).stderr
    assert progress(run(one_hot, **both), "step") == [3]


@pytest.mark.parametrize(("megabytes", "status"), [(3, 2), (7, 0)])
def test_a_disk_without_room_for_two_saves_is_found_at_the_start(megabytes, status):
    Path("out").mkdir()
    script = f'mount -t tmpfs -o size={megabytes}m none out && exec "$@"'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*small_disk, "true"], timeout=60, check=False).returncode != 0:
        pytest.skip("this system allows no mount namespace")
    flags = {"max_steps": 1, "save_checkpoint_path": "out", **SYNTHETIC}
    result = run(None, status=status, before=small_disk, **flags)
    assert "a checkpoint takes 4.58 MiB, and the disk of 'out' has only" in result.stderr


def test_a_save_that_fails_leaves_the_previous_one_whole():
    before = trained(None, max_steps=1, **SYNTHETIC)
    small_files = ["sh", "-c", 'trap "" XFSZ; ulimit -f 2000; exec "$@"', "sh"]
    flags = {"max_steps": 2, "save_checkpoint_path": "out", **SYNTHETIC}
    assert "feature_0.npy" in run(None, status=1, before=small_files, **flags).stderr
    assert_same(arrays("out"), before)
    assert names_in("out") == ["current", "dense", "save-1", "sparse"]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("steps", [1, 50], ids=["by the last update", "in the middle"])
def test_a_ruined_model_stops_the_run_and_overwrites_nothing(one_hot, ranks, steps):
    before = trained(one_hot, predictions="scores")
    scores = Path("scores").read_text()
    flags = {"learning_rate": 1e30, "max_steps": steps, "epochs": 50, "print_freq": 100}
    outputs = {"save_checkpoint_path": "out", "predictions": "scores"}
    result = run(one_hot, status=1, np=ranks, checkpoint_freq=int(ranks == 1), **flags, **outputs)
    assert result.stderr.count("after 1 steps, so the run stops and nothing is overwritten") == 1
    assert_same(arrays("out"), before)
    assert Path("scores").read_text() == scores


def test_the_first_format_is_still_read(tmp_path):
    data = make_data(tmp_path / "data", (3, 2), numerical=1, sizes=(4, 2))
    for name, values in {"c0": [2, 0], "c1": [1, 1]}.items():
        np.array(values, np.int32).tofile(data.path / f"test/{name}.bin")
    np.array([0.5, -1], np.float16).tofile(data.path / "test/n0.bin")
    flags = {"restore_checkpoint_path": FIXTURE, "embedding_dim": 2, "optimizer": "adam"}
    weights = trained(data, max_steps=0, predictions="scores", **flags)
    assert_same(weights, {file.stem: np.load(file) for file in FIXTURE.glob("*/*.npy")})
    assert manifest("out")["position"]["step"] == 3

    z = np.array([[0.5], [-1]]) * weights["bottom_0_kernel"][0] + weights["bottom_0_bias"]
    z, a, b = np.maximum(z, 0), weights["feature_0"][[2, 0]], weights["feature_1"][[1, 1]]
    joined = np.column_stack([z, (a * z).sum(1), (b * z).sum(1), (b * a).sum(1)])
    logits = joined @ weights["top_0_kernel"][:5, 0] + weights["top_0_bias"]
    np.testing.assert_allclose(np.loadtxt("scores"), 1 / (1 + np.exp(-logits)), atol=1e-6)


def edit_manifest(**changes):
    def edit(folder):
        file = folder / "checkpoint.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return edit


def replace_table(values):
    return lambda folder: np.save(folder / "sparse/feature_1.npy", values)


DAMAGE = {
    "format version 2, and this Roundel reads version 1": edit_manifest(version=2),
    "'step' must be a whole number, not -1": edit_manifest(position={"step": -1}),
    "key 'dist_strategy' not found": edit_manifest(sharding={}),
    "nests more than 8 deep": lambda folder: (folder / "checkpoint.json").write_text("[" * 10**5),
    "parse error at line 2": lambda folder: os.truncate(folder / "checkpoint.json", 9),
    "it has no checkpoint.json": lambda folder: (folder / "checkpoint.json").unlink(),
    "top_0_bias.npy": lambda folder: (folder / "dense/top_0_bias.npy").unlink(),
    "has 200 bytes, where": lambda folder: os.truncate(folder / "sparse/feature_0.npy", 200),
    "is not a .npy file": lambda folder: (folder / "sparse/feature_0.npy").write_text("x" * 99),
    "must have 'shape':(3,10)": replace_table(np.zeros((10, 3), np.float32)),
    "must have 'descr':'<f4'": replace_table(np.zeros((3, 10))),
    "must have 'fortran_order':False": replace_table(np.zeros((10, 3), np.float32).T),
    "holds inf at byte 128": replace_table(np.full((3, 10), np.inf, np.float32)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused(one_hot, message):
    run(one_hot, max_steps=0, save_checkpoint_path="out")
    shutil.copytree("out/current", "copy")
    DAMAGE[message](Path("copy"))
    assert message in run(one_hot, np=2, status=2, restore_checkpoint_path="copy").stderr


def test_a_checkpoint_of_other_data_is_refused(one_hot, tmp_path):
    run(one_hot, max_steps=0, save_checkpoint_path="out")
    other = make_data(tmp_path / "data", (200, 3, 41, 1, 17))
    result = run(other, status=2, restore_checkpoint_path="out")
    assert (
        "table 2 of the checkpoint has 40 rows, but 'c2' has a cardinality of 41" in result.stderr
    )


def test_a_directory_of_somebody_else_is_not_replaced(one_hot):
    Path("mixed/save-1/notes").mkdir(parents=True)
    run(one_hot, save_checkpoint_path="mixed", checkpoint_freq=2)
    assert names_in("mixed/save-1") == ["notes"]

    Path("out/sparse").mkdir(parents=True)
    result = run(one_hot, status=2, save_checkpoint_path="out")
    assert "its 'sparse' is not a link that this trainer made" in result.stderr
    assert "step=" not in result.stdout
