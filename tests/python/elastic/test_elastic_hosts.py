"""Elastic jobs on hosts that fail, leave and arrive."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

from harness import LAUNCHER, under
from namespaces import UNPLUGGED, Cluster, find_mpirun
from tests.python.elastic.support import COUNTING, hosts_of, kill, last_line, pids_of


@pytest.fixture(params=["openmpi", "mpich"])
def flavour(request):
    return request.param


def on_a(cluster, flavour):
    mpirun = find_mpirun(flavour)
    return {"launcher": cluster.on("a", f"ROUNDEL_MPIRUN={mpirun}", LAUNCHER, "run")}


@pytest.fixture
def mortal(cluster):
    """Hosts a to d, for a test to ruin. `cluster` has shown that they can be made."""
    with Cluster(4) as hosts:
        yield hosts


def crash(cluster, job, *hosts):
    """Ends all that runs on the hosts, sshd included, and wipes what the job has stored there."""
    while left := [pid for host in hosts for pid in cluster.processes(host)]:
        kill(*left)
        time.sleep(0.01)
    for host in hosts:
        for folder in job.temporary.glob(f"roundel-state-*-{host}"):
            folder.rename(job.folder / f"wreck of {host}")


def test_a_failed_ranks_host_is_left_out_until_it_is_needed(start, cluster, flavour):
    job = start("-np", 3, "--min-np", 2, "-H", "a,b,c", *COUNTING, **on_a(cluster, flavour))
    ranks = job.training(0, copies=2)
    assert len(job.commits()) == 2
    for restart, (victim, hosts) in enumerate([(0, "bc"), (1, "ba")], 1):
        stored = max(job.commits().values())
        kill(ranks[victim]["pid"])
        ranks = job.training(restart, copies=2)
        assert hosts_of(ranks) == hosts
        assert ranks[0]["step"] >= stored
    assert "host a is on the blacklist" in job.output
    assert list(dict.fromkeys(job.finish())) == [3, 2]


def test_a_host_returns_after_its_cooldown(start, cluster, tmp_path):
    flags = ["--min-np", 1, "-H", "a,b", "--blacklist-cooldown-range", 2, 2]
    job = start(*flags, *COUNTING, **on_a(cluster, "mpich"))
    job.training(0)
    (tmp_path / "fail.0").touch()
    assert [hosts_of(job.training(restart)) for restart in (1, 2)] == ["b", "ba"]
    assert "host a is on the blacklist for 2 s" in job.output
    job.finish()


def test_the_state_moves_when_every_host_is_replaced(start, cluster, discovery):
    discovery.lists("b:2")
    job = start("--min-np", 1, *discovery.flags, *COUNTING, **on_a(cluster, "openmpi"))
    job.training(0)
    discovery.lists("c")
    ranks = job.training(1)
    assert hosts_of(ranks) == "c"
    assert ranks[0]["step"] == job.events("leave", 0)[0]["step"] > 0
    job.finish()


def test_the_first_host_crashes(start, mortal, flavour):
    job = start("-np", 3, "--min-np", 2, "-H", "b,c,d", *COUNTING, **on_a(mortal, flavour))
    job.training(0, copies=2)
    stored = min(job.commits().values())
    crash(mortal, job, "b")
    ranks = job.training(1, copies=2)
    assert hosts_of(ranks) == "cd"
    assert ranks[0]["step"] >= stored
    assert "host b is lost" in job.output
    job.finish()


def test_every_host_crashes_and_the_state_folder_remains(start, mortal):
    flags = ["--min-np", 1, "--max-np", 2, "-H", "b,c,d", "--state-dir", "state"]
    job = start(*flags, *COUNTING, **on_a(mortal, "mpich"))
    assert hosts_of(job.training(0)) == "bc"
    stored = max(job.commits().values())
    crash(mortal, job, "b", "c")
    ranks = job.training(1)
    assert hosts_of(ranks) == "d"
    assert ranks[0]["step"] >= stored
    job.finish()


@pytest.mark.long
def test_a_job_that_has_lost_every_copy_does_not_start_afresh(start, mortal):
    job = start("--min-np", 1, "--max-np", 2, "-H", "b,c,d", *COUNTING, **on_a(mortal, "mpich"))
    job.training(0, copies=2)
    time.sleep(3)  # The launcher asks its hosts for news once a second.
    crash(mortal, job, "b", "c")
    assert "every copy of the job's state was lost" in last_line(job.end(status=1))
    assert not job.events("start", 1)


@pytest.mark.long
def test_a_link_is_cut(start, mortal, flavour):
    flags = ["--min-np", 2, "-H", "b,c,d", "--peer-timeout", 5]
    job = start(*flags, *COUNTING, **on_a(mortal, flavour))
    job.training(0, copies=2)
    stored = min(job.commits().values())
    mortal.run("b", "ip", "link", "set", mortal.interface("b"), "down")
    ranks = job.training(1, copies=2)
    assert hosts_of(ranks) == "cd"
    assert ranks[0]["step"] >= stored
    crash(mortal, job, "b")
    job.finish()


@pytest.mark.long
def test_a_host_that_never_answers_is_left_out(start, cluster):
    job = start("--min-np", 2, "-H", f"a,{UNPLUGGED},b", *COUNTING, **on_a(cluster, "mpich"))
    assert hosts_of(job.training(0)) == "ab"
    job.says(f"host {UNPLUGGED} cannot take part yet")
    job.finish()


@pytest.mark.long
def test_commits_outlast_a_dropped_ssh_connection(start, mortal):
    job = start("--min-np", 1, "-H", "b", *COUNTING, **on_a(mortal, "mpich"))
    ranks = job.training(0)
    stored = max(job.commits().values())
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in mortal.processes("a")}
    (connection,) = (pid for pid, text in commands.items() if " keep keep " in text)
    kill(connection)
    time.sleep(1)
    kill(*pids_of(ranks))
    assert job.training(1)[0]["step"] >= stored
    job.finish()


@pytest.mark.long
def test_preemptions_are_not_taken_for_one_error_of_the_script(start, cluster):
    job = start("--min-np", 1, "-H", "b", *COUNTING, **on_a(cluster, "mpich"))
    for restart in range(5):
        (rank,) = job.training(restart)
        relay = Path(f"/proc/{rank['pid']}/stat").read_text().rpartition(")")[2].split()[1]
        os.kill(int(relay), signal.SIGTERM)
    job.training(5)
    assert "the system stopped rank 0 on b" in job.output
    job.finish()


def test_a_state_folder_that_a_host_does_not_share_is_refused(start, cluster, tmp_path):
    (tmp_path / "state").mkdir()
    cluster.run("b", "mount", "-t", "tmpfs", "tmpfs", tmp_path / "state")
    try:
        job = start(
            "-np", 2, "-H", "a,b", "--state-dir", "state", *COUNTING, **on_a(cluster, "mpich")
        )
        output = job.end(status=1)
    finally:
        cluster.run("b", "umount", "--lazy", tmp_path / "state")
    assert "host b does not see the launcher's" in output
    assert "restart 1" not in output


def test_under_plain_mpirun_the_next_launch_goes_on(start, cluster, flavour):
    on_a(cluster, flavour)
    mpirun = cluster.mpirun(flavour, {"a": 1, "b": 1})
    command = under(mpirun, COUNTING, {"ROUNDEL_STATE_DIR": "state"})
    first = start(launcher=command)
    ranks = first.training(0)
    stored = max(first.commits().values())
    kill(*pids_of(ranks))
    assert first.launcher.wait(60) != 0
    second = start(launcher=command)
    assert second.training(0)[0]["step"] >= stored
    second.finish()


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_fifty_kills_on_two_hosts(start, cluster):
    chance = random.Random(50)
    job = start("-np", 2, "-H", "a,b", "--max-restarts", 50, *COUNTING, **on_a(cluster, "mpich"))
    stored = 0
    for restart in range(51):
        ranks = job.training(restart)
        assert ranks[0]["step"] >= stored
        time.sleep(chance.uniform(0, 0.05))
        stored = max(job.commits().values())
        if restart < 50:
            kill(*chance.sample(pids_of(ranks), chance.randint(1, 2)))
    assert set(job.finish()) == {2}
