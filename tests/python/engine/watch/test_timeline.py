"""The timeline and the summary of real jobs."""

import collections
import itertools
import json
import os
import re
import signal

import pytest

from launching import eventually, layouts

STEPS = """
    roundel.init()
    roundel.barrier()
    for step in range(5):
        time.sleep(0.1 if roundel.rank() == 1 else 0)
        handles = [roundel.allreduce_async(np.ones((2, 3), np.float32)) for _ in range(2)]
        roundel.broadcast(np.ones(2), root_rank=0, name='say "hi"')
        for handle in handles:
            roundel.synchronize(handle)
"""


def spans_in(path):
    """Checks what Perfetto demands: no span of a thread overlaps the next."""
    spans = [event for event in json.loads(path.read_text()) if event["ph"] == "X"]
    threads = collections.defaultdict(list)
    for span in spans:
        start = round(span["ts"] * 1000)
        threads[span["pid"], span["tid"]].append((start, start + round(span["dur"] * 1000)))
    for times in threads.values():
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(times)))
    return spans


def count(spans, name):
    return collections.Counter(span["pid"] for span in spans if span["name"] == name)


@layouts("run", "run-openmpi-hosts", "mpich-hosts")
def test_one_trace_shows_all_ranks_and_who_waited(start_job, layout, tmp_path):
    settings = {"flags": ["--timeline-filename", "t.json", "--timeline-mark-cycles"]}
    if not layout.supervised:
        settings = {"env": {"HOROVOD_TIMELINE": "t.json", "HOROVOD_TIMELINE_MARK_CYCLES": 1}}
    job = start_job(STEPS, **settings)
    assert job.finish() == 0, job.output
    spans = spans_in(tmp_path / "t.json")
    assert count(spans, "ALLREDUCE") == {0: 10, 1: 10, 2: 10}
    assert count(spans, "BROADCAST") == {0: 5, 1: 5, 2: 5}
    details = next(span["args"] for span in spans if span["name"] == "ALLREDUCE")
    assert (details["dtype"], details["shape"], details["bytes"]) == ("float32", "[2, 3]", 24)
    waited = collections.Counter()
    for span in spans:
        waited[span["pid"]] += span["dur"] * (span["name"] == "NEGOTIATE_BROADCAST")
    assert min(waited, key=waited.get) == 1
    text = (tmp_path / "t.json").read_text()
    assert "CYCLE_START" in text
    assert json.dumps("rank 2 on host b" if layout.two_hosts else "rank 2") in text


@layouts("run", "openmpi-hosts")
@pytest.mark.parametrize("victim", [0, 1])
def test_the_trace_is_whole_after_a_rank_is_killed(start_job, tmp_path, victim):
    script = """
        roundel.init()
        say("rank", roundel.rank(), "is", os.getpid())
        while True:
            roundel.allreduce(np.ones(1))
            time.sleep(0.002)
    """
    job = start_job(script, ranks=2, env={"ROUNDEL_TIMELINE": "t.json"})
    pids = dict(job.wait_for(r"rank (\d) is (\d+)", 2))
    eventually(lambda: (tmp_path / "t.json").read_text().count('"ALLREDUCE","ph":"X","pid":1') > 50)
    os.kill(int(pids[str(victim)]), signal.SIGKILL)
    assert job.finish() != 0
    counts = count(spans_in(tmp_path / "t.json"), "ALLREDUCE")
    assert counts[0] > 0
    assert counts[1] > 50


@layouts("run", "run-openmpi-hosts")
@pytest.mark.parametrize("culprit", [0, 1])
def test_the_trace_reaches_the_last_operation_before_an_exception(start_job, tmp_path, culprit):
    """The other ranks are busy, so the launcher's signal is the first that they hear of it."""
    script = f"""
        roundel.init()
        for step in range(5):
            roundel.broadcast(np.ones(2), root_rank=0)
        roundel.barrier()
        if roundel.rank() == {culprit}:
            raise KeyError("label")
        time.sleep(60)
    """
    job = start_job(script, flags=["--timeline-filename", "t.json"])
    assert job.finish() != 0
    assert count(spans_in(tmp_path / "t.json"), "BROADCAST") == {0: 5, 1: 5, 2: 5}


