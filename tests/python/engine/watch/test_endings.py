"""How a job of real ranks ends, and what it leaves: after a failure, a signal or a kill."""

import contextlib
import os
import re
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from launching import TIMEOUT, all_dead, eventually, layouts, verdict

pytestmark = pytest.mark.timeout(180)


supervised = layouts("run", "run-openmpi-hosts", "run-mpich-hosts")

# Returns once every rank has printed its process id.
START = """
roundel.init()
rank = roundel.rank()
say("pid", rank, os.getpid())
roundel.barrier()
"""
WAIT_FOR_GO = """
while not os.path.exists("go"):
    time.sleep(0.01)
"""


def pids_of(job, ranks=3):
    return [int(pid) for _, pid in sorted(job.wait_for(r"pid (\d+) (\d+)", ranks))]


def last_line(job):
    return job.output.splitlines()[-1]


def in_folder(folder):
    """The processes that work in a folder, which are those of the jobs that were started there."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (entry / "cwd").readlink() == folder:
                found.append(int(entry.name))
    return found


def sockets_of(pid, table):
    """The process's rows of a table in /proc/net, as lists of words."""
    inodes = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            inodes.update(re.findall(r"^socket:\[(\d+)\]", str(descriptor.readlink())))
    listing = Path(f"/proc/{pid}/net/{table}")
    rows = [line.split() for line in listing.read_text().splitlines()] if listing.exists() else []
    return [row for row in rows if row[6 if table == "unix" else 9] in inodes]


class TestFailure:
    @pytest.mark.parametrize(
        ("death", "cause", "under_mpirun"),
        [
            ("raise KeyError('label')", "KeyError: 'label'", "KeyError: 'label'"),
            (
                "os.kill(os.getpid(), signal.SIGKILL)",
                "it was killed by SIGKILL",
                "rank 2 .*(died|signal 9)|EXIT CODE: 9",
            ),
            (
                "sys.exit()",
                # The last part is for MPICH, which can crash in a send to a rank that has failed.
                "it (exited with status 0|left the job) while rank [01] needed it"
                "(, and then it was killed by SIGSEGV)?",
                "rank 2 .*has shut down or reached the end of its program",
            ),
        ],
        ids=["raises", "is killed", "exits early"],
    )
    def test_the_first_rank_to_fail_is_named(self, start_job, layout, death, cause, under_mpirun):
        job = start_job(f"{START}\nif rank == 2: {death}\nwhile True: roundel.allreduce(1.0)")
        pids = pids_of(job)
        assert job.finish() != 0
        eventually(lambda: all_dead(pids))
        if layout.supervised:
            assert re.fullmatch(verdict(2, cause, layout.host_of(2)), last_line(job)), job.output
            assert "also failed" not in job.output
        else:
            assert re.search(under_mpirun, job.output), job.output

    # MPICH would crash rank 0 in a heartbeat, a goodbye or any other message to the dead.
    @layouts("run-mpich-hosts")
    def test_a_rank_that_knows_of_a_death_ends_in_its_own_way(self, start_job):
        job = start_job(f"""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
{START}
if rank == 2:
    time.sleep(0.3)  # Rank 0 has sent all that it will for the barrier.
    os.kill(os.getpid(), signal.SIGKILL)
try:
    roundel.barrier()
except roundel.PeerLostError:
    if rank == 0:
        time.sleep(0.3)
        roundel.shutdown()
        say("rank 0 has shut down")
    raise
""")
        assert job.finish() == 1
        assert "rank 0 has shut down" in job.output
        assert last_line(job) == verdict(2, "it was killed by SIGKILL", "b")

    @supervised
    def test_ranks_that_are_busy_elsewhere_are_stopped(self, start_job, layout):
        job = start_job(f"""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
{START}
if rank == 1:
    raise OSError("no\\x1b[2J data")
time.sleep(300)
""")
        pids = pids_of(job)
        assert job.finish() == 1
        assert all_dead(pids)
        assert "roundel: killing what still runs after 1 s" in job.output
        assert last_line(job) == verdict(1, "OSError: no [2J data", layout.host_of(1))

    @supervised
    def test_a_rank_that_hangs_in_its_exit_is_still_the_cause(self, start_job, layout):
        job = start_job(f"""{START}
if rank == 1:
    threading.Thread(target=time.sleep, args=[300]).start()
    raise KeyError("label")
roundel.barrier()
""")
        assert job.finish() == 1
        assert last_line(job) == verdict(1, "KeyError: 'label'", layout.host_of(1))

    @supervised
    def test_the_rank_at_fault_is_left_to_exit_by_itself(self, start_job):
        job = start_job(f"""
import atexit
def leave():
    while not os.path.exists("stopped"):
        time.sleep(0.01)
    os._exit(7)
if os.environ["HOROVOD_RANK"] != "1":
    signal.signal(signal.SIGTERM, lambda *_: (open("stopped", "w"), os._exit(1)))
{START}
if rank == 1:
    atexit.register(leave)
    raise KeyError("label")
time.sleep(300)
""")
        assert job.finish() == 1
        assert "Process 1 exit with status code 7." in job.output

    @supervised
    def test_a_rank_that_ends_before_init_is_named(self, start_job, layout):
        script = "if os.environ['HOROVOD_RANK'] != '1': roundel.init()"
        job = start_job(script, flags=["--start-timeout", 1000])
        assert job.finish() == 1
        cause = "it exited with status 0 while rank [02] needed it"
        assert re.fullmatch(verdict(1, cause, layout.host_of(1)), last_line(job)), job.output


