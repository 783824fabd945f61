"""`roundel run` with real processes. The ranks are plain Python or sh and load no engine."""

import os
import re
import resource
import signal
import sys
import time
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

from launching import (
    CPUS,
    FAMILY,
    HOST,
    PACKAGE,
    ROUNDEL,
    SLEEP,
    TIMEOUT,
    all_dead,
    default_signals,
    eventually,
    last_line,
    lines_of,
    python,
    read_numbers,
    sh,
    state_of,
    variables_of,
    verdict,
)

pytestmark = pytest.mark.timeout(120)


class TestCommandLine:
    @pytest.mark.parametrize(
        "flags", ["-np 2", "--np=2", "-n 2", "--num-proc 2", "--num_proc 2", "-np 02 --no_bind --"]
    )
    def test_spellings(self, run, flags):
        out, err = run(*flags.split(), "echo", "hi")
        assert sorted(out.splitlines()) == [b"[0]<stdout>:hi", b"[1]<stdout>:hi"]
        assert err == b""

    def test_command_arrives_intact(self, run):
        words = [
            "-np",
            "3",
            "--help",
            "--",
            "",
            "a b",
            "$HOME",
            "'\"",
            "*",
            "[a,b]",
            "--a_b=c",
            "é",
        ]
        out, _ = run("-np", 1, "printf", r"%s\n", *words)
        assert lines_of(0, out) == words

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ("true", "-np is required"),
            ("-np 2", "a command is required"),
            ("-np", "-np needs a value"),
            ("-np 0 true", "from 1 to 65536, not '0'"),
            ("-np -1 true", "from 1 to 65536, not '-1'"),
            ("-np 513 true", "from 1 to 512, not '513'"),
            ("-np 2x true", "not '2x'"),
            ("-np 1 -np 2 true", "--np"),
            ("-np 2 --colour true", "unknown flag '--colour'"),
            ("-np 2 --verbose=no true", "--verbose takes no value"),
            ("-np 2 --output-filename --verbose true", "--output-filename needs a value"),
            ("-np 2 --output-filename plain/logs true", "cannot create 'plain/logs/rank.0"),
            ("-np 2 --start-timeout nan true", "--start-timeout"),
            ("-np 2 --start-timeout -1 true", "--start-timeout"),
            ("-np 2 no-such-program", "'no-such-program': command not found"),
            ("-np 2 plain", "put ./ or an interpreter"),
            ("-np 2 ./missing", "No such file"),
            ("-np 2 ./plain", "not executable"),
            ("-np 2 ./", "not a file"),
            ("-np 2 ./headless", "#! line"),
            ("-np 2 ./orphan", "interpreter that it names does not exist"),
        ],
    )
    def test_bad_input_is_named_once(self, run, tmp_path, arguments, message):
        (tmp_path / "plain").write_text("")
        for name, text in [("headless", "true\n"), ("orphan", "#!/no/such/shell\n")]:
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        out, err = run(*arguments.split(), status=2)
        assert out == b""
        assert err.count(b"\n") == 1
        assert message in err.decode()

    def test_bad_setting_is_named_once(self, run):
        _, err = run("-np", 2, "true", env={"HOROVOD_LOG_LEVEL": "loud"}, status=2)
        assert err.count(b"HOROVOD_LOG_LEVEL='loud'") == 1

    def test_help_and_version(self, run):
        assert re.fullmatch(rb"roundel \d+\.\d+\.\d+\n", run("--version", launcher=[ROUNDEL])[0])
        assert b"  run " in run("--help", launcher=[ROUNDEL])[0]
        assert b"--no-bind" in run("--help")[0]
        assert b"unknown subcommand 'walk'" in run("walk", launcher=[ROUNDEL], status=2)[1]
        assert b"subcommand is required" in run(launcher=[ROUNDEL], status=2)[1]

    def test_console_script(self, run):
        script = [sys.executable, "-m", "roundel", "run"]
        env = {"PYTHONPATH": str(PACKAGE.parent)}
        out, err = run("-np", 1, *sh("echo hi; exit 3"), launcher=script, env=env, status=1)
        assert out == b"[0]<stdout>:hi\n"
        assert err.decode().splitlines() == [
            "Process 0 exit with status code 3.",
            verdict(0, "it exited with status 3"),
        ]


