"""Commits on one host, without a framework."""

import collections
import os
import shutil
import signal
import sys
import zlib

import pytest

import roundel
from harness import LAUNCHER
from roundel import elastic
from tests.python.elastic.support import COUNTING, FIXTURES, kill, last_line, pids_of, script

STORED = ("--state-dir", "state")


def inline(code):
    preamble = (
        "import os, time, numpy as np, roundel\nfrom roundel import elastic\nroundel.init()\n"
    )
    return [sys.executable, "-c", preamble + code]


@pytest.mark.parametrize("flags", [("--min-np", 1), ("--max-restarts", 3, *STORED)], ids=str)
def test_work_survives_an_error_a_kill_and_the_loss_of_every_rank(start, tmp_path, flags):
    job = start("-np", 2, *flags, *COUNTING)
    ranks = job.training(0)
    harms = [
        lambda: (tmp_path / "fail.1").touch(),
        lambda: kill(ranks[0]["pid"]),
        lambda: kill(*pids_of(ranks)),
    ]
    for restart, harm in enumerate(harms, 1):
        stored = max(job.commits().values())
        harm()
        ranks = job.training(restart)
        assert ranks[0]["step"] == ranks[1]["step"] >= stored
        assert [each["step"] for each in job.events("reset", restart)] == [ranks[0]["step"]] * 2
    assert set(job.finish()) == {2}
    assert not job.events("reset", 0)


def test_one_host_grows_and_shrinks_without_losing_a_step(start, discovery):
    discovery.lists("localhost:2")
    job = start("-np", 2, "--min-np", 1, "--reset-limit", 2, *discovery.flags, *COUNTING)
    job.training(0)
    for restart, slots in enumerate([3, 1], 1):
        discovery.lists(f"localhost:{slots}")
        ranks = job.training(restart)
        assert len(ranks) == slots
        assert {each["step"] for each in job.events("leave", restart - 1)} == {ranks[0]["step"]}
    assert list(dict.fromkeys(job.finish())) == [2, 3, 1]
    assert "failed" not in job.output
    assert "Traceback" not in job.output


def test_a_resize_past_the_reset_limit_ends_the_job(start, discovery):
    discovery.lists("localhost:2")
    job = start("--min-np", 1, "--reset-limit", 0, *discovery.flags, *COUNTING)
    job.training(0)
    discovery.lists("localhost:1")
    assert "--reset-limit 0 has been reached" in last_line(job.end(status=1))


def test_another_launch_goes_on_and_a_simultaneous_one_is_refused(start):
    first = start("-np", 2, *STORED, *COUNTING)
    first.training(0)
    intruder = start("-np", 1, *STORED, *COUNTING)
    assert intruder.launcher.wait(60) == 2
    assert "another job" in intruder.output
    stored = max(first.commits().values())
    first.launcher.kill()
    second = start("-np", 2, *STORED, *COUNTING)
    assert second.training(0)[0]["step"] >= stored
    second.finish()


def test_sigterm_stores_the_last_commit_without_any_launcher(start):
    code = """
@elastic.run
def train(state):
    print("from", state.step)
    for state.step in range(1, 21):
        state.commit()
    os.kill(os.getpid(), 15)
    time.sleep(60)
train(elastic.ObjectState(step=0, weights=np.ones(1 << 19)))
"""
    for step in (0, 20):
        job = start(
            "-u", *inline(code)[1:], launcher=[sys.executable], env={"ROUNDEL_STATE_DIR": "s"}
        )
        assert f"from {step}\n" in job.end(status=-signal.SIGTERM)


@pytest.fixture
def stored(tmp_path):
    """Commits 2 and 3 of with_numpy.py on two ranks, in format 1."""
    return sorted(shutil.copytree(FIXTURES / "numpy_v1", tmp_path / "state").iterdir())


def test_format_1_is_read(start, stored):
    job = start("-np", 2, *STORED, *COUNTING)
    assert job.finish()[:4] == [2] * 4
    assert [each["step"] for each in job.events("start")] == [3, 3]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:5000], lambda data: data.replace(b"RNDLSTAT\x01", b"RNDLSTAT\x11")],
    ids=["truncated", "version"],
)
def test_a_damaged_commit_is_passed_over(start, stored, damage):
    stored[1].write_bytes(damage(stored[1].read_bytes()))
    job = start("-np", 2, *STORED, *COUNTING)
    job.finish()
    assert job.events("start")[0]["step"] == 2
    assert f"passing over '{stored[1]}', which is damaged" in job.output


def damage_all(files):
    for file in files:
        file.write_bytes(file.read_bytes().replace(b"total", b"totem"))


def advance_format(files):
    later = b"RNDLSTAT\2\0\0\0" + b"another layout" * 30_000
    files[1].write_bytes(later + zlib.crc32(later).to_bytes(4, "little"))


def give_away(files):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(files[1], 12345, 12345)


@pytest.mark.parametrize(
    ("change", "command", "message"),
    [
        (damage_all, COUNTING, "is damaged; remove them"),
        (advance_format, COUNTING, "has format 2"),
        (give_away, COUNTING, "belongs to another user"),
        (
            lambda files: None,
            inline("elastic.run(print)(elastic.ObjectState(epoch=0))"),
            "among its attributes it has ballast where this script has epoch",
        ),
    ],
    ids=["damaged", "later", "foreign", "other script"],
)
def test_state_that_cannot_be_used_is_refused_and_kept(start, stored, change, command, message):
    change(stored)
    before = [file.read_bytes() for file in stored]
    output = start("-np", 2, *STORED, *command).end(status=1)
    assert message in output
    assert "restart 1" not in output
    assert [file.read_bytes() for file in stored] == before