@layouts("run")
def test_the_trace_of_a_deadlock_shows_what_each_rank_waited_for(start_job, tmp_path):
    script = 'roundel.init(); roundel.allreduce(np.ones(1), name=f"of {roundel.rank()}")'
    settings = {"ROUNDEL_TIMELINE": "t.json", "ROUNDEL_STALL_CHECK_TIME_SECONDS": 2}
    job = start_job(script, env=settings)
    assert job.finish() != 0
    spans = [span for span in spans_in(tmp_path / "t.json") if span["name"] == "ALLREDUCE"]
    assert sorted(span["args"]["name"] for span in spans) == ["of 0", "of 1", "of 2"]
    assert all("deadlocked" in span["args"]["error"] for span in spans)


@layouts("run")
def test_rank_0_alone_can_start_and_stop_it(start_job, tmp_path):
    script = """
        import pathlib
        roundel.init()
        roundel.allreduce(np.ones(1), name="before")
        if roundel.rank() == 0:
            roundel.start_timeline(pathlib.Path("t.json"))
            time.sleep(1)
        roundel.barrier()
        roundel.allreduce(np.ones(1), name="during")
        roundel.barrier()
        if roundel.rank() == 0:
            roundel.stop_timeline()
            os.rename("t.json", "complete.json")
        roundel.allreduce(np.ones(1), name="after")
    """
    job = start_job(script)
    assert job.finish() == 0, job.output
    spans = spans_in(tmp_path / "complete.json")
    names = [span["args"]["name"] for span in spans if span["name"] == "ALLREDUCE"]
    assert names == ["during"] * 3


@layouts("run")
def test_a_file_that_cannot_be_written_is_the_cause_of_the_failure(start_job):
    job = start_job(STEPS, flags=["--timeline-filename", "missing/t.json"])
    assert job.finish() != 0
    assert re.search(r"cannot write the timeline '.*missing/t.json': No such", job.output)


@layouts("run")
def test_a_trace_that_outgrows_its_room_stays_valid_and_the_job_goes_on(start_job, tmp_path):
    script = """
        import resource
        roundel.init()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        for step in range(6000):
            roundel.allreduce(np.ones(1))
    """
    job = start_job(script, ranks=2, env={"ROUNDEL_TIMELINE": "t.json"})
    assert job.finish() == 0, job.output
    assert job.output.count("the timeline 't.json' ends here: File too large") == 1
    assert 0 < len(spans_in(tmp_path / "t.json")) < 4 * 6000


@layouts("openmpi")
def test_without_our_launcher_each_rank_prints_its_own_summary(start_job):
    job = start_job(STEPS, env={"ROUNDEL_SUMMARY": 1})
    assert job.finish() == 0, job.output
    found = re.findall(r"rank (\d): (\S+) s computing, (\S+) s waiting, \S+ s transfer", job.output)
    computing, waiting = ({int(row[0]): float(row[i]) for row in found} for i in (1, 2))
    assert computing[1] >= 0.5 > max(computing[0], computing[2])
    assert waiting[1] < min(waiting[0], waiting[2])


@layouts("run")
def test_a_rank_that_ends_after_rank_0_keeps_its_last_events(start_job, layout, tmp_path):
    script = """
        import time
        import numpy as np
        import roundel

        roundel.init()
        others = roundel.add_process_set([1, 2])
        if roundel.rank() > 0:
            time.sleep(0.2)
            roundel.allreduce(np.ones(2), process_set=others)
    """
    job = start_job(script, flags=["--timeline-filename", "t.json"])
    assert job.finish() == 0, job.output
    assert count(spans_in(tmp_path / "t.json"), "ALLREDUCE") == {1: 1, 2: 1}
