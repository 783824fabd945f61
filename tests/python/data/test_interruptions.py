import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.python.data.support import command, criteo_lines, refusal, run, tree

WORK = ".roundel-unfinished"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    text = "".join(criteo_lines(2000, 0))
    (root / "large").write_text(text * 40)
    (root / "small").write_text(text)
    return root


def arguments(kind, inputs, output):
    large, small = inputs / "large", inputs / "small"
    return {
        "criteo": ["criteo", large, small, "--output", output],
        "csv": ["csv", "--train", large, "--test", small, "--label=0", "--output", output],
        "synthetic": ["synthetic", "--train_batches=4", "--test_batches=1", "--output", output],
    }[kind]


def kill_when(condition, output, words):
    """Returns whether the kill came before the command began to publish."""
    process = subprocess.Popen(command(*words, "--threads=1"), stdout=subprocess.DEVNULL)
    deadline = time.monotonic() + 100
    try:
        os.setpriority(os.PRIO_PROCESS, process.pid, 10)
        with suppress(FileNotFoundError):  # A command that ends removes its work.
            while process.poll() is None and not condition():
                assert time.monotonic() < deadline
                time.sleep(0.001)
    finally:
        process.kill()
    assert process.wait() in (0, -signal.SIGKILL)
    return [path.name for path in output.iterdir()] == [WORK]


def until_in_time(output, kills):
    """On a loaded machine the command can outrun the test, which then starts over."""
    for _ in range(20):
        shutil.rmtree(output, ignore_errors=True)
        if kills():
            return
    pytest.fail("the command published its output before every kill")


def finished_steps(output):
    return {file.name: file.stat().st_mtime_ns for file in (output / WORK).glob("*.done")}


@pytest.mark.parametrize("kind", ["criteo", "csv", "synthetic"])
def test_killed_runs_resume_to_the_same_bytes(tmp_path, inputs, kind):
    output = tmp_path / "resumed"
    words = arguments(kind, inputs, output)
    journal = output / WORK / "journal.scratch"

    def has_parsed():
        return journal.exists() and journal.stat().st_size > 0

    def kill_after(steps):
        return kill_when(lambda: len(finished_steps(output)) >= steps, output, words)

    def kills():
        if kind != "synthetic" and not kill_when(has_parsed, output, words):
            return False
        if not kill_after(2):
            return False
        early = finished_steps(output)
        if not kill_after(len(early) + 2):
            return False
        assert early.items() < finished_steps(output).items()
        return True

    until_in_time(output, kills)
    assert "Resuming" in run(*words)
    run(*arguments(kind, inputs, tmp_path / "unbroken"), "--threads=3")
    assert tree(output) == tree(tmp_path / "unbroken")


def test_work_on_an_input_that_has_changed_is_not_reused(tmp_path, inputs):
    shutil.copytree(inputs, tmp_path / "in")
    output = tmp_path / "out"
    words = arguments("criteo", tmp_path / "in", output)
    until_in_time(output, lambda: kill_when(lambda: finished_steps(output), output, words))
    shutil.copy(inputs / "small", tmp_path / "in/large")
    assert "starting again" in run(*words)
    assert (tmp_path / "out/train/label.bin").stat().st_size == 2000


SMALL = ["synthetic", "--batch_size=100", "--cardinalities"]


def test_a_failed_write_keeps_the_previous_data_and_the_work(tmp_path):
    run(*SMALL, "5,5,5", "--output", tmp_path)
    (tmp_path / "train/notes.txt").write_text("mine")
    before = tree(tmp_path)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    message = run(*SMALL, "9", "--output", tmp_path, status=1, preexec_fn=limit)
    assert "numerical.bin': File too large; the same command resumes" in message
    assert before.items() < tree(tmp_path).items()

    assert "Replacing" in run(*SMALL, "9", "--output", tmp_path)
    names = {path.name for path in (tmp_path / "train").iterdir()}
    assert names == {"cat_0.bin", "label.bin", "numerical.bin", "notes.txt"}


def test_a_run_that_stops_while_publishing_leaves_no_spec_and_resumes(tmp_path):
    output = tmp_path / "out"
    run(*SMALL, "5", "--output", output)
    (output / "train/label.bin").unlink()
    (output / "train/label.bin/obstacle").mkdir(parents=True)
    run(*SMALL, "9", "--output", output, status=1)
    assert not (output / "feature_spec.yaml").exists()
    (output / "train/label.bin/obstacle").rmdir()
    run(*SMALL, "9", "--output", output)
    run(*SMALL, "9", "--output", tmp_path / "unbroken")
    assert tree(output) == tree(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("feature_spec.yaml", "mine", "is in the way"),
        ("train/label.bin", "mine", "is in the way"),
        ("checkpoint.json", "{}", "holds a checkpoint"),
        ("preparation.yaml", "format_version: 3", "format version '3'"),
        ("preparation.yaml", "{format_version: 1, files: [../x]}", "outside the data set"),
    ],
)
def test_files_of_another_origin_are_never_replaced(tmp_path, name, content, cause):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    assert cause in refusal(*SMALL, "5", "--output", tmp_path)
    assert tree(tmp_path) == {name: content.encode()}


def test_one_process_at_a_time_writes_a_directory(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    message = refusal(*SMALL, "5", "--output", tmp_path)
    os.close(descriptor)
    assert "another process is preparing" in message


# A child's peak starts from its parent's size, so a small parent measures it.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@pytest.mark.parametrize("kind", ["criteo", pytest.param("csv", marks=pytest.mark.long)])
def test_memory_does_not_grow_with_the_rows(tmp_path, inputs, kind):
    def peak_kilobytes(root):
        words = command(*arguments(kind, root, tmp_path / "out"), "--threads=1", "--seed=1")
        words += ["--shuffle"] if kind == "csv" else []
        return int(subprocess.check_output([sys.executable, "-c", PEAK, *words], timeout=120))

    shutil.copytree(inputs, tmp_path / "in")
    (tmp_path / "in/large").write_bytes((inputs / "large").read_bytes() * 10)
    # Four bytes for each further row would be 2800 kB.
    assert peak_kilobytes(tmp_path / "in") - peak_kilobytes(inputs) < 2000
    shutil.rmtree(tmp_path)