class TestEnvironment:
    def test_ranks_learn_who_they_are(self, run):
        outer = {
            "ROUNDEL_JOB_ID": "old",
            "HOROVOD_RANK": "9",
            "ROUNDEL_START_TIMEOUT": "1",
            "E": "",
        }
        out, _ = run("-np", 3, "--start-timeout", 7.5, "env", env=outer)
        for rank in range(3):
            identity = {"RANK": rank, "SIZE": 3, "LOCAL_RANK": rank, "LOCAL_SIZE": 3}
            identity |= {"CROSS_RANK": 0, "CROSS_SIZE": 1, "HOSTNAME": os.uname().nodename}
            expected = {"PYTHONUNBUFFERED": "1", "ROUNDEL_START_TIMEOUT": "7.5", "E": ""}
            expected |= {"RANK": str(rank), "WORLD_SIZE": "3", "GROUP_RANK": "0"}
            expected |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "3", "GROUP_WORLD_SIZE": "1"}
            for prefix in ("ROUNDEL_", "HOROVOD_"):
                expected |= {prefix + name: str(value) for name, value in identity.items()}
            assert variables_of(rank, out).items() >= expected.items()
        (job_id,) = {variables_of(rank, out)["ROUNDEL_JOB_ID"] for rank in range(3)}
        assert job_id not in ("old", variables_of(0, run("-np", 1, "env")[0])["ROUNDEL_JOB_ID"])

    @pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
    @pytest.mark.parametrize(
        ("flags", "env", "allowed", "expected"),
        [
            ("-np 2", {}, CPUS[:2], [CPUS[:1], CPUS[1:2]]),
            ("-np 1", {}, CPUS[-1:], [CPUS[-1:]]),
            ("-np 3", {}, CPUS[:2], [CPUS[:2]] * 3),
            ("-np 2 --no-bind", {}, CPUS[:2], [CPUS[:2]] * 2),
            ("-np 2", {"OMP_NUM_THREADS": "8"}, CPUS[:2], [CPUS[:2]] * 2),
        ],
    )
    def test_cpus_are_divided(self, run, flags, env, allowed, expected):
        report = python("print(sorted(os.sched_getaffinity(0)), os.environ['MKL_NUM_THREADS'])")
        out, err = run(
            *flags.split(),
            "--verbose",
            *report,
            env=env,
            preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        )
        threads = env.get("OMP_NUM_THREADS", 1)
        for rank, cpus in enumerate(expected):
            assert lines_of(rank, out) == [f"{cpus} {threads}"]
            claim = f"rank {rank} is bound to CPUs {cpus[0]}\n" if len(cpus) == 1 else "not bound"
            assert claim in err.decode()

    def test_reallocating_a_tensor_causes_no_page_faults(self, run):
        count_faults = python("""
import resource, threading
def churn():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        tensor = b'x' * (100 << 20)
        del tensor
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
churn()
threading.Thread(target=churn).start()
""")

        def faults(env):
            out, _ = run(
                "-np",
                1,
                *count_faults,
                env=env,
                preexec_fn=lambda: os.sched_setaffinity(0, CPUS[:1]),
            )
            return [int(line) for line in lines_of(0, out)]

        on_main_thread, on_other_thread = faults({})
        assert on_main_thread < 5
        assert on_other_thread < 5
        users_own = {"MALLOC_MMAP_THRESHOLD_": "131072", "MALLOC_TRIM_THRESHOLD_": "131072"}
        assert min(faults(users_own)) >= 50  # Even with 2 MiB pages.

    def test_ranks_start_clean(self, run):
        def make_a_mess():
            for number in (signal.SIGINT, signal.SIGCHLD, signal.SIGALRM):
                signal.signal(number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGWINCH])
            os.dup2(2, 40)
            os.close(0)

        messy = {"preexec_fn": make_a_mess, "close_fds": False}
        out, _ = run("-np", 1, "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status", **messy)
        assert [int(line.split()[1], 16) for line in lines_of(0, out)] == [0, 0]
        out, _ = run("-np", 2, *sh("ls /proc/$$/fd; true"), **messy)
        assert lines_of(0, out) == lines_of(1, out) == ["0", "1", "2"]

    def test_most_ranks_fit_the_usual_file_limit(self, run, tmp_path):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        out, _ = run(
            *["-np", 512, "--output-filename", "logs", *sh("ulimit -n")],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard)),
        )
        assert sorted(out.decode().split()) == sorted(f"[{r}]<stdout>:1024" for r in range(512))
        assert (tmp_path / "logs/rank.007/stdout").read_text() == "[7]<stdout>:1024\n"


