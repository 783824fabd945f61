"""A checkpoint is whole or absent, and a resumed run is the run that was interrupted."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from harness import LAUNCHER, stop
from tests.python.recommender.support import (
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
RESTARTED = {"ROUNDEL_RESTART_COUNT": "1"}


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
def saving_for_ever(ranks, before=(), **options):
    """Yields the process, and the pid of each rank."""
    flags = {"checkpoint_freq": 2, "save_checkpoint_path": "out", "np": ranks, **SYNTHETIC}
    arguments = [*before, *command(None, **flags)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, **options) as process:
        try:
            wait_until(Path("out/current").exists)
            yield (
                process,
                sorted(filter(rank_of, leaves(process.pid)), key=rank_of) or [process.pid],
            )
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
        with suppress(ProcessLookupError):  # The launcher may have ended it already.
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


def test_one_command_starts_a_job_and_resumes_it(one_hot):
    both = {"restore_checkpoint_path": "./job/", "save_checkpoint_path": "job", "np": 2}
    assert "starts afresh" in run(one_hot, max_steps=2, **both).stderr
    assert progress(run(one_hot, **both), "step") == [3]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("start", [None, "pretrained"])
def test_a_restarted_job_resumes_from_its_own_save(one_hot, ranks, start):
    run(one_hot, max_steps=1, save_checkpoint_path="pretrained")
    flags = {"restore_checkpoint_path": start, "np": ranks, **SCHEDULE}
    unbroken = trained(one_hot, **flags)
    flags |= {"save_checkpoint_path": "job"}
    unsaved = run(one_hot, max_steps=4, env=RESTARTED, **flags)
    assert progress(unsaved, "step") == [1, 2, 3, 4][bool(start) :]
    result = run(one_hot, env=RESTARTED, **flags)
    assert result.stderr.count("restarted, so it resumes from 'job'") == 1
    assert progress(result, "step") == [5, 6, 7, 8, 9]
    assert_same(arrays("job"), unbroken)
    assert names_in("job") == ["current", "dense", "save-2", "sparse"]
    first_start = run(one_hot, env={"ROUNDEL_RESTART_COUNT": "0"}, **flags)
    assert "does not resume" in first_start.stderr


def test_the_launcher_restarts_a_job_whose_rank_dies_during_a_save():
    launcher = [LAUNCHER, "run", "--max-restarts", "1", "-np", "2"]
    with saving_for_ever(2, launcher, stderr=subprocess.PIPE, text=True) as (process, pids):
        wait_until(lambda: stops_within_a_save(pids[0]))
        last_save = Path("out/current").readlink()
        os.kill(pids[0], signal.SIGKILL)
        wait_until(lambda: Path("out/current").readlink() != last_save)
        process.terminate()
        assert "restarted, so it resumes from 'out'" in process.communicate(timeout=60)[1]
    resumed, step = arrays("out"), manifest("out")["position"]["step"]
    assert step > 2 * int(last_save.name.removeprefix("save-"))
    assert_same(resumed, trained(None, np=2, max_steps=step, **SYNTHETIC))


def test_a_restarted_job_does_not_take_the_save_of_an_earlier_one(one_hot):
    earlier = trained(one_hot)
    run(one_hot, status=1, learning_rate=1e30, save_checkpoint_path="out")
    result = run(one_hot, seed=8, max_steps=2, env=RESTARTED, save_checkpoint_path="out")
    assert progress(result, "step") == [1, 2]
    assert np.array_equal(np.load("out/save-1/sparse/feature_0.npy"), earlier["feature_0"])
    assert progress(run(one_hot, env=RESTARTED, save_checkpoint_path="out"), "step") == [3]


def test_a_first_save_that_was_killed_before_its_links_is_found(one_hot):
    run(one_hot, max_steps=2, save_checkpoint_path="out")
    for link in ("current", "dense", "sparse"):
        Path("out", link).unlink()
    assert progress(run(one_hot, env=RESTARTED, save_checkpoint_path="out"), "step") == [3]
    assert names_in("out") == ["current", "dense", "save-2", "sparse"]


@pytest.mark.parametrize(
    ("path", "held_up_at", "step"),
    [
        ("out", "out/save-1/checkpoint.json", 2),
        ("out/current/", "out/save-1/checkpoint.json", 2),
        ("out", "data/held.yaml", 1),
    ],
)
def test_a_restore_survives_a_save_of_the_run_that_it_reads(tmp_path, path, held_up_at, step):
    data = make_data(tmp_path / "data")
    shutil.copy("data/feature_spec.yaml", "data/held.yaml")
    saves = {1: trained(data, max_steps=1)}
    shutil.copytree("out/current", "first")
    # A pipe in a file's place holds the reader there.
    text = Path(held_up_at).read_text()
    Path(held_up_at).unlink()
    os.mkfifo(held_up_at)
    flags = {"restore_checkpoint_path": path, "save_checkpoint_path": "copy", "max_steps": 0}
    with subprocess.Popen(command(data, feature_spec="held.yaml", **flags)) as reader:
        try:
            with Path(held_up_at).open("w") as pipe:
                saves[2] = trained(data, max_steps=2, restore_checkpoint_path="first")
                shutil.rmtree("out/save-1")
                pipe.write(text)
            assert reader.wait(60) == 0
        finally:
            stop(reader)
    assert manifest("copy")["position"]["step"] == step
    assert_same(arrays("copy"), saves[step])


@contextmanager
def small_disk(megabytes):
    """Makes ./out lead to a file system that is mounted in a namespace of its own."""
    Path("disk").mkdir()
    script = f"mount -t tmpfs -o size={megabytes}m none disk && echo mounted && exec cat"
    holder = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            pytest.skip("this system allows no mount namespace")
        Path("out").symlink_to(f"/proc/{process.pid}/cwd/disk")
        yield


def test_a_disk_without_room_for_a_save_is_refused_at_the_start():
    with small_disk(3):
        result = run(None, status=2, max_steps=1, save_checkpoint_path="out", **SYNTHETIC)
    assert "a checkpoint takes 4.58 MiB, and the disk of 'out' has only 3.00" in result.stderr
    assert "step=" not in result.stdout


@pytest.mark.parametrize("ranks", [1, 2])
def test_room_is_checked_before_each_save(ranks):
    flags = {"max_steps": 2, "checkpoint_freq": 1, "save_checkpoint_path": "out", "np": ranks}
    with small_disk(7):
        # What a killed save left does not count.
        Path("out/save.partial/sparse").mkdir(parents=True)
        Path("out/save.partial/sparse/feature_0.npy").write_bytes(bytes(4 << 20))
        result = run(None, status=1, **flags, **SYNTHETIC)
        assert manifest("out")["position"]["step"] == 1
    assert "a second save, which needs room beside the first, will fail" in result.stderr
    assert result.stderr.count("step 2 was not saved: a checkpoint takes 4.58 MiB") == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_disk_that_fills_during_a_save_leaves_the_previous_one_whole(ranks):
    with small_disk(16), saving_for_ever(ranks, stderr=subprocess.PIPE) as (process, pids):
        wait_until(lambda: stops_within_a_save(pids[0]))
        before = arrays("out")
        with pytest.raises(OSError, match="No space left"):
            Path("out/other").write_bytes(bytes(16 << 20))
        os.kill(pids[0], signal.SIGCONT)
        errors = process.communicate(timeout=60)[1].decode()
        assert process.returncode == 1
        assert "No space left on device; the last checkpoint in 'out' is whole" in errors
        assert_same(arrays("out"), before)
        assert not Path("out/save.partial").exists()


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_save_that_fails_leaves_the_previous_one_whole(ranks):
    with saving_for_ever(ranks, stderr=subprocess.PIPE) as (process, pids):
        wait_until(lambda: stops_within_a_save(pids[0]))
        before, names = arrays("out"), names_in("out")
        resource.prlimit(pids[0], resource.RLIMIT_FSIZE, (100, 100))
        os.kill(pids[0], signal.SIGCONT)
        errors = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 1
    assert re.search(r"was not saved: .*\.npy': File too large", errors)
    assert_same(arrays("out"), before)
    assert names_in("out") == [name for name in names if name != "save.partial"]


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


def drop_checksums(folder):
    members = json.loads((folder / "checkpoint.json").read_text())
    del members["checksum"], members["files"]
    (folder / "checkpoint.json").write_text(json.dumps(members, indent=2))


def replace_table(values):
    return lambda folder: np.save(folder / "sparse/feature_1.npy", values)


DAMAGE = {
    "format version 3, and this Roundel reads versions up to 2": edit_manifest(version=3),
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
def test_a_damaged_checkpoint_without_checksums_is_refused(one_hot, message):
    run(one_hot, max_steps=0, save_checkpoint_path="out")
    shutil.copytree("out/current", "copy")
    drop_checksums(Path("copy"))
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
