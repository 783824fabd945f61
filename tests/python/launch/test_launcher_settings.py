"""horovodrun's flags, config file and hostfile. No job here leaves this host."""

import re
import shlex
import sys

import pytest

from launching import PACKAGE, ROUNDEL, lines_of, variables_of

pytestmark = pytest.mark.timeout(120)

CONFIG = """\
# As Horovod documents it.
controller: gloo
params:
  fusion_threshold_mb: 32
  cycle_time_ms: 10
  cache_capacity: 2048
  hierarchical_allreduce: true
  hierarchical_allgather: yes
  torus_allreduce: False
autotune:
  enabled: true
  log_file: 'autotune.csv'
  warmup_samples: 5
  steps_per_sample: 20
  bayes_opt_max_samples: 50
  gaussian_process_noise: 0.9
timeline:
  filename: timeline.json
  mark_cycles: true
stall_check:
  enabled: false
  warning_time_seconds: 120
  shutdown_time_seconds: 240
library_options:
  mpi_threads_disable: true
  num_nccl_streams: 2
  thread_affinity: 0
  gloo_timeout_seconds: 60
logging:
  level: INFO
  with_timestamp: true
"""
FLAGS = """
--gloo --fusion-threshold-mb 32 --cycle-time-ms 10 --cache-capacity 2048 --hierarchical-allreduce
--hierarchical-allgather --no-torus-allreduce --autotune --autotune-log-file autotune.csv
--autotune-warmup-samples 5 --autotune-steps-per-sample 20 --autotune-bayes-opt-max-samples 50
--autotune-gaussian-process-noise 0.9 --timeline-filename timeline.json --timeline-mark-cycles
--no-stall-check --stall-check-warning-time-seconds 120 --stall-check-shutdown-time-seconds 240
--mpi-threads-disable --num-nccl-streams 2 --thread-affinity 0 --gloo-timeout-seconds 60
--log-level INFO --log-with-timestamp
"""
SETTINGS = {
    "FUSION_THRESHOLD": "33554432",
    "STALL_CHECK_DISABLE": "1",
    "STALL_CHECK_TIME_SECONDS": "120",
    "STALL_SHUTDOWN_TIME_SECONDS": "240",
    "MPI_THREADS_DISABLE": "1",
    "THREAD_AFFINITY": "0",
    "LOG_LEVEL": "INFO",
    "LOG_HIDE_TIME": "0",
    "TIMELINE": "timeline.json",
    "TIMELINE_MARK_CYCLES": "1",
}
DOUBLINGS = "".join(f"a{n}: &{n + 1} [*{n}, *{n}]\n" for n in range(25))


def settings_in(output, prefix="HOROVOD_"):
    return {
        name.removeprefix(prefix): value
        for name, value in variables_of(0, output).items()
        if name.startswith(prefix)
        and not name.endswith(("RANK", "SIZE", "HOSTNAME", "_ID", "SOCKET"))
    }


@pytest.mark.parametrize("flags", [FLAGS, "--config-file c.yaml"], ids=["flags", "file"])
def test_each_setting_is_passed_on_or_named(run, tmp_path, flags):
    (tmp_path / "c.yaml").write_text(CONFIG)
    out, err = run("-np", 1, *flags.split(), "env")
    assert settings_in(out) == settings_in(out, "ROUNDEL_") == SETTINGS
    (meaningless,) = err.decode().splitlines()
    assert len(meaningless.split(", ")) == 14
    assert re.search("cycle.time.ms.*no such setting", meaningless)


def test_settings_that_horovodrun_lacks(run):
    out, _ = run("-np", 1, "--summary", "--peer-timeout", 2.5, "env")
    assert settings_in(out, "ROUNDEL_") == {"SUMMARY": "1", "PEER_TIMEOUT": "2.5"}


def test_flags_win_over_the_file_wherever_they_stand(run, tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG)
    flags = "--stall-check --config-file c.yaml --fusion-threshold-mb 0.5 --log-hide-timestamp"
    out, _ = run("-np", 1, *flags.split(), "env", env={"ROUNDEL_LOG_LEVEL": "error"})
    changed = {"STALL_CHECK_DISABLE": "0", "FUSION_THRESHOLD": "524288", "LOG_HIDE_TIME": "1"}
    assert settings_in(out, "ROUNDEL_") == SETTINGS | changed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(run, tmp_path, encoding):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding, newline="\r\n")
    (tmp_path / "hosts").write_text("localhost\n# é\n[::1]:1\n", encoding, newline="\r\n")
    out, _ = run("-np", 2, "-hostfile", "hosts", "--config-file", "c.yaml", "env")
    assert settings_in(out) == SETTINGS
    assert variables_of(1, out)["ROUNDEL_LOCAL_SIZE"] == "2"


