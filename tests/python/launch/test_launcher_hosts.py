"""`roundel run` across hosts, with real ssh and each mpirun. The ranks load no engine."""

import os
import signal
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

from launching import (
    CPUS,
    FAMILY,
    PACKAGE,
    ROUNDEL,
    SLEEP,
    TIMEOUT,
    all_dead,
    eventually,
    hidden,
    last_line,
    lines_of,
    python,
    read_numbers,
    sh,
    variables_of,
    verdict,
)
from namespaces import SUBNET, UNPLUGGED, Cluster

pytestmark = pytest.mark.timeout(120)

TWO_HOSTS = ("-np", 2, "-H", "a:1,b:1")
ALLREDUCE = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(rank + 1))"


def with_mpi4py(mpirun, code):
    folder = Path(mpirun).parents[1] / "lib"
    library = next(iter(sorted(folder.glob("libmpi.so.[14][20]"))), "libmpi.so.40")
    return ["env", f"MPI4PY_LIBMPI={library}", *(word for word in python(code) if word != "-S")]


class TestStarting:
    def test_ranks_fill_hosts_in_order(self, run, on_a):
        out, err = run("-np", 10, "-H", "a:6,b:4", "hostname", **on_a)
        assert [lines_of(rank, out) for rank in range(10)] == [["a"]] * 6 + [["b"]] * 4
        assert err == b""

    def test_ranks_get_what_local_ones_do(self, run, on_a, tmp_path):
        (tmp_path / "hosts").write_text("c\nlocalhost slots=2\nc:1\nb:1\nunplugged:8\n")
        outer = {"ROUNDEL_SIZE": "7", "ROUNDEL_JOB_ID": "old", "WORLD_SIZE": "7", "PMI_SIZE": "7"}
        out, _ = run("-np", 5, "--hostfile", "hosts", "--log-level=info", "env", env=outer, **on_a)
        local = variables_of(0, run("-np", 2, "--log-level=info", "env")[0])
        shared = {k: v for k, v in local.items() if k.startswith(("MALLOC", "OMP", "PYTHON"))}
        places = ["c 0 2 0 3", "c 1 2 0 2", "a 0 2 1 3", "a 1 2 1 2", "b 0 1 2 3"]
        names = ["HOSTNAME", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"]
        for rank, place in enumerate(places):
            seen = variables_of(rank, out)
            assert " ".join(seen[f"HOROVOD_{name}"] for name in names) == place
            assert (seen["HOROVOD_RANK"], seen["HOROVOD_SIZE"]) == (str(rank), "5")
            assert seen.items() >= {**shared, "ROUNDEL_LOG_LEVEL": "info"}.items()
            assert not any(seen.get(name) == value for name, value in outer.items())
            names_in_torchrun = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]
            assert [seen[name] for name in names_in_torchrun] == [
                str(rank),
                "5",
                *place.split()[1:3],
            ]
            assert (seen["GROUP_RANK"], seen["GROUP_WORLD_SIZE"]) == (str(rank // 2), "3")

    def test_arguments_and_variables_arrive_intact(self, run, on_a):
        words = [":", "", "a b", "$HOME", "'", '"', "`id`", "\\", "a\nb", "é", "%41", "+", ";", "*"]
        words += ["-np", "--mca", "a", "b", "--help", "--", "exec", "x" * 50_000]
        env = {f"V{i}": word for i, word in enumerate([*words, "a=b,c", " x "])}
        report = f"print(sys.argv[1:], [os.environ.get(f'V{{i}}') for i in range({len(env)})])"
        report += "; print(os.environ.get('CUDA_VISIBLE_DEVICES'))"
        private = {"CUDA_VISIBLE_DEVICES": "1"}
        out, _ = run(*TWO_HOSTS, *python(report), *words, env=env | private, **on_a)
        assert lines_of(0, out) == [f"{words} {list(env.values())}", "1"]
        assert lines_of(1, out) == [f"{words} {list(env.values())}", "None"]

    def test_thousands_of_arguments(self, run, on_a):
        words = [f"file {i}" for i in range(5000)]
        out, _ = run("-np", 1, "-H", "b", "printf", r"%s\n", *words, **on_a)
        assert lines_of(0, out) == words

    @pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
    def test_each_host_divides_its_cpus(self, run, on_a):
        def masks(*flags):
            report = python("print(*os.sched_getaffinity(0))")
            out, _ = run("-np", 2, *flags, *report, **on_a)
            return [set(lines_of(rank, out)[0].split()) for rank in range(2)]

        assert masks("-H", "b:2") == masks()
        assert masks("-H", "b:2", "--no-bind") == masks("--no-bind") != masks()

    def test_mpi_works_over_the_interfaces_named(self, run, on_a, cluster, mpirun):
        names = ",".join(cluster.interface(host) for host in "ab")
        for flags in ([], ["--network-interfaces", names], ["--network-interface", SUBNET]):
            out, _ = run(*TWO_HOSTS, *flags, *with_mpi4py(mpirun, ALLREDUCE), **on_a)
            assert lines_of(0, out) == lines_of(1, out) == ["3"]

    def test_mpi_on_one_host(self, run, on_a, mpirun):
        out, _ = run("-np", 2, "--mpi", *with_mpi4py(mpirun, ALLREDUCE), **on_a)
        assert lines_of(0, out) == lines_of(1, out) == ["3"]

    def test_port_and_key(self, run, on_a, cluster, tmp_path):
        key = tmp_path / "my key"
        key.symlink_to(cluster.other_key)
        flags = ["-np", 1, "-H", "b:1", "-p", cluster.other_port]
        out, _ = run(*flags, "-i", key.name, "printenv", "SSH_CONNECTION", **on_a)
        assert out.split()[-1] == b"2222"
        assert b"Permission denied" in run(*flags, "true", status=1, **on_a)[1]

    def test_arguments_for_mpirun(self, run, on_a, mpirun):
        is_open_mpi = "openmpi" in mpirun
        extra = "--bind-to none --tag-output -x 'V=a b'" if is_open_mpi else "-l -genv V 'a b'"
        out, _ = run(*TWO_HOSTS, "--mpi-args", extra, "printenv", "V", **on_a)
        assert sorted(out.splitlines()) == [b"[0]<stdout>:a b", b"[1]<stdout>:a b"]

    def test_binding_by_mpirun(self, run, on_a, mpirun):
        flags = "-genv I_MPI_PIN_PROCESSOR_LIST 0" if "impi" in mpirun else "--bind-to hwthread"
        report = python("print(len(os.sched_getaffinity(0)), os.environ['OMP_NUM_THREADS'])")
        out, _ = run(*TWO_HOSTS, "--binding-args", flags, *report, **on_a)
        assert lines_of(1, out) == ["1 1"]

    def test_dry_run_prints_a_command_that_works(self, run, on_a, cluster, tmp_path):
        flags = [*TWO_HOSTS, "--dry-run", "-p", cluster.other_port, "-i", cluster.other_key]
        line, _ = run(*flags, *sh('echo "$1" > "$(hostname)"'), "sh", "it's $x", **on_a)
        assert list(tmp_path.iterdir()) == []
        run(line.decode(), launcher=cluster.on("a", "sh", "-c"))
        assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text() == "it's $x\n"

    def test_slurm_names_the_nodes_and_gives_way_to_ssh(self, run, cluster, mpirun):
        env = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a,b", "SLURM_TASKS_PER_NODE": "1(x2)"}
        env |= {"SLURMD_NODENAME": "a", "HYDRA_BOOTSTRAP": "slurm", "ROUNDEL_MPIRUN": mpirun}
        rename = ["unshare", "--uts", "sh", "-c", 'hostname a.cluster && exec "$@"', "sh"]
        launcher = cluster.on("a", *rename, ROUNDEL, "run", "--dry-run")
        assert b" a:1,b:1 " in run("true", launcher=launcher, env=env)[0]
        assert b"roundel-ssh" in run("-p", 22, "true", launcher=launcher, env=env)[0]

    def test_awkward_network(self, run, cluster, mpirun):
        """Docker's bridge is on both hosts, b does not know a's name, and is named by IPv6."""
        with Cluster(2) as own:
            for host, number in zip("ab", "12", strict=True):
                own.run(host, "ip", "link", "add", "docker0", "up", "type", "bridge")
                own.run(host, "ip", "address", "add", "172.17.0.1/16", "dev", "docker0")
                address = [f"fd00::{number}/64", "dev", own.interface(host), "nodad"]
                own.run(host, "ip", "address", "add", *address)
            names = own.folder / "hosts.b"
            names.write_text(f"127.0.0.1 localhost\n{own.address('b')} b\n")
            own.run("b", "mount", "--bind", names, "/etc/hosts")
            launcher = own.on("a", f"ROUNDEL_MPIRUN={mpirun}", ROUNDEL, "run")
            for name in ("[fd00::2]", own.address("b")):
                hosts = f"[fd00::1]:1,{name}:1"
                out, _ = run(
                    "-np", 2, "-H", hosts, *with_mpi4py(mpirun, ALLREDUCE), launcher=launcher
                )
                assert lines_of(0, out) == lines_of(1, out) == ["3"]


@pytest.mark.parametrize("mpirun", ["mpich"], indirect=True)
class TestChecks:
    def test_every_unreachable_host_is_named(self, run, on_a, tmp_path):
        flags = ["-np", 3, "-H", f"b:1,{UNPLUGGED}:1,unknown:1", "--start-timeout", 2]
        _, err = run(*flags, "touch", "started", status=1, **on_a)
        first, second = err.decode().splitlines()
        assert f"host {UNPLUGGED}: no answer over ssh within 2 s" in first
        assert "host unknown: cannot be reached" in second
        assert list(tmp_path.iterdir()) == []

    def test_what_a_host_lacks_is_named(self, run, on_a, cluster, mpirun, tmp_path):
        (tmp_path / "train").write_text("#!/bin/sh\n")
        (tmp_path / "train").chmod(0o755)
        for path, message in [
            (tmp_path, "host b: cannot run './train'"),
            (tmp_path.parent, "host b: cannot enter the working directory"),
            (ROUNDEL.parent, f"host b: cannot run {ROUNDEL}"),
            (mpirun, f"host b: there is no {mpirun}"),
        ]:
            with hidden(cluster, "b", path):
                _, err = run("-np", 3, "-H", "a,b,c", "./train", status=2, **on_a)
            assert err.count(b"\n") == 1
            assert message in err.decode()

    def test_missing_interface_is_named(self, run, on_a, cluster):
        _, err = run(*TWO_HOSTS, "--network-interface", "eth0a", "true", status=2, **on_a)
        assert b"host b: no network interface matches eth0a; there are lo" in err

    @pytest.mark.parametrize("name", ["-oProxyCommand=touch", "b;touch x", "$(touch x)", "-x"])
    def test_host_name_is_never_an_option_or_a_command(self, run, on_a, tmp_path, name):
        _, err = run("-np", 1, f"--hosts={name}:1", "true", status=2, **on_a)
        assert b"is not a host name" in err
        assert list(tmp_path.iterdir()) == []

    def test_mpirun_that_stalls_is_given_up(self, run, on_a, tmp_path):
        (tmp_path / "stall").write_text(f"#!/bin/sh\n{SLEEP}\n")
        (tmp_path / "stall").chmod(0o755)
        flags = ["--start-timeout", 4, "--mpi-args", f"-launcher-exec {tmp_path}/stall"]
        _, err = run("-np", 1, "-H", "b", *flags, "true", status=1, **on_a)
        assert "started no rank on b within 4 s" in last_line(err)


class TestStreams:
    def test_bytes_pass_unchanged_and_lines_never_mix(self, run, on_a, tmp_path):
        chatter = python("""
for i in range(100):
    for piece in (b'%d @roundel-frame 0 X1\\0\\xff\\\\' % i, b'%d' % rank * 9000, b'\\n'):
        os.write(1, piece)
        os.write(2, piece)
os.write(1, b'a\\rb')
""")
        run("-np", 3, "--output-filename", "local", *chatter)
        out, err = run("-np", 3, "-H", "a:1,b:2", "--output-filename", "far", *chatter, **on_a)
        for stream, printed in [("stdout", out), ("stderr", err)]:
            expected = [(tmp_path / f"local/rank.{r}/{stream}").read_bytes() for r in range(3)]
            assert [
                (tmp_path / f"far/rank.{r}/{stream}").read_bytes() for r in range(3)
            ] == expected
            assert sorted(printed.splitlines()) == sorted(b"".join(expected).splitlines())

    def test_rank_zero_reads_a_terminal(self, start, on_a):
        keyboard, terminal = os.openpty()
        with os.fdopen(keyboard, "wb", 0) as keys, os.fdopen(terminal, "rb") as stdin:
            job = start("-np", 2, "-H", "b:2", "head", "-n1", stdin=stdin, **on_a)
            keys.write(b"typed\n")
            assert job.communicate(timeout=TIMEOUT)[0] == b"[0]<stdout>:typed\n"

    def test_closed_reader_ends_the_job(self, start, on_a):
        job = start(*TWO_HOSTS, *sh("while echo y; do sleep 0.01; done"), **on_a)
        job.stdout.close()
        assert job.wait(TIMEOUT) == 1
        assert "nobody reads" in last_line(job.stderr.read())


class TestEnding:
    def test_first_failure_ends_everything(self, start, on_a):
        script = f"""trap 'echo goodbye; exit 9' TERM
            {FAMILY} if [ $rank = 0 ]; then read go; kill -KILL $$; fi; wait"""
        job = start("-np", 3, "-H", "b:2,a:1", *sh(script), stdin=PIPE, stderr=STDOUT, **on_a)
        pids = read_numbers(job, 3)
        out, _ = job.communicate(b"\n", TIMEOUT)
        assert job.returncode == 1
        assert sorted(out.decode().splitlines()) == [
            "Process 0 exit with status code 137.",
            "[1]<stdout>:goodbye",
            "[2]<stdout>:goodbye",
            verdict(0, "it was killed by SIGKILL", "b"),
        ]
        assert all_dead(pids)

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
    def test_ranks_get_the_signal_and_time_to_save(self, start, on_a, mpirun, number):
        save_on_signal = f"""
from mpi4py import MPI
def save(*_):
    time.sleep(1.5 * rank * {number == signal.SIGTERM})
    print('saved')
    os._exit(5)
signal.signal({number.value}, save)
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b'1\\n'))
print(0)
while True:
    time.sleep(0.05)
"""
        job = start(*TWO_HOSTS, *with_mpi4py(mpirun, save_on_signal), **on_a)
        assert read_numbers(job, 2) == [0, 0]
        job.send_signal(signal.SIGUSR1)
        assert read_numbers(job, 2) == [1, 1]
        job.send_signal(number)
        out, err = job.communicate(timeout=TIMEOUT)
        assert lines_of(0, out) == lines_of(1, out) == ["saved"]
        assert job.returncode == 1
        assert [line for line in err.decode().splitlines() if "30 s to finish" not in line] == [
            f"roundel: the job was stopped by {number.name}"
        ]

    @pytest.mark.long
    def test_a_lost_host_is_named_with_no_rank_left_to_miss_it(self, start, cluster, mpirun):
        with Cluster(2) as own:
            launcher = own.on("a", f"ROUNDEL_MPIRUN={mpirun}", ROUNDEL, "run", "--peer-timeout", 2)
            job = start("-np", 1, "-H", "b", *sh(f"sleep 9; echo 0; {SLEEP}"), launcher=launcher)
            assert read_numbers(job, 1) == [0]  # A quiet rank is not a silent host.
            own.run("b", "ip", "link", "set", own.interface("b"), "down")
            _, err = job.communicate(timeout=TIMEOUT)
        assert job.returncode == 1
        assert last_line(err).startswith("roundel: host b is frozen or its link is cut")

    def test_abort_through_mpi_fails_the_job(self, run, on_a, mpirun):
        abort = "from mpi4py import MPI\nif rank: MPI.COMM_WORLD.Abort(7)\ntime.sleep(300)"
        _, err = run(*TWO_HOSTS, *with_mpi4py(mpirun, abort), status=1, **on_a)
        assert "mpirun" in last_line(err) or "status 7" in last_line(err)

    def test_nothing_outlives_a_killed_launcher(self, start, on_a):
        job = start(*TWO_HOSTS, *sh(f"trap '' TERM; {FAMILY} wait"), **on_a)
        pids = read_numbers(job, 2)
        job.kill()
        eventually(lambda: all_dead(pids))


def test_function_runs_on_hosts_that_share_no_temporary_folder(run, cluster, mpirun, tmp_path):
    script = """
import os, socket, roundel
def where(data):
    return socket.gethostname(), data[::-1]
def fail():
    if socket.gethostname() == 'b':
        raise KeyError('the cause')
for size in (200_000, 2_000_000):
    data = os.urandom(size)
    results = roundel.run(where, [data], num_proc=2, hosts='b:1,a:1')
    assert results == [('b', data[::-1]), ('a', data[::-1])]
try:
    roundel.run(fail, num_proc=2, hosts='a,b')
except RuntimeError as error:
    print(error)
"""
    private = tmp_path / "tmp"
    private.mkdir()
    env = {"ROUNDEL_MPIRUN": mpirun, "PYTHONPATH": str(PACKAGE.parent), "TMPDIR": str(private)}
    with hidden(cluster, "b", private):
        out, _ = run(script, launcher=cluster.on("a", sys.executable, "-c"), env=env)
    assert out.startswith(b"rank 1 failed:")
    assert b"KeyError: 'the cause'" in out
    assert list(tmp_path.iterdir()) == [private]
