"""Jobs under real MPIs: how they start, share a process with mpi4py, fail and end."""

import subprocess
import sys

import numpy as np
import pytest

import roundel
from harness import LAUNCHER, Job, launch, python_with, run_under

LIBRARIES = {"openmpi": "libmpi.so.40", "mpich": f"{sys.prefix}/lib/libmpi.so.12"}
OTHER = {"openmpi": "mpich", "mpich": "openmpi"}
PRELUDE = """
import os, sys, time
import numpy as np
def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")
"""


@pytest.fixture(params=LIBRARIES)
def flavour(request):
    return request.param


@pytest.fixture
def run(cluster, flavour):
    def run_script(slots, script, env=None, timeout=30):
        return run_under(cluster.mpirun(flavour, slots), f"{PRELUDE}if True:{script}", env, timeout)

    return run_script


def lines_of(result):
    assert (result.returncode, result.stderr) == (0, "")
    return sorted(result.stdout.splitlines())


def test_ranks_know_their_places_and_end_quietly(run):
    script = """
        import roundel as hvd
        hvd.init()
        say(hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(),
            hvd.cross_size(), hvd.is_homogeneous(), hvd.mpi_enabled(), hvd.mpi_threads_supported(),
            hvd.allreduce(np.full(300_000, hvd.rank()), op=hvd.Sum).min())
    """
    assert lines_of(run({"a": 3, "b": 1}, script)) == [
        "0 4 0 3 0 2 False True True 6",
        "1 4 1 3 0 1 False True True 6",
        "2 4 2 3 0 1 False True True 6",
        "3 4 0 1 1 2 False True True 6",
    ]


def test_hosts_whose_counts_average_out_are_not_homogeneous(run):
    script = """
        import roundel
        roundel.init()
        say(roundel.is_homogeneous())
    """
    assert lines_of(run({"a": 2, "b": 3, "c": 1}, script)) == ["False"] * 6


def test_a_job_on_one_host_loads_no_mpi(run):
    script = """
        import roundel
        roundel.init()
        say(roundel.allreduce(1, op=roundel.Sum), "libmpi" in open("/proc/self/maps").read())
    """
    assert lines_of(run({"a": 2}, script)) == ["2 False"] * 2


def test_the_wire_carries_one_copy_for_a_host_and_half_of_that_compressed(cluster, flavour):
    def reduce(compression):
        roundel.allreduce_(np.ones(2 << 20, np.float32), compression=compression)

    with Job(4, starter=cluster.mpirun(flavour, {"a": 2, "b": 2})) as job:
        job.run(roundel.barrier)
        for compression, mebibytes in (roundel.Compression.none, 8), (roundel.Compression.fp16, 4):
            before = cluster.traffic("b").received
            job.run(reduce, compression)
            assert 1 < (cluster.traffic("b").received - before) / (mebibytes << 20) < 1.1


def test_a_job_can_start_again_and_a_rank_can_leave_long_before_it_exits(run, tmp_path):
    script = """
        import roundel
        for life in range(8):
            roundel.init()
            assert roundel.allreduce(life) == life
            roundel.shutdown()
        roundel.init()
        if roundel.rank() == 2:
            roundel.shutdown()
            while not os.path.exists(os.environ["SEEN"]):
                time.sleep(0.01)
        else:
            try:
                roundel.barrier()
            except roundel.PeerLostError as error:
                say(error.rank, error)
                open(os.environ["SEEN"], "w").close()
    """
    result = run({"a": 1, "b": 1, "c": 1}, script, {"SEEN": tmp_path / "seen"})
    message = (
        "2 barrier cannot complete: "
        "rank 2 on host c has shut down or reached the end of its program"
    )
    assert lines_of(result) == [message] * 2


def test_a_transfer_that_is_abandoned_leaves_mpi_able_to_end(run):
    script = """
        import roundel
        roundel.init()
        values = np.ones(30_000_000, np.float32)
        handle = roundel.allreduce_async_(values, op=roundel.Sum)
        if roundel.rank() == 1:
            while values[0] == 1:
                time.sleep(0.001)
            roundel.shutdown()
        try:
            roundel.synchronize(handle)
            roundel.barrier()
        except (RuntimeError, ValueError):
            say("stopped")
    """
    assert lines_of(run({"a": 1, "b": 2}, script)) == ["stopped"] * 3