class TestStreams:
    def test_line_endings_and_binary_bytes(self, run):
        out, err = run("-np", 1, *sh(r"printf 'a\nb\rc\r\n\n\0\377'; printf oops >&2"))
        assert out == b"P:a\nP:b\rP:c\r\nP:\nP:\0\xff\n".replace(b"P", b"[0]<stdout>")
        assert err == b"[0]<stderr>:oops\n"

    def test_lines_never_mix(self, run):
        chatter = python("""
for i in range(100):
    for piece in (f'{i} ', str(rank) * 9000, '\\n'):
        os.write(1, piece.encode())
        os.write(2, piece.encode())
""")
        out, _ = run("-np", 3, *chatter, stderr=STDOUT)
        assert out.count(b"\n") == 600
        for rank in range(3):
            expected = [f"{i} {str(rank) * 9000}" for i in range(100)]
            assert lines_of(rank, out) == lines_of(rank, out, "stderr") == expected

    def test_endless_line_takes_bounded_memory(self, start):
        size = 64 << 20
        job = start("-np", 1, *sh(f"head -c {size} /dev/zero; grep VmHWM /proc/$PPID/status >&2"))
        time.sleep(0.5)  # A launcher that did not push back would hoard meanwhile.
        out, err = job.communicate(timeout=TIMEOUT)
        assert out.count(b"\0") == size
        assert int(err.split()[-2]) << 10 < size / 2

    def test_log_files_and_timestamps(self, run, tmp_path):
        flags = ["-np", 2, "--output_filename", "a b/logs", "-prefix-timestamp"]
        out, err = run(*flags, *sh("echo out; echo err >&2"))
        for stream, printed in [("stdout", out), ("stderr", err)]:
            line = (tmp_path / "a b/logs/rank.1" / stream).read_text()
            assert line in printed.decode()
            stamp, text = line.split(f"[1]<{stream}>:")
            assert time.asctime(time.strptime(stamp)) == stamp
            assert text == stream[3:] + "\n"

    def test_mistyped_command_leaves_old_logs_alone(self, run, tmp_path):
        run("-np", 1, "--output-filename", "logs", "echo", "kept")
        run("-np", 1, "--output-filename", "logs", "ehco", status=2)
        assert (tmp_path / "logs/rank.0/stdout").read_text() == "[0]<stdout>:kept\n"

    def test_full_disk_fails_the_job_but_lets_it_finish(self, run, tmp_path):
        with Path("/dev/full").open("wb") as full:
            _, err = run("-np", 1, *sh("echo a; sleep 0.1; echo b; >done"), stdout=full, status=1)
        assert last_line(err) == "roundel: cannot write to stdout: No space left on device"
        assert (tmp_path / "done").exists()

    def test_closed_reader_ends_a_job_that_keeps_writing(self, start):
        job = start("-np", 1, "yes")
        job.stdout.close()
        assert job.wait(TIMEOUT) == 1
        assert last_line(job.stderr.read()) == verdict(0, "it was killed by SIGPIPE")

    def test_stalled_reader_does_not_hold_up_a_failure(self, start):
        job = start("-np", 2, *sh("[ $rank = 0 ] && exec yes; sleep 0.5; exit 3"))
        assert job.wait(TIMEOUT) == 1
        assert last_line(job.stderr.read()) == verdict(1, "it exited with status 3")

    def test_only_rank_zero_reads_stdin(self, start):
        job = start("-np", 3, "cat", stdin=PIPE)
        assert job.communicate(b"a\nb\n", TIMEOUT)[0] == b"[0]<stdout>:a\n[0]<stdout>:b\n"

    def test_terminal_gives_input_and_one_interrupt(self, start):
        def take_terminal():
            default_signals()
            os.setsid()
            os.close(os.open(os.ttyname(0), os.O_RDWR))

        # With no handler, since Python puts off one that is due just as `input` starts to read.
        ask = python("""
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(os.isatty(0), input(), flush=True)
signal.sigwait([signal.SIGINT])
print('interrupted', flush=True)
input()
if signal.sigpending(): print('interrupted')
""")
        keyboard, terminal = os.openpty()
        with os.fdopen(keyboard, "wb", 0) as keys, os.fdopen(terminal, "rb") as stdin:
            job = start("-np", 1, *ask, stdin=stdin, preexec_fn=take_terminal)
            keys.write(b"typed\n")
            assert job.stdout.readline() == b"[0]<stdout>:True typed\n"
            keys.write(b"\x03")
            assert job.stdout.readline() == b"[0]<stdout>:interrupted\n"
            keys.write(b"\n")
            assert job.communicate(timeout=TIMEOUT)[0] == b""