@pytest.mark.parametrize(
    "text",
    [
        '{\n\t"logging": {\n\t\t"level": "INFO"\n\t},\n\t"timeline": {"filename": "t"},\n}',
        "---\nlogging:\n  level:\tINFO\n\t# A comment.\n---\n---\ntimeline:\n  filename: t\n...\n",
        "logging:\n  level: INFO\nlogging:\ntimeline.filename: >\n  t",
        "logging:\n\xa0 level:\xa0INFO\ntimeline:\xa0\n\xa0\xa0filename: t\n",
    ],
    ids=["JSON with tabs", "several documents", "a section twice", "from a web page"],
)
def test_forms_of_a_config_file(run, tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    out, err = run("-np", 1, "--config-file", "c.yaml", "env")
    assert (settings_in(out), err) == ({"LOG_LEVEL": "INFO", "TIMELINE": "t"}, b"")


def test_unknown_keys_are_named(run, tmp_path):
    (tmp_path / "c.yaml").write_text("logging:\n  levle: INFO\n  level:\nparams:\ncolour: red\n")
    _, err = run("-np", 1, "--config-file", "c.yaml", "true")
    assert err.endswith(b"keys in c.yaml: 'logging.levle' (line 2), 'colour' (line 5)\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params:\n  cycle_time_ms: -1", "line 2: params.cycle_time_ms must be a number"),
        ("autotune:\n  gaussian_process_noise: 2", "from 0 to 1, not '2'"),
        ("controller: ccl", "line 1: controller must be mpi or gloo"),
        ("autotune:\n  enabled: maybe", "must be true or false"),
        ("logging:\n  level: loud", "line 2: logging.level"),
        ("logging:\n  level: [a]", "takes one value"),
        ("logging:\n  level: INFO\n  level: ERROR", "line 3: logging.level is given twice"),
        ("logging:\n\tlevel: INFO", "line 2: YAML is indented with spaces"),
        ("logging: INFO", "logging must hold lines of the form"),
        ("a slots=2", "the file must hold lines of the form"),
        ("a: [", "not YAML"),
        ('{"params": {"fusion_threshold_mb": 32}},', "line 1: this is not YAML"),
        ("[1],\n[2]", "stray comma"),
        (",a,b\n0,1,2\n", "stray comma"),
        ('"a","b"\n"1","2"\n', "stray comma"),
        ("timeline:\n  filename: 'a.json\nlogging:\n  level: INFO\n", "a quote is never closed"),
        ("a: &a [*a]", "an alias contains itself"),
        pytest.param("a: " + "[" * 10**6, "nested too deeply", id="very deep"),
        pytest.param("a: &0 [x]\n" + DOUBLINGS, "exceeds the limit of 32 MiB", id="aliases"),
        pytest.param("a: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (2 << 20), "limit of 1 MiB", id="large"),
    ],
)
def test_bad_config_file(run, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    _, err = run("-np", 1, "--config-file", "c.yaml", "true", status=2)
    assert b"c.yaml" in err
    assert message in err.decode()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-H localhost:1 --hostfile hosts", "excludes"),
        ("-H localhost:1", "-H has 1 slot, too few for 2 ranks"),
        ("--hostfile hosts", "hosts has 1 slot, too few for 2 ranks"),
        ("--hostfile missing", "cannot read 'missing'"),
        ("--hostfile .", "Is a directory"),
        ("--hostfile /dev/zero", "a NUL character"),
        ("--mpi --gloo", "--mpi and --gloo exclude each other"),
        ("--autotune --no-autotune", "exclude each other"),
        ("--log-with-timestamp --log-hide-timestamp", "excludes"),
        ("--cache-capacity -1", "--cache-capacity must be a whole number"),
        ("--fusion-threshold-mb lots", "--fusion-threshold-mb must be a number"),
        ("--grace-period -1", "--grace-period must be a number"),
        ("--peer-timeout soon", "--peer-timeout must be a number"),
        ("-p 70000", "--ssh-port must be"),
        ("-i missing", "cannot read 'missing'"),
        ("--network-interfaces eth0,a;b", "'a;b' is neither"),
        ('--mpi-args "open', "unclosed quote"),
        ("--jsrun", "--jsrun is not supported"),
    ],
)
def test_bad_flags(run, tmp_path, flags, message):
    (tmp_path / "hosts").write_text("localhost\n")
    out, err = run("-np", 2, *flags.split(), "true", status=2)
    assert (out, err.count(b"\n")) == (b"", 1)
    assert message in err.decode()