@pytest.mark.parametrize(
    ("modules", "fault"),
    [
        ("roundel", "raise KeyError('the cause')"),
        ("roundel, mpi4py.MPI", "raise KeyError('the cause')"),
        ("roundel", "os.kill(os.getpid(), 9)"),
    ],
)
def test_a_rank_that_fails_ends_a_job_whose_other_ranks_are_busy(run, modules, fault):
    script = f"""
        import {modules}
        roundel.init()
        roundel.barrier()
        if roundel.rank() == 1:
            {fault}
        time.sleep(600)
    """
    result = run({"a": 1, "b": 1}, script)
    assert result.returncode != 0
    assert ("KeyError: 'the cause'" in result.stderr) == fault.startswith("raise")


def test_a_rank_that_never_calls_init_ends_the_job_after_the_start_timeout(run):
    script = """
        import roundel, socket
        roundel.init() if socket.gethostname() == "a" else time.sleep(600)
    """
    result = run({"a": 1, "b": 1}, script, {"ROUNDEL_START_TIMEOUT": 1})
    assert result.returncode != 0
    assert "rank 0: MPI did not connect the 2 ranks within 1 s" in result.stderr


def test_hosts_with_different_settings_are_refused(run):
    script = """
        import roundel, socket
        os.environ["ROUNDEL_STAGING_BYTES"] = "4096" if socket.gethostname() == "a" else "8192"
        try:
            roundel.init()
        except roundel.MismatchError as error:
            say(error)
    """
    assert lines_of(run({"a": 1, "b": 1}, script)) == [
        "the ranks disagree on ROUNDEL_STAGING_BYTES: rank 0 has 4096, rank 1 has 8192",
        "the ranks disagree on ROUNDEL_STAGING_BYTES: rank 1 has 8192, rank 0 has 4096",
    ]


def test_a_library_that_is_not_the_launchers_is_refused(run, flavour):
    script = f"""
        import roundel
        for library in ["/no/libmpi.so", "libm.so.6", {LIBRARIES[OTHER[flavour]]!r}]:
            os.environ["ROUNDEL_MPI_LIBRARY"] = library
            try:
                roundel.init()
            except ValueError as error:
                say(error)
    """
    output = "\n".join(lines_of(run({"a": 1, "b": 1}, script)))
    assert output.count("cannot open '/no/libmpi.so', which ROUNDEL_MPI_LIBRARY names") == 2
    assert output.count("'libm.so.6' is not an MPI 3 library") == 2
    assert output.count("use the library and the mpirun of one MPI") == 2


def test_an_mpi_that_sees_another_job_than_the_launcher_is_refused(cluster):
    variables = ["SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_NUM_NODES=2", "SLURM_PROCID=0"]
    result = run_under(
        cluster.on("a", *variables),
        "import roundel; roundel.init()",
        {"ROUNDEL_MPI_LIBRARY": LIBRARIES["mpich"]},
    )
    assert result.returncode == 1
    assert "sees rank 0 of 1; pass srun the --mpi that this MPI needs" in result.stderr