class TestEnding:
    @pytest.mark.parametrize(
        ("death", "cause"),
        [
            ("exit 1", "it exited with status 1"),
            ("kill -KILL $$", "it was killed by SIGKILL"),
        ],
    )
    def test_first_failure_ends_everything(self, start, death, cause):
        script = f"""trap 'echo goodbye; exit 9' TERM
            {FAMILY} if [ $rank = 0 ]; then read go; {death}; fi; wait"""
        job = start("-np", 3, *sh(script), stdin=PIPE, stderr=STDOUT)
        pids = read_numbers(job, 3)
        out, _ = job.communicate(b"\n", TIMEOUT)
        assert job.returncode == 1
        assert lines_of(1, out) == lines_of(2, out) == ["goodbye"]
        assert last_line(out) == verdict(0, cause)
        assert b"killing" not in out
        assert all_dead(pids)

    def test_what_ignores_sigterm_is_killed(self, start):
        script = f"trap '' TERM; {FAMILY} if [ $rank = 0 ]; then read go; exit 4; fi; wait"
        job = start("-np", 2, *sh(script), stdin=PIPE)
        pids = read_numbers(job, 2)
        _, err = job.communicate(b"\n", TIMEOUT)
        assert err.decode().splitlines() == [
            "roundel: killing what still runs after 1 s",
            "Process 0 exit with status code 4.",
            verdict(0, "it exited with status 4"),
        ]
        assert all_dead(pids)

    @pytest.mark.parametrize(
        ("last_words", "status"),
        [("", 3), ("echo bug >&2; until [ -s logs/rank.1/stderr ]; do sleep 0.01; done", 1)],
    )
    def test_blame_is_not_taken_by_a_peer_that_exits_sooner(
        self, run, tmp_path, last_words, status
    ):
        os.mkfifo(tmp_path / "link")
        script = f"""
            if [ $rank = 0 ]; then cat link; echo lost my peer >&2; echo $$ >peer; exit 1; fi
            exec 3>link
            {last_words}
            exec 3>&-
            until [ -s peer ] && [ ! -e /proc/$(cat peer) ]; do sleep 0.01; done
            exit {status}"""
        _, err = run("-np", 2, "--output-filename", "logs", *sh(script), status=1)
        assert err.decode().splitlines()[-3:] == [
            f"roundel: rank 0 on {HOST} also failed: it exited with status 1",
            f"Process 1 exit with status code {status}.",
            verdict(1, f"it exited with status {status}"),
        ]

    def test_rank_that_succeeds_early_stops_nobody(self, run):
        out, _ = run("-np", 2, *sh("[ $rank = 0 ] && exit; sleep 0.7; echo late"))
        assert out == b"[1]<stdout>:late\n"

    def test_background_processes_do_not_hang_the_launcher(self, run):
        out, err = run("-np", 1, *sh(FAMILY))
        assert b"left running" in err
        assert all_dead(lines_of(0, out)[0].split())

    def test_children_inherited_from_a_shell_are_left_alone(self, run):
        shell = ["bash", "-c", 'exec "$@" > >(sleep 0.8; cat)', "bash", ROUNDEL, "run"]
        assert run("-np", 1, "echo", "hi", launcher=shell) == (b"[0]<stdout>:hi\n", b"")

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    def test_signal_is_forwarded_once(self, start, tmp_path, number):
        save_on_signal = python(f"""
signal.signal({number.value}, lambda *_: os.write(1, b'1\\n'))
os.write(1, b'0\\n')
while not os.path.exists('saved'):
    time.sleep(0.01)
""")
        job = start("-np", 2, *save_on_signal)
        assert read_numbers(job, 2) == [0, 0]
        job.send_signal(number)
        assert read_numbers(job, 2) == [1, 1]
        job.send_signal(signal.SIGTERM)
        time.sleep(0.1)
        (tmp_path / "saved").touch()
        out, err = job.communicate(timeout=TIMEOUT)
        assert (job.returncode, out) == (1, b"")
        assert last_line(err) == f"roundel: the job was stopped by {number.name}"

    def test_nohup_holds_and_user_signals_pass(self, start):
        script = "trap 'echo got it; exit 0' USR1; sleep 300 & echo 0; wait"
        job = start("-np", 1, *sh(script), launcher=["nohup", ROUNDEL, "run"])
        read_numbers(job, 1)
        job.send_signal(signal.SIGHUP)
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.readline() == b"[0]<stdout>:got it\n"
        assert job.wait(TIMEOUT) == 0

    def test_suspending_the_launcher_suspends_the_ranks(self, start):
        def become_a_shell_job():
            default_signals()
            os.setpgrp()

        job = start("-np", 2, *sh(f"echo $$; {SLEEP}"), preexec_fn=become_a_shell_job)
        pids = [job.pid, *read_numbers(job, 2)]
        job.send_signal(signal.SIGTSTP)
        eventually(lambda: {state_of(pid) for pid in pids} == {"T"})
        job.send_signal(signal.SIGCONT)
        eventually(lambda: {state_of(pid) for pid in pids} == {"S"})

    def test_nothing_outlives_a_killed_launcher(self, start):
        job = start("-np", 2, *sh(f"trap '' TERM; echo $PPID; {FAMILY} wait"))
        pids = read_numbers(job, 4)
        job.kill()
        eventually(lambda: all_dead(pids))

    def test_nothing_outlives_a_killed_supervisor(self, start):
        job = start("-np", 1, *sh(f"echo $PPID; {FAMILY} wait"))
        supervisor, *family = read_numbers(job, 2)
        os.kill(supervisor, signal.SIGKILL)
        assert job.wait(TIMEOUT) == 1
        assert b"supervisor was killed by SIGKILL" in job.stderr.read()
        eventually(lambda: all_dead(family))

    def test_idle_launcher_never_wakes(self, start):
        job = start("-np", 1, *sh(f"echo $PPID; {SLEEP} >&- 2>&-"))
        threads = [
            thread
            for pid in (job.pid, *read_numbers(job, 1))
            for thread in Path(f"/proc/{pid}/task").iterdir()
        ]

        def activity():
            pattern = r"State:.*|ctxt_switches:.*"
            return [re.findall(pattern, (thread / "status").read_text()) for thread in threads]

        def sleeps_through_a_second():
            before = activity()
            time.sleep(1.1)
            return activity() == before and "running" not in str(before)

        eventually(sleeps_through_a_second)
