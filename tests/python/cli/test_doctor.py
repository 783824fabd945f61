"""`roundel doctor`, on this installation and on hosts and Pythons that are broken on purpose."""

import importlib.metadata
import platform
import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, environment
from launching import PACKAGE, ROUNDEL, hidden
from namespaces import UNPLUGGED, Cluster, find_mpirun

pytestmark = pytest.mark.timeout(400)

DOUBLE = str(ROOT / "build" / "release" / "tests" / "cpp" / "libgpu_double.so")
LIBRARIES = {"ROUNDEL_CUDA_LIBRARY": DOUBLE, "ROUNDEL_NCCL_LIBRARY": DOUBLE}
SPEED = r"latency [\d.]+ us, bandwidth ([\d.]+) MB/s"


def doctor(*flags, status=0, env=None, launcher=(ROUNDEL,), **options):
    """Returns {subject: "mark text"}, with a finding's further lines after line breaks."""
    result = subprocess.run(
        [*map(str, launcher), "doctor", *map(str, flags)],
        env=environment({"ROUNDEL_PYTHON": sys.executable, **(env or {})}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=360,
        check=False,
        **options,
    )
    assert result.returncode == status, result.stdout + result.stderr
    findings, subject = {}, None
    for line in result.stdout.splitlines():
        if line.startswith(" " * 23):
            findings[subject] += "\n" + line.strip()
        elif line.startswith("  "):
            subject = line[8:22].strip()
            findings[subject] = f"{line[2:6].strip()} {line[23:]}"
    for text in findings.values():
        assert ("\nRemedy: " in text) == text.startswith(("FAIL", "WARN")), text
    return findings


def failed(findings):
    return [subject for subject, text in findings.items() if text.startswith("FAIL")]


@pytest.fixture
def on_a(request, cluster):
    """Options for `doctor`, with which it runs on host a."""
    mpirun = find_mpirun(getattr(request, "param", "mpich"))
    env = {"ROUNDEL_MPIRUN": str(mpirun), "OMPI_MCA_mpi_yield_when_idle": "1"}
    return {"launcher": cluster.on("a", ROUNDEL), "env": env}


@pytest.fixture
def bare_python(tmp_path):
    """Variables for a Python that has only Roundel, what it needs, and what is in `tmp_path`."""
    packages = Path(np.__file__).parents[1]
    for entry in (PACKAGE, *packages.glob("numpy*"), *packages.glob("cloudpickle*")):
        (tmp_path / entry.name).symlink_to(entry)
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    python.chmod(0o755)
    return {"ROUNDEL_PYTHON": str(python), "PYTHONPATH": str(tmp_path), "PATH": "/nowhere"}


def test_a_sound_installation_passes(tmp_path):
    timeline = tmp_path / "timeline.json"
    timeline.write_text("the user's")
    # As the console script starts it, inside some other job.
    env = {"ROUNDEL_PYTHON": "", "HOROVOD_TIMELINE": str(timeline), "HOROVOD_SIZE": "8"}
    findings = doctor(launcher=[sys.executable, "-m", "roundel"], env=env | LIBRARIES)
    assert findings["Python"] == f"ok {platform.python_version()} at {sys.executable}"
    for title in ("TensorFlow", "Keras", "PyTorch", "JAX"):
        assert re.fullmatch(r"ok \d\S+; roundel.\w+ runs an allreduce", findings[title])
    assert findings["PyTorch"].startswith(f"ok {importlib.metadata.version('torch')};")
    assert re.fullmatch(r"ok (Open MPI|MPICH) [\d.]+ at .*; it starts two ranks", findings["MPI"])
    assert re.fullmatch(f"ok 2 ranks in shared memory: {SPEED}", findings["Allreduce"])
    assert "NCCL" in findings
    assert findings["Keras GPU"] == "ok tensors take the route of its back end, tensorflow"
    for title in ("TensorFlow", "PyTorch", "JAX"):
        route = findings[f"{title} GPU"]
        assert re.match(r"WARN .*sees no GPU\nRemedy: install|ok .*stay on the GPU", route)
    assert set(findings["CPU features"].split()[1:]) <= set(
        Path("/proc/cpuinfo").read_text().split()
    )
    assert timeline.read_text() == "the user's"


def test_what_is_missing_is_no_failure_and_low_limits_are_warnings(bare_python):
    findings = doctor(
        env=bare_python, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    )
    assert findings["NumPy"] == f"ok {np.__version__}; roundel runs an allreduce"
    assert findings["PyTorch"] == "- not installed; `pip install torch`"
    assert findings["MPI"].startswith("- none")
    assert re.match(r"WARN 200; .*\nRemedy: `ulimit -n", findings["Open files"])


@pytest.mark.parametrize(
    ("variables", "for_others", "for_sharers"),
    [
        ({}, "ok 2.27.3; ranks on different GPUs use it", "ok ranks on one GPU use CUDA IPC"),
        ({"ROUNDEL_NCCL_SHARE_GPU": "1"}, "ok", "ok ranks on one GPU use NCCL"),
        ({"ROUNDEL_NCCL_LIBRARY": "none"}, "WARN .* different GPUs go through host", "ok"),
        (
            {"ROUNDEL_GPU_TRANSPORT": "ipc", "ROUNDEL_GPU_STAGING_BYTES": str(1 << 30)},
            "ok 2.27.3; ranks on different hosts use it",
            "WARN .*slower than CUDA IPC: on rank 0, cuMemAlloc.* out of memory",
        ),
    ],
)
def test_it_says_how_gpus_communicate_and_why(bare_python, variables, for_others, for_sharers):
    findings = doctor(env=bare_python | LIBRARIES | {"GPU_DOUBLE_ONE_MACHINE": "1"} | variables)
    assert re.match(for_others, findings["NCCL"])
    assert re.match(for_sharers, findings["Shared GPU"])


@pytest.mark.parametrize("variable", LIBRARIES)
def test_a_wrong_path_of_a_library_is_named(bare_python, variable):
    findings = doctor(env=bare_python | LIBRARIES | {variable: "/no/library.so"}, status=1)
    assert findings["NCCL"].startswith(f"FAIL {variable}='/no/library.so' cannot be opened")


def test_a_bad_setting_is_the_only_finding_with_a_remedy_for_it(bare_python):
    env = {"ROUNDEL_GPU_TRANSPORT": "nccl", "ROUNDEL_MPIRUN": str(find_mpirun("mpich"))}
    findings = doctor(env=bare_python | LIBRARIES | env, status=1)
    assert failed(findings) == ["Settings"]
    for subject in ("NCCL", "MPI", "Allreduce"):
        assert re.fullmatch("- .*not tried until the settings are correct", findings[subject])


def test_each_broken_framework_is_named_with_its_error(bare_python, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so is missing')")
    (tmp_path / "tensorflow.py").write_text("import os; os.kill(os.getpid(), 4)")
    (tmp_path / "jax.py").write_text("")
    findings = doctor(env=bare_python, status=1, preexec_fn=no_core_files)
    assert failed(findings) == ["TensorFlow", "PyTorch", "JAX"]
    assert "cannot be imported: ImportError: libcudart.so is missing" in findings["PyTorch"]
    assert "cannot be imported: it was killed by SIGILL" in findings["TensorFlow"]
    assert "roundel.jax fails: " in findings["JAX"]


def no_core_files():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def test_bad_settings_are_named(bare_python):
    env = {"HOROVOD_LOG_LEVEL": "loud", "ROUNDEL_MPIRUN": "/no/mpirun"}
    findings = doctor(env=bare_python | env, status=1)
    assert findings["Settings"].startswith("FAIL HOROVOD_LOG_LEVEL='loud'")
    assert findings["MPI"].startswith("WARN ROUNDEL_MPIRUN: cannot run '/no/mpirun'")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a", "hosts follow -H"),
        ("--start-timeout 0", "more than 0"),
        ("--hosts=-x", "is not a host name"),
        ("--hostfile missing", "cannot read 'missing'"),
    ],
)
def test_bad_usage_is_refused_before_any_check(flags, message):
    command = [ROUNDEL, "doctor", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("on_a", ["openmpi", "mpich"], indirect=True)
def test_hosts_are_measured(on_a, cluster):
    rate = 25e6
    cluster.shape(8 * rate)
    try:
        findings = doctor("--no-frameworks", "-H", "a:4,b:4", **on_a)
    finally:
        cluster.shape(None)
    assert findings["a"] == findings["b"] == "ok answers, and has the same paths and versions"
    bandwidth = re.fullmatch(f"ok 2 hosts: {SPEED}", findings["Allreduce"])[1]
    assert 0 < float(bandwidth) * 1e6 < 1.1 * rate


def test_each_bad_host_gets_its_own_remedy_and_the_rest_are_measured(on_a):
    hosts = f"a,{UNPLUGGED},b,unknown,c"
    findings = doctor("--no-frameworks", "-H", hosts, status=1, **on_a)
    assert failed(findings) == [UNPLUGGED, "unknown"]
    assert "Remedy: check that the host is up" in findings[UNPLUGGED]
    assert "Remedy: correct the name" in findings["unknown"]
    assert findings["Allreduce"].startswith("ok 3 hosts: ")
    assert re.search(SPEED, findings["a - b"])
    assert re.search(SPEED, findings["a - c"])


def test_a_single_other_host_runs_two_ranks(on_a):
    findings = doctor("--no-frameworks", "-H", "b", **on_a)
    assert re.fullmatch(f"ok 2 ranks on b: {SPEED}", findings["Allreduce"])


def test_a_refused_key_is_named(on_a, cluster):
    findings = doctor("--no-frameworks", "-H", "a,b", "-p", cluster.other_port, status=1, **on_a)
    assert re.search(r"Permission denied.*\nRemedy: .*ssh-copy-id b", findings["b"])
    assert findings["Allreduce"].startswith("- not run")


def test_what_a_host_lacks_is_named(on_a, cluster):
    with (
        hidden(cluster, "b", Path(np.__file__).parents[1] / "torch"),
        hidden(cluster, "c", ROUNDEL.parent),
    ):
        findings = doctor("--no-frameworks", "-H", "a,b,c", status=1, **on_a)
    assert f"torch is missing there and {importlib.metadata.version('torch')} here" in findings["b"]
    assert findings["c"].startswith(f"FAIL cannot run {ROUNDEL}")


def test_a_host_that_allows_only_ssh_is_found(on_a):
    with Cluster(3) as own:
        own.run(
            "c", "ip", "rule", "add", "priority", 1, "ipproto", "tcp", "sport", 22, "lookup", "main"
        )
        own.run(
            "c",
            "ip",
            "rule",
            "add",
            "priority",
            2,
            "to",
            own.address("a"),
            "ipproto",
            "tcp",
            "prohibit",
        )
        on_a["launcher"] = own.on("a", ROUNDEL)
        findings = doctor("--no-frameworks", "-H", "a,b,c", status=1, **on_a)
    assert failed(findings) == ["Allreduce", "a - c"]
    assert "all TCP ports" in findings["a - c"]
    assert findings["a - b"].startswith("ok")