def test_this_host_needs_no_mpirun(run):
    flags = "-H localhost:1,127.0.0.1:3 -p 22 --network-interface lo --network-interface x --tcp"
    nothing = {"PATH": "/nowhere"}
    out, err = run("-np", 2, *flags.split(), "--mpi-args", "--x", "/usr/bin/env", env=nothing)
    assert variables_of(1, out).items() >= {"ROUNDEL_SIZE": "2", "NCCL_IB_DISABLE": "1"}.items()
    assert b"ignoring --ssh-port, --network-interfaces, --mpi-args: without --mpi" in err
    _, err = run("-np", 2, "--mpi", "/usr/bin/env", env=nothing, status=2)
    assert b"pip install mpich" in err


def test_mpirun_is_found_beside_python(run):
    script = [sys.executable, "-m", "roundel", "run"]
    env = {"PATH": "/nowhere", "PYTHONPATH": str(PACKAGE.parent)}
    out, _ = run("-np", 1, "--mpi", "--dry-run", "x", launcher=script, env=env)
    assert f"{sys.prefix}/bin/mpirun" in shlex.split(out.decode())


def test_dry_run_on_one_host_starts_nothing(run, tmp_path):
    out, _ = run("-np", 2, "--dry-run", "--output-filename", "logs", "touch", "a b")
    assert out == b"touch 'a b'\n"
    assert list(tmp_path.iterdir()) == []


def test_check_build_tells_what_is_installed(run):
    def marked(**options):
        out = run("-cb", **options)[0].decode()
        assert out.startswith("Horovod v0.28.1:\n\nAvailable Frameworks:\n")
        return [name for name in re.findall(r"\[X\] (\w+)", out) if name != "NCCL"]

    script = [sys.executable, "-m", "roundel", "run"]
    env = {"PYTHONPATH": str(PACKAGE.parent)}
    assert marked(launcher=script, env=env) == ["TensorFlow", "PyTorch", "MPI", "MPI"]
    assert marked(env={"PATH": "/nowhere"}) == []
    assert run("-v")[0].startswith(b"0.28.1 ")


def test_allocation_of_one_node_gives_the_number_of_ranks(run):
    slurm = {"SLURM_JOB_ID": "1", "SLURM_TASKS_PER_NODE": "3"}
    slurm |= {"SLURM_JOB_NODELIST": "alias", "SLURMD_NODENAME": "alias"}
    assert lines_of(2, run("printenv", "ROUNDEL_SIZE", env=slurm)[0]) == ["3"]
    assert b"-np is required" in run("true", env=slurm | {"SLURM_STEP_ID": "0"}, status=2)[1]


def test_ranks_per_host_and_bare_lines(run):
    assert run("--nproc-per-node", 2, "--no-prefix", "echo", "hi") == (b"hi\nhi\n", b"")
    _, err = run("--nnodes", 2, "--nproc_per_node", 1, "true", status=2)
    assert b"has 1 of the 2 hosts" in err


def test_status_2_passes_only_on_request(run):
    refuse = ["sh", "-c", "echo bad input >&2; exit 2"]
    flags = ["-np", 1, "--no-prefix"]
    assert run(*flags, "--pass-bad-usage", *refuse, status=2) == (b"", b"bad input\n")
    assert b"status code 2" in run(*flags, *refuse, status=1)[1]
    assert b"status code 1" in run(*flags, "--pass-bad-usage", "false", status=1)[1]


def test_helpers_are_not_offered(run):
    assert b"probe" not in run("--help", launcher=[ROUNDEL])[0]
    assert b"launcher's own use" in run("rank", launcher=[ROUNDEL], status=2)[1]