@layouts("run", "run-openmpi-hosts", "mpich-hosts")
def test_ranks_that_leave_the_same_operations_unawaited_end_well(start_job):
    job = start_job("""
roundel.init()
rank = roundel.rank()
submit = lambda: [roundel.allreduce_async(np.ones(1 << 16)) for _ in range(20)]
handles = submit()
if rank == 2:  # It comes to the rest only once it knows that the others have gone.
    try:
        roundel.synchronize(roundel.allreduce_async(1.0, name="never answered"))
    except roundel.PeerLostError:
        say("rank 2 is late")
handles += submit()
if rank == 2:
    try:
        roundel.synchronize(handles[-1])
    except roundel.PeerLostError:
        say("a wait still tells")
""")
    assert job.finish() == 0, job.output
    assert "rank 2 is late" in job.output
    assert "a wait still tells" in job.output


class TestSignals:
    # Rank 0 never comes to the allreduce in which the others wait.
    BLOCKED = f"""
def save(number, frame):
    time.sleep(float(os.environ["SECONDS_TO_SAVE"]))
    say("saved", rank, signal.Signals(number).name)
    while len([name for name in os.listdir() if name.startswith("saved")]) < 3:
        open(f"saved.{{rank}}", "w").close()
        time.sleep(0.01)
    sys.exit(1)
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, save)
{START}
threading.Timer(0.2, say, ["blocked"]).start()
roundel.allreduce(1.0) if rank else time.sleep(300)
"""

    @supervised
    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
    def test_blocked_ranks_get_the_signal_and_time_to_save(self, start_job, number):
        job = start_job(self.BLOCKED, env={"SECONDS_TO_SAVE": 2 * (number == signal.SIGTERM)})
        job.wait_for("blocked", 3)
        job.launcher.send_signal(number)
        assert job.finish() == 1
        assert sorted(re.findall(r"saved (.*)", job.output)) == [
            f"{rank} {number.name}" for rank in range(3)
        ]
        assert last_line(job) == f"roundel: the job was stopped by {number.name}"

    @supervised
    @pytest.mark.parametrize("work", ["time.sleep(0.01)", "roundel.allreduce(1.0)"])
    def test_a_rank_saves_long_after_the_others_have_died(self, start_job, work):
        script = f"""
def save(*_):
    open("saving", "w").close()
    time.sleep(3)
    say("saved")
    sys.exit(1)
def die(number, _):
    while not os.path.exists("saving"):
        time.sleep(0.01)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
signal.signal(signal.SIGTERM, save if os.environ["HOROVOD_RANK"] == "0" else die)
{START}
say("training")
while True:
    {work}
"""
        # With its default transport, MPICH crashes in a send to a dead rank.
        safe_mpich = {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_CH4_OFI_ENABLE_INJECT": 0}
        job = start_job(script, env=safe_mpich if "allreduce" in work else {})
        job.wait_for("training", 3)
        job.launcher.terminate()
        assert job.finish() == 1
        assert "saved" in job.output

    # Open MPI stops one host after another, and aborts ranks whose peers have gone.
    @layouts("openmpi", "mpich", "mpich-hosts")
    def test_blocked_ranks_get_the_signal_of_mpirun(self, start_job, tmp_path):
        job = start_job(self.BLOCKED, env={"SECONDS_TO_SAVE": 0})
        pids = pids_of(job)
        job.wait_for("blocked", 3)
        job.launcher.terminate()
        job.finish()
        eventually(lambda: all_dead(pids))
        # An mpirun that is ending may drop output.
        assert sorted(file.suffix for file in tmp_path.glob("saved.*")) == [".0", ".1", ".2"]

    @supervised
    @pytest.mark.parametrize("ending", ["grace period", "second Ctrl-C"])
    def test_ranks_that_save_for_ever_are_killed(self, start_job, ending):
        seconds = 0.3 if ending == "grace period" else 1000
        flags = ["--grace-period", seconds]
        job = start_job(self.BLOCKED, env={"SECONDS_TO_SAVE": 300}, flags=flags)
        pids = pids_of(job)
        job.wait_for("blocked", 3)
        job.launcher.send_signal(signal.SIGINT)
        if ending == "second Ctrl-C":
            job.wait_for("the ranks have 1000 s to finish; another Ctrl-C kills them")
            job.launcher.send_signal(signal.SIGINT)
        assert job.finish() == 1
        assert all_dead(pids)
        assert job.output.splitlines()[-2:] == [
            "roundel: killing what still runs" + " after 0.3 s" * (ending == "grace period"),
            "roundel: the job was stopped by SIGINT",
        ]


def test_nothing_outlives_a_killed_launcher(start_job, layout, request, tmp_path):
    cluster = request.getfixturevalue("cluster") if layout.mpi else None

    def on_hosts():
        return {pid for host in "ab" for pid in cluster.processes(host)} if cluster else set()

    earlier = on_hosts()
    # Only `roundel run` can follow a daemon, which leaves its rank's session.
    script = f"""
import subprocess
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run(["sh", "-c", "sleep 300 &"], start_new_session={layout.supervised})
{START}
roundel.allreduce(np.ones(100_000))
say("busy")
roundel.barrier() if rank else time.sleep(300)
"""
    job = start_job(script, env={} if layout.supervised else {"TMPDIR": tmp_path})
    ranks = pids_of(job)
    job.wait_for("busy", 3)
    processes = {*in_folder(tmp_path), *(on_hosts() - earlier)}
    assert len(processes) >= 7

    files = set()
    for rank, pid in enumerate(ranks):
        maps = Path(f"/proc/{pid}/maps").read_text()
        shared = re.findall(r"^\S+ rw.s \S+ \S+ \S+ +(/.*)", maps, re.MULTILINE)
        assert shared or layout.two_hosts
        root = cluster.root(layout.host_of(rank)) if cluster else ""
        sockets = [row[-1] for row in sockets_of(pid, "unix") if row[-1].startswith("/")]
        files |= {Path(f"{root}{name}") for name in shared + sockets}

    job.launcher.kill()
    # A socket or memory that has no file ends with the last process that holds it.
    eventually(lambda: all_dead(processes) and not in_folder(tmp_path))
    left = [str(file) for file in files if file.exists()]
    # Nothing removes the session folder of Open MPI's own mpirun.
    assert [file for file in left if layout.supervised or f"{tmp_path}/ompi." not in file] == []


class TestNeighbours:
    @layouts("run", "openmpi", "mpich", "run-mpich-hosts")
    def test_one_job_fails_and_the_other_goes_on(self, start_job, tmp_path):
        survivor = start_job(
            f"{START}{WAIT_FOR_GO}say('sum', roundel.allreduce(rank + 1, op=roundel.Sum))", ranks=2
        )
        pids_of(survivor, 2)
        victim = start_job(f"{START}\nassert rank == 0\nroundel.allreduce(100)", ranks=2)
        assert victim.finish() != 0
        (tmp_path / "go").touch()
        assert survivor.finish() == 0, survivor.output
        assert re.findall(r"sum (.*)", survivor.output) == ["3", "3"]

    @layouts("run", "openmpi", "mpich")
    def test_a_job_on_one_host_opens_no_network_port(self, start_job, layout, tmp_path):
        job = start_job(START + WAIT_FOR_GO)
        ranks = pids_of(job)

        def ports(pids):
            tables = ("tcp", "tcp6", "udp", "udp6")
            return {row[1] for pid in pids for table in tables for row in sockets_of(pid, table)}

        processes = in_folder(tmp_path)
        assert set(processes) > set(ranks)
        assert all(sockets_of(pid, "unix") for pid in ranks)
        if layout.supervised:
            assert ports(processes) == set()
        else:  # An mpirun has ports of its own, and Hydra's ranks inherit one.
            assert ports([job.launcher.pid])
            assert ports(ranks) <= ports([job.launcher.pid])
        (tmp_path / "go").touch()
        assert job.finish() == 0

    @layouts("run")
    @pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
    def test_strangers_cannot_join_a_job(self, start_job, tmp_path):
        job = start_job(
            """
rank = int(os.environ["ROUNDEL_RANK"])
say("pid", rank, os.getpid())
while rank == 1 and not os.path.exists("go"):
    time.sleep(0.01)
roundel.init()
say("sum", roundel.allreduce(rank + 1, op=roundel.Sum))
""",
            ranks=2,
        )
        waiting = pids_of(job, 2)[0]

        def listeners():
            return [row[7] for row in sockets_of(waiting, "unix") if row[3] == "00010000"]

        eventually(listeners)
        (name,) = listeners()

        def call():
            caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            caller.settimeout(TIMEOUT)
            caller.connect(name.replace("@", "\0", 1))
            return caller

        with call() as same_user:
            as_nobody(f"""
caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
caller.connect("\\0{name[1:]}")
assert caller.recv(1) == b""
""")
            same_user.setblocking(False)
            with pytest.raises(BlockingIOError):  # It is given time to say who it is.
                same_user.recv(1)
        # One of these has the size of a real greeting: a job's id, a rank, the size, and more.
        for size in range(384, 512, 4):
            with call() as other_job:
                other_job.send(struct.pack("256sii", b"another job", 1, 2).ljust(size, b"\0"))
                assert other_job.recv(1) == b""
        (tmp_path / "go").touch()
        assert job.finish() == 0, job.output
        assert re.findall(r"sum (.*)", job.output) == ["3", "3"]

    @layouts("run")
    @pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
    def test_another_user_cannot_report_a_failure(self, start_job, layout):
        job = start_job("say('socket', os.environ['ROUNDEL_REPORT_SOCKET']); time.sleep(300)", 1)
        address = "\0" + job.wait_for(r"socket (\S+)\n")[0]
        failed = struct.pack("IIiiddd", 1, 0, 0, -1, 0, 0, 0)
        as_nobody(
            "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)"
            f".sendto({failed + b'from a stranger'!r}, {address!r})"
        )
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as owner:
            for datagram in (b"", failed[:-1], b"\xff" * 5000, failed + b"from the owner"):
                owner.sendto(datagram, address)
        assert job.finish() == 1
        assert last_line(job) == verdict(0, "from the owner")


def as_nobody(code):
    script = f"import os, socket\nos.setuid(65534)\n{code}"
    subprocess.run([sys.executable, "-IS", "-c", script], check=True, timeout=TIMEOUT)


class TestSummary:
    @supervised
    def test_the_straggler_is_named(self, start_job, layout):
        script = f"""{START}
for step in range(3):
    time.sleep(0.5 * (rank == 1))
    roundel.allreduce(np.ones(1000))
"""
        job = start_job(script, flags=["--summary"])
        assert job.finish() == 0, job.output
        *_, title, first, second, third, conclusion = job.output.splitlines()
        assert title.split() == ["rank", "host", "computing", "waiting", "transferring"]
        for rank, row in enumerate((first, second, third)):
            assert row.split()[:2] == [str(rank), layout.host_of(rank)]
            computing, waiting, _ = map(float, re.findall(r"([\d.]+) s", row))
            assert computing >= 1.5 if rank == 1 else waiting > computing
        assert conclusion.startswith(f"roundel: the straggler is rank 1 on {layout.host_of(1)}: ")

    @layouts("run")
    def test_a_job_without_the_engine_has_none(self, start_job):
        job = start_job("", ranks=1, flags=["--summary"])
        assert job.finish() == 0
        assert last_line(job).startswith("roundel: there is no summary")