def test_a_launcher_that_gives_a_rank_and_no_size_is_joined_through_mpi(run):
    script = """
        for name in ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS"):
            os.environ.pop(name, None)
        if "PMI_SIZE" in os.environ:  # Under Hydra, unlike PALS, MPI itself needs it to start.
            os.environ["MPI4PY_LIBMPI"] = f"{sys.prefix}/lib/libmpi.so.12"
            from mpi4py import MPI
            os.environ["PALS_RANKID"] = os.environ["PMI_RANK"]
            del os.environ["PMI_SIZE"]
        import roundel
        roundel.init()
        say(roundel.rank(), roundel.local_size(), roundel.allreduce(1, op=roundel.Sum))
    """
    assert lines_of(run({"a": 2, "b": 1}, script)) == ["0 2 3", "1 2 3", "2 1 3"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_without_a_size_is_refused_if_mpi_sees_no_job(cluster, rank):
    starter = cluster.on("a", f"PMI_RANK={rank}", f"PALS_RANKID={rank}")
    env = {"ROUNDEL_MPI_LIBRARY": LIBRARIES["mpich"]}
    result = run_under(starter, "import roundel; roundel.init()", env)
    assert result.returncode == 1
    assert f"made this process rank {rank} and gave no size" in result.stderr


@pytest.mark.parametrize("found", ["CRAY_MPICH_DIR", "LD_LIBRARY_PATH", "LD_PRELOAD"])
def test_crays_name_for_mpich_is_known(cluster, tmp_path, found):
    library = tmp_path / "lib" / "libmpi_gnu_123.so.12"
    library.parent.mkdir()
    library.symlink_to(LIBRARIES["mpich"])
    (library.parent / "mpich").symlink_to(f"{sys.prefix}/lib/mpich")
    (library.parent / "libmpi_gtl_cuda.so").symlink_to(LIBRARIES["mpich"])
    place = {"CRAY_MPICH_DIR": tmp_path, "LD_LIBRARY_PATH": library.parent, "LD_PRELOAD": library}
    starter = cluster.on("a", "PMI_RANK=1", "PALS_RANKID=1")
    result = run_under(starter, "import roundel; roundel.init()", {found: place[found]})
    assert f"but '{library}' sees rank 0 of 1" in result.stderr


def test_a_library_with_the_standard_abi_serves_whatever_else_it_exports(cluster, tmp_path):
    # Open MPI's also shows the symbols of its own interface, through the library that it links.
    library, source = tmp_path / "both.so", "int ompi_mpi_comm_world;"
    folder = f"{sys.prefix}/lib"
    link = [f"-Wl,--no-as-needed,-rpath,{folder}", f"{folder}/libmpi_abi.so.1"]
    compiler = ["g++", "-shared", "-fPIC", "-o", library, *link, "-xc", "-"]
    subprocess.run(compiler, input=source, text=True, check=True, timeout=60)
    script = f"""{PRELUDE}if True:
        import roundel
        roundel.init()
        total = roundel.allreduce(np.full(300_000, roundel.rank()), op=roundel.Sum)
        say(total.min(), total.max(), roundel.mpi_threads_supported())
        if roundel.rank() == 0:
            try:
                roundel.barrier()
            except roundel.PeerLostError as error:
                say(error.rank)
    """
    env = {"ROUNDEL_MPI_LIBRARY": library}
    result = run_under(cluster.mpirun("mpich", {"a": 1, "b": 1}), script, env)
    assert lines_of(result) == ["1", "1 1 True", "1 1 True"]


def test_a_receiver_keeps_no_second_copy_of_what_comes_one_way(run):
    script = """
        import re, roundel
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        def check(name, expected):
            say(name, peak() - before - expected < 64, arrived.min())
        roundel.init()
        is_root = roundel.rank() == 0
        arrived = values = np.full(384 << 20, is_root, np.uint8)
        before = peak()
        roundel.broadcast_(values, 0)
        check("broadcast", 0)
        for handle in [roundel.broadcast_async_(part, 0) for part in np.split(values, 384)]:
            roundel.synchronize(handle)
        check("many", 0)
        arrived = roundel.allgather(values[: len(values) * is_root])
        check("allgather", 384)
        del arrived
        splits = [1, len(values) - 1] if is_root else [0, 0]
        arrived, _ = roundel.alltoall(values[: sum(splits)], splits)
        check("alltoall", 384)
    """
    names = ["allgather", "alltoall", "broadcast", "many"]
    result = run({"a": 1, "b": 1}, script, timeout=180)  # It moves 1.5 GiB.
    assert lines_of(result) == sorted(f"{name} True 1" for name in names * 2)


IMPORT_ORDERS = {
    "mpi4py first": "from mpi4py import MPI; import roundel; roundel.init()",
    "between": "import roundel; from mpi4py import MPI; roundel.init()",
    "last": "import roundel; roundel.init(); from mpi4py import MPI",
    "started by init": "import mpi4py, roundel; mpi4py.rc.initialize = False; "
    "from mpi4py import MPI; roundel.init()",
    "last, started by init": "import roundel, mpi4py; roundel.init(); "
    "mpi4py.rc.initialize = False; from mpi4py import MPI",
}


@pytest.mark.parametrize("slots", [{"a": 2}, {"a": 1, "b": 1}], ids=["one host", "two hosts"])
@pytest.mark.parametrize("order", IMPORT_ORDERS)
def test_a_script_can_use_mpi4py_during_a_collective(run, flavour, order, slots):
    script = f"""
        {IMPORT_ORDERS[order]}
        handle = roundel.allreduce_async(np.full(1_000_000, 1.0), op=roundel.Sum)
        ranks = [MPI.COMM_WORLD.allgather(roundel.rank()) for _ in range(20)]
        say(ranks[-1], roundel.synchronize(handle).mean())
    """
    # Before Roundel is imported, nothing can tell mpi4py which of this machine's MPIs to take.
    env = {"MPI4PY_LIBMPI": LIBRARIES[flavour]} if order == "mpi4py first" else {}
    assert lines_of(run(slots, script, env)) == ["[0, 1] 2.0"] * 2


@pytest.mark.parametrize("ending", ["exit", "MPI.Finalize()"])
def test_no_thread_calls_mpi_once_mpi4py_begins_to_finalize_it(cluster, ending):
    script = f"""{PRELUDE}if True:
        import atexit, subprocess

        def has_keeper():
            listing = subprocess.run(f"cat /proc/{{os.getpid()}}/task/*/comm 2>&1", shell=True,
                                     stdout=subprocess.PIPE)
            return b"roundel-mpi" in listing.stdout

        def check(*_):
            deadline = time.monotonic() + 10  # A thread is listed a little longer than it lives.
            while has_keeper() and time.monotonic() < deadline:
                time.sleep(0.01)
            say(has_keeper())

        if {ending == "exit"}:
            atexit.register(check)
        import roundel
        from mpi4py import MPI
        roundel.init()
        say(has_keeper())
        if {ending != "exit"}:
            # The attribute that was set last is deleted first.
            MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=check), 0)
            MPI.Finalize()
    """
    result = run_under(cluster.mpirun("mpich", {"a": 1, "b": 1}), script, timeout=60)
    assert lines_of(result) == ["False", "False", "True", "True"]


def test_finalizing_mpi_leaves_the_job(run):
    script = """
        import roundel
        from mpi4py import MPI
        roundel.init()
        say(roundel.allreduce(np.ones(500_000)).mean())
        MPI.Finalize()
        try:
            roundel.barrier()
        except RuntimeError as error:
            say(error)
    """
    expected = ["1.0", "1.0", "this rank has shut down", "this rank has shut down"]
    assert lines_of(run({"a": 1, "b": 1}, script)) == expected


@pytest.mark.parametrize("slots", [{"a": 4}, {"a": 2, "b": 2}], ids=["one host", "two hosts"])
def test_communicators_and_lists_make_jobs_and_process_sets(run, slots):
    script = """
        import roundel
        from mpi4py import MPI
        me = MPI.COMM_WORLD.rank
        parity = MPI.COMM_WORLD.Split(me % 2, -me)
        for comm in parity, [3, 0, 1] if me != 2 else [2]:
            roundel.init(comm=comm)
            say(me, roundel.rank(), roundel.allgather([me]).tolist())
            roundel.shutdown()
        own = roundel.ProcessSet(parity)
        roundel.init(comm=MPI.COMM_WORLD, process_sets=[own])
        some = MPI.COMM_WORLD.Split(0 if me else MPI.UNDEFINED)
        rest = roundel.add_process_set(roundel.ProcessSet(some))
        say(me, own.ranks, roundel.allreduce(me, op=roundel.Sum, process_set=own), rest.included())
        assert roundel.remove_process_set(own) and not roundel.remove_process_set(own)
        roundel.add_process_set([1, 3])
    """
    assert lines_of(run(slots, script)) == [
        *("0 1 [2, 0]", "0 1 [3, 0, 1]", "0 [0, 2] 2 False"),
        *("1 1 [3, 1]", "1 2 [3, 0, 1]", "1 [1, 3] 4 True"),
        *("2 0 [2, 0]", "2 0 [2]", "2 [0, 2] 2 True"),
        *("3 0 [3, 0, 1]", "3 0 [3, 1]", "3 [1, 3] 4 True"),
    ]


def test_a_list_of_ranks_needs_no_mpi_and_is_checked():
    script = f"""{PRELUDE}if True:
        import roundel
        me = int(os.environ["ROUNDEL_RANK"])
        for comm in [0, 0], [3], "ab", [2, 0], [0, 1, 2]:
            try:
                roundel.init(comm=comm)
                say(roundel.allgather([me]).tolist())
            except ValueError as error:
                say(error)
                if comm == [2, 0]:
                    break
    """
    output = launch(3, sys.executable, "-c", script).stdout
    assert output.count("a job needs different ranks from 0 to 2") == 6
    assert output.count("expected a list of ranks or an mpi4py communicator, not 'ab'") == 3
    assert "[1]<stdout>:rank 1 cannot join a job of the ranks [2, 0]" in output
    assert output.count(">:[2, 0]\n") == 2
    assert output.count("cannot form a job of the ranks [0, 1, 2]: call shutdown() first") == 2


def test_mpi4py_under_our_own_launcher_is_refused_its_lonely_world(cluster):
    script = """if True:
        import roundel
        roundel.init()
        from mpi4py import MPI
        print("a shard of", MPI.COMM_WORLD.size)
    """
    result = run_under(cluster.on("a", LAUNCHER, "run", "-np", 2), script)
    assert result.returncode == 1
    assert "RuntimeWarning: mpi4py sees each rank as a job of its own" in result.stderr
    assert "UsageError: mpi4py sees each rank as a job of its own" in result.stderr


def test_torchrun_starts_a_job_on_one_host(cluster):
    torchrun = [
        python_with("torch"),
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--no-python",
    ]
    script = "import roundel; roundel.init(); print(roundel.allreduce(1, op=roundel.Sum), end='')"
    assert run_under(cluster.on("a", *torchrun), script).stdout == "22"
