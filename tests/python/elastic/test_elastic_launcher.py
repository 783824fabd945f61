"""When the launcher starts a job again, and when it does not. The ranks load no engine."""

import re
import signal

import pytest

from launching import FAMILY, ROUNDEL, SLEEP, all_dead, eventually, sh
from tests.python.elastic.support import last_line

COUNT = "$ROUNDEL_RESTART_COUNT"


def test_any_command_is_restarted_and_told_so(start, tmp_path):
    command = sh(f"echo run {COUNT} $ROUNDEL_LAUNCH_ID; [ {COUNT} = 2 ]")
    output = start("-np", 1, "--max-restarts", 5, "--output-filename", "logs", *command).end()
    runs = re.findall(r"run (\d) (\w+)", output)
    assert runs == [(str(count), runs[0][1]) for count in range(3)]
    assert re.findall(r"restart (\d), with 1 rank on", output) == ["1", "2"]
    assert (tmp_path / "logs/rank.0/stdout").read_text().count("run") == 3
    assert runs[0][1] not in start("-np", 1, "--max-restarts", 5, *command).end()


def test_a_job_that_a_rank_starts_is_no_part_of_the_ranks_job(start, tmp_path):
    (tmp_path / "show").write_text("""
        echo "$1: ${ROUNDEL_STATE_DIR##*/},${ROUNDEL_ELASTIC_JOB:+job},${ROUNDEL_LAUNCH_ID:+id}\\
,$ROUNDEL_RESTART_COUNT,$HOROVOD_ELASTIC;"
    """)
    script = f"""set -e
        [ {COUNT} = 1 ]
        sh show outer
        "{ROUNDEL}" run -np 1 sh show plain
        "{ROUNDEL}" run -np 1 --max-restarts 0 sh show restarting
        ROUNDEL_STATE_DIR=own "{ROUNDEL}" run -np 1 sh show chosen"""
    output = start("-np", 1, "--min-np", 1, "--state-dir", "state", *sh(script)).end()
    assert dict(re.findall(r"(\w+): (\S*);", output)) == {
        "outer": "state,job,id,1,1",
        "plain": ",,id,1,",
        "restarting": ",job,id,0,",
        "chosen": "own,,id,1,",
    }


@pytest.mark.parametrize(
    ("flags", "runs", "reason"),
    [
        ("--max-restarts 0", 1, "--max-restarts 0 has been reached"),
        ("--max-restarts 4", 5, "--max-restarts 4 has been reached"),
        ("--min-np 1 --reset-limit 1", 2, "--reset-limit 1 has been reached"),
        ("--min-np 1", 3, "3 runs in a row have failed before storing a commit"),
    ],
)
def test_a_command_that_keeps_failing_is_given_up(start, flags, runs, reason):
    command = sh(f"[ $rank = 0 ] && {SLEEP}; echo failing; exit 7")
    output = start("-np", 2, *flags.split(), *command).end(status=1)
    assert output.count("failing") == runs
    assert re.search(f"not restarting: {reason}.*rank 1 on .*status 7", last_line(output))


def test_bad_usage_is_not_restarted(start):
    assert "restart" not in start("-np", 1, "--max-restarts", 3, *sh("exit 2")).end(status=1)
    assert "restart" not in start("-np", 1, "--max-restarts", 3, "no-such-program").end(status=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_ranks_and_restarts_nothing(start, number):
    command = sh("trap 'echo saved; exit 1' INT TERM; echo ready; while :; do sleep 0.05; done")
    job = start("-np", 2, "--max-restarts", 3, *command)
    job.until(lambda: job.output.count("ready") == 2)
    job.launcher.send_signal(number)
    output = job.end(status=1)
    assert (output.count("ready"), output.count("saved")) == (2, 2)
    assert number.name in last_line(output)


def test_a_killed_launcher_leaves_nothing(start, discovery):
    discovery.lists("localhost:2")
    job = start("-np", 2, *discovery.flags, *sh(FAMILY + SLEEP))
    job.until(lambda: job.output.count("\n") == 2)
    pids = re.findall(r"[: ](\d+)", job.output)
    assert len(pids) == 6
    assert list(job.temporary.iterdir())
    job.launcher.kill()
    eventually(lambda: all_dead(pids) and not list(job.temporary.iterdir()))


def test_the_job_waits_for_its_slots_and_takes_at_most_max_np(start, discovery):
    discovery.lists()
    flags = ["-np", 2, "--max-np", 3, "--slots-per-host", 5, *discovery.flags]
    job = start(*flags, *sh("echo size $HOROVOD_SIZE $HOROVOD_ELASTIC"))
    job.says("waiting up to 600 s, because the job has 0 of the 2 slots")
    discovery.lists("localhost")
    assert job.end().count("size 3 1") == 3


def test_the_wait_for_slots_ends(start, discovery):
    discovery.lists("localhost:1")
    output = start("-np", 2, "--elastic-timeout", 0.3, *discovery.flags, "true").end(status=1)
    assert "1 of the 2 slots that it needs after 0.3 s; see --elastic-timeout" in output
    job = start("-np", 2, *discovery.flags, "true")
    job.says("waiting")
    job.launcher.terminate()
    assert "stopped by SIGTERM" in job.end(status=1)


def test_a_later_failure_of_the_discovery_script_is_only_told(start, discovery, tmp_path):
    discovery.lists("localhost:1")
    job = start("-np", 1, *discovery.flags, *sh("echo ready; until [ -e go ]; do sleep 0.05; done"))
    job.says("ready")
    (tmp_path / "listed").unlink()
    job.says("keeping the hosts that it last listed")
    (tmp_path / "go").touch()
    assert "restart" not in job.end()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--min-np", 3], "--min-np 3 is above -np 2"),
        (["--max-np", 1], "-np 2 is above --max-np 1"),
        (["--min-np", 0], "--min-np must be a whole number from 1 to 65536"),
        (["--max-restarts", "many"], "--max-restarts must be a whole number"),
        (["--elastic-timeout", "soon"], "--elastic-timeout must be a number"),
        (["--blacklist-cooldown-range", 5, 4], "1 <= LO <= HI <= 3600, not '5 4'"),
        (["--blacklist-cooldown-range", 5], "takes two whole numbers"),
        (["--state-dir", "plain"], "cannot keep state in"),
        (["--host-discovery-script", "true", "-H", "localhost:2"], "excludes"),
        (["--host-discovery-script", "plain"], "is not executable"),
        (["--host-discovery-script", "echo no token >&2; exit 3"], "status 3: no token"),
        (["--host-discovery-script", "echo 'a;b:1'"], "its output, line 1"),
        (["--host-discovery-script", "head -c 2000000 /dev/zero"], "limit of 1 MiB"),
        (["--host-discovery-script", "sleep 99", "--start-timeout", 0.2], "did not end within"),
    ],
)
def test_bad_flags(start, tmp_path, flags, message):
    (tmp_path / "plain").touch()
    (line,) = start("-np", 2, *flags, "echo", "started").end(status=2).splitlines()
    assert message in line


def test_a_dry_run_starts_and_makes_nothing(start, tmp_path):
    output = start("--min-np", 2, "--state-dir", "state", "--dry-run", "touch", "x").end()
    assert output.endswith("touch x\n")
    assert [each.name for each in tmp_path.iterdir()] == ["launch0.log"]