def test_a_full_disk_is_told_and_leaves_the_last_commit_whole(start, cluster, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    cluster.run("a", "mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk)
    try:
        (tmp_path / "state").symlink_to(disk)
        job = start("-np", 2, *STORED, *COUNTING, launcher=cluster.on("a", LAUNCHER, "run"))
        job.until(lambda: "commit" in cluster.run("a", "ls", disk).replace("commit1.unf", ""))
        (tmp_path / "grow").touch()
        job.says("No space left on device. Training goes on")
        kill(*pids_of(job.events("start")))
        job.until(lambda: job.output.count("No space left on device") == 2)
        assert job.events("start", 1)[0]["step"] > 0
        (tmp_path / "grow").unlink()
        job.says("commits are being stored in")
        job.finish()
        assert job.output.count("No space left on device") == 2
        assert "unfinished" not in cluster.run("a", "ls", disk)
    finally:
        cluster.run("a", "umount", "--lazy", disk)


def test_a_state_of_the_scripts_own_and_a_second_state_come_back(start):
    code = """
class Counter(elastic.State):
    count = 0
    def save(self): self.kept = self.count
    def restore(self): self.count = self.kept
    def sync(self): self.count = roundel.broadcast_object(self.count)

@elastic.run
def count(state, by):
    state.count += by
    state.commit()
    return state.count

print("counts", count(Counter(), 1), count(elastic.ObjectState(count=0), 10))
"""
    for expected in ("counts 1 10", "counts 2 20"):
        assert start("-np", 2, *STORED, *inline(code)).end().count(expected) == 2


def test_a_state_within_another_loses_no_commit(start, tmp_path):
    code = """
outer, inner = (elastic.ObjectState(step=0, weights=np.ones(1 << 18)) for _ in range(2))

@elastic.run
def train(inner):
    print("from", outer.step, inner.step)
    for step in range(20):
        for state in (outer, inner):
            state.step += 1
            state.commit()

elastic.run(lambda outer: train(inner))(outer)
"""
    (tmp_path / "lock").write_text("the user's")
    for expected in ("from 0 0", "from 20 20"):
        assert expected in start("-np", 1, "--state-dir", ".", *inline(code)).end()
    assert (tmp_path / "lock").read_text() == "the user's"


def test_no_commit_is_stored_once_a_rank_has_joined(start, tmp_path):
    code = """
@elastic.run
def train(state):
    for state.step in range(1, 3 + 2 * roundel.rank()):
        state.commit()
    roundel.join()
train(elastic.ObjectState(step=0))
"""
    job = start("-np", 2, *STORED, *inline(code))
    job.end()
    assert job.commits() == {tmp_path / "state": 2}


def test_horovods_exceptions_on_every_rank_need_no_restart():
    def main():
        from horovod.common.elastic import ObjectState
        from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt

        roundel.init()
        state = ObjectState(roundel.broadcast_object, roundel.rank, steps=[roundel.rank()])
        log = []
        state.register_reset_callbacks([lambda: log.append("reset")])
        errors = [HorovodInternalError(), HostsUpdatedInterrupt(skip_sync=True)]

        @elastic.run
        def train(state):
            log.append(list(state.steps))
            state.steps.append("committed")
            state.commit()
            state.steps.append("not")
            if errors:
                raise errors.pop(0)
            return log

        return train(state)

    expected = [[0], "reset", [0, "committed"], "reset", [0, "committed", "committed", "not"]]
    assert roundel.run(main, num_proc=2) == [expected] * 2


def test_run_restarts_and_returns_the_results_of_min_num_proc():
    def main():
        @elastic.run
        def train(state):
            state.runs += 1
            state.commit()
            if state.runs == 1:
                raise KeyError("once")
            return state.runs, roundel.size()

        roundel.init()
        return train(elastic.ObjectState(runs=0))

    options = {"host_discovery_script": "echo localhost", "slots": 3, "cooldown_range": (1, 2)}
    assert roundel.run(main, num_proc=2, min_num_proc=1, max_num_proc=2, **options) == [(2, 2)]
    with pytest.raises(RuntimeError, match=r"(?s)rank 0 failed.*KeyError: 'once'"):
        roundel.run(main, max_restarts=0)


def test_bad_arguments():
    with pytest.raises(ValueError, match="must be an elastic state, not a dict"):
        elastic.run(print)({})
    with pytest.raises(ValueError, match="a method named commit"):
        elastic.ObjectState(commit=1)
    with pytest.raises(ValueError, match="the state's batches cannot be pickled"):
        elastic.ObjectState(step=0, batches=(n for n in range(3)))


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_fifty_kills_leave_no_trace_in_the_weights(start):
    calm = start("-np", 2, *script("kills", 0))
    calm.end()
    job = start("-np", 2, *STORED, "--max-restarts", 50, *script("kills", 50))
    for restart in range(1, 51):
        job.says(f"restart {restart},")
    job.end()

    moments = collections.Counter(each["moment"] for each in job.events("kill"))
    assert moments.total() == 50
    assert moments["copying"] >= 5
    assert len(job.events("torn")) >= 5
    assert len({each["step"] for each in job.events("start")}) >= 30
    expected = calm.events("result")[0]["weights"]
    assert [each["weights"] for each in job.events("result")] == [expected] * 2
