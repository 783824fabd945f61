"""How the trainer chooses, fills and drives a GPU. These need the double's controls."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import LAUNCHER, ROOT, environment
from tests.python.recommender.support import (
    arrays,
    assert_same,
    command,
    make_data,
    progress,
    records,
    run,
    trained,
)

MIB = 1 << 20
HEADROOM = 512 * MIB
SHARED = {"GPU_DOUBLE_ONE_MACHINE": "1", "GPU_DOUBLE_GPUS": "1"}
# Tables of 40, 8 and 0.04 MB.
TABLES = {"synthetic_dataset_cardinalities": "1000000,200000,1000", "max_steps": 2}
TABLES |= {"synthetic_dataset_hotness": 2, "synthetic_dataset_valid_batches": 1}


def test_ranks_take_the_gpus_in_turn(gpu, one_hot):
    variables = gpu | SHARED | {"GPU_DOUBLE_GPUS": "2"}
    lines = run(one_hot, env=variables, np=3).stdout.splitlines()
    assert lines[:3] == [f"Rank {rank} uses GPU {rank % 2} (a double)" for rank in range(3)]
    assert records()[0]["data"]["device"] == "GPU 0 (a double)"


@pytest.mark.parametrize(
    ("variables", "line"),
    [
        ({}, "they use GPU 0"),
        ({"ROUNDEL_CUBLAS_LIBRARY": "/no"}, "they use the CPU: the GPU"),
    ],
)
def test_the_doctor_knows_the_device(gpu, variables, line):
    variables = environment(gpu | variables | {"PATH": "/nonexistent"})
    said = subprocess.run(
        [LAUNCHER, "doctor"], env=variables, capture_output=True, text=True, timeout=100
    )
    assert re.search(f"Recommenders +{line}", said.stdout)


@pytest.mark.parametrize(
    ("variables", "flags", "reason"),
    [
        ({}, {"cpu": True}, "--cpu asks for it"),
        ({"ROUNDEL_CUDA_LIBRARY": "none"}, {}, "ROUNDEL_CUDA_LIBRARY is 'none'"),
        ({"GPU_DOUBLE_GPUS": "0"}, {"np": 2}, "NVIDIA's driver shows no GPU"),
        ({"GPU_DOUBLE_GPUS": "0", "CUDA_VISIBLE_DEVICES": ""}, {}, "under this CUDA_VISIBLE_DEV"),
        ({"ROUNDEL_RECOMMENDER_KERNELS": "/no/file"}, {}, "KERNELS cannot be opened"),
        ({"ROUNDEL_CUBLAS_LIBRARY": "/no/file"}, {}, "[cuda] extra"),
        ({"GPU_DOUBLE_FAULT": "driver"}, {}, "cannot run kernels for CUDA 13: the driver is too"),
    ],
)
def test_one_line_says_why_the_cpu_is_used(gpu, one_hot, variables, flags, reason):
    result = run(one_hot, env=gpu | variables, **flags)
    (line,) = [each for each in result.stdout.splitlines() if "CPU" in each or "GPU" in each]
    assert line.startswith("Using the CPU: ")
    assert reason in line
    assert result.stderr == ""


def test_a_build_without_nvcc_says_so(gpu, one_hot):
    shutil.copytree(LAUNCHER.parent, "bin")
    ignore = shutil.ignore_patterns("*recommender_cuda*")
    shutil.copytree(LAUNCHER.parents[1] / "lib", "lib", ignore=ignore)
    variables = environment(gpu | {"ROUNDEL_RECOMMENDER_KERNELS": ""})
    arguments = ["bin/roundel", *command(one_hot)[1:]]
    said = subprocess.check_output(arguments, env=variables, text=True, timeout=60)
    assert "Using the CPU: this Roundel has no kernels for GPUs; install it again" in said


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_nvccs_module_is_built_and_loads(gpu, one_hot):
    """Its CUDA runtime looks for the real driver, and gets as far as there is none, or no GPU."""
    variables = gpu | {"ROUNDEL_RECOMMENDER_KERNELS": "", "CUDA_VISIBLE_DEVICES": ""}
    assert "cannot run kernels for CUDA 1" in run(one_hot, env=variables).stdout


def test_one_rank_without_a_gpu_puts_all_on_the_cpu(gpu, one_hot):
    hide = 'if [ "$ROUNDEL_RANK" = 1 ]; then export GPU_DOUBLE_GPUS=0; fi; exec "$@"'
    before = [LAUNCHER, "run", "-np", "2", "sh", "-c", hide, "sh"]
    said = run(one_hot, env=gpu, before=before).stdout
    assert "Using the CPU on all ranks, because of rank 1: NVIDIA's driver shows no GPU" in said


def test_flags_without_effect_are_named(gpu, one_hot):
    old = gpu | {"GPU_DOUBLE_CAPABILITY": "7", "NVIDIA_TF32_OVERRIDE": ""}
    errors = run(one_hot, env=old, amp=True, offload_dir=".", save_checkpoint_path="old").stderr
    assert "--amp has no effect: a GPU has no bf16" in errors
    assert "--offload_dir has no effect" in errors
    assert_same(arrays("old"), trained(one_hot, cpu=True), 1e-5)


@pytest.mark.parametrize(
    ("fault", "network", "ranks"), [("sort", "dcnv2", 1), ("relu", "dlrm", 2), ("beta", "dcnv2", 1)]
)
def test_a_gpu_that_computes_wrongly_is_not_used(gpu, one_hot, fault, network, ranks):
    variables = gpu | {"GPU_DOUBLE_FAULT": fault}
    flags = {"amp": True, "np": ranks, "save_checkpoint_path": "out"}
    result = run(one_hot, network, env=variables, status=1, **flags)
    assert result.stderr.count("fails a check against the CPU") == 1
    assert "step=" not in result.stdout
    assert not arrays("out")


@pytest.mark.parametrize(
    ("free", "flags", "pinned"),
    [
        (60, {}, []),
        (30, {}, ["cat_0"]),
        (100, {"optimizer": "adam", "learning_rate": 0.01}, ["cat_0"]),
        (8, {}, ["cat_0", "cat_1"]),
    ],
)
def test_tables_beyond_the_free_memory_stay_on_the_host(gpu, free, flags, pinned):
    variables = gpu | {"GPU_DOUBLE_FREE_BYTES": str(HEADROOM + free * MIB)}
    result = run(None, env=variables, **TABLES, **flags)
    assert re.findall(r"'(\w+)'.*\(pinned\)", result.stdout) == pinned
    expected = progress(run(None, cpu=True, **TABLES, **flags), "loss")
    assert progress(result, "loss") == pytest.approx(expected, abs=1e-5)


def test_ranks_that_share_a_gpu_share_its_memory(gpu):
    variables = gpu | SHARED | {"GPU_DOUBLE_FREE_BYTES": str(2 * HEADROOM + 60 * MIB)}
    assert re.findall(r"'(\w+)'.*\(pinned\)", run(None, env=variables, np=2, **TABLES).stdout) == [
        "cat_0"
    ]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"batch_size": 10**8}, r"needs .* GiB, but GPU 0 \(a double\) has only 16.00 GiB free"),
        ({"synthetic_dataset_cardinalities": 2**31 - 2, "embedding_dim": 4096}, "but the host"),
        (
            {"synthetic_dataset_cardinalities": ",".join([str(2**31 - 2)] * 3)},
            "have 4294967295",
        ),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_allocated(gpu, flags, complaint):
    """An allocation of that size would end the run with status 1."""
    flags = TABLES | {"embedding_dim": 4, "synthetic_dataset_train_batches": 2} | flags
    result = run(None, "dcnv2", env=gpu, status=2, **flags)
    assert re.search(complaint, result.stderr)
    assert "--cpu" in result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_allocates_nothing_and_is_not_waited_for(gpu, ragged, ranks):
    def use(epochs):
        flags = {"epochs": epochs, "evals_per_epoch": 0, "print_freq": 1e6, "np": ranks}
        flags |= {"data_parallel_threshold": 20, "cpu_offloading_threshold_gb": 0}
        errors = run(ragged, "dcnv2", env=gpu | {"GPU_DOUBLE_REPORT": "1"}, **flags).stderr
        pattern = r"allocations=(\d+) waits=(\d+) downloaded=(\d+)"
        return sorted(tuple(map(int, each)) for each in re.findall(pattern, errors))

    few = use(1)
    assert len(few) == ranks
    # Of each further step, the host learns the loss and nothing else.
    assert use(5) == [(allocations, waits, size + 12 * 4) for allocations, waits, size in few]


def test_bags_may_be_longer_than_the_spec_says(gpu, tmp_path):
    data = make_data(tmp_path / "data", longest=9)
    spec = data.path / "feature_spec.yaml"
    spec.write_text(spec.read_text().replace('"hotness": 9', '"hotness": 2'))
    assert '"hotness": 2' in spec.read_text()
    flags = {"np": 2, "data_parallel_threshold": 30, "print_freq": 9, "learning_rate": 0.05}
    run(data, env=gpu, save_checkpoint_path="gpu", **flags)
    assert_same(arrays("gpu"), trained(data, cpu=True, **flags), 1e-4)


def test_several_threads_read_the_same_batches(gpu, ragged):
    flags = {"np": 2, "data_parallel_threshold": 30, "epochs": 2}
    run(ragged, env=gpu, intra_op_parallelism=6, save_checkpoint_path="many", **flags)
    assert_same(arrays("many"), trained(ragged, env=gpu, intra_op_parallelism=1, **flags))


def test_a_loss_that_is_not_finite_is_dated_as_on_the_cpu(gpu, one_hot):
    flags = {"learning_rate": 1e30, "epochs": 3, "print_freq": 100, "evals_per_epoch": 0, "np": 2}
    flags |= {"save_checkpoint_path": "out", "status": 1}
    cpu, actual = (run(one_hot, env=gpu, cpu=each, **flags).stderr for each in (True, False))
    pattern = r"the training loss is \w+ after (\d) steps"
    assert re.findall(pattern, actual) == re.findall(pattern, cpu) != []
    assert not arrays("out")


def test_the_trace_has_the_gpus_times(gpu, one_hot):
    run(one_hot, env=gpu, np=2, profiler_start_step=1)
    events = json.loads(Path("logdir/trace.json").read_text())["traceEvents"]
    names = {each["name"] for each in events if each["args"]["step"] == 2}
    assert {"look up", "exchange gradients", "top backward", "allreduce", "step"} <= names


@pytest.mark.parametrize("variables", [{}, SHARED], ids=["nccl", "ipc"])
def test_a_rank_that_dies_ends_the_job(gpu, one_hot, variables):
    die = 'if [ "$ROUNDEL_RANK" = 1 ]; then exec timeout --signal KILL 2 "$@"; fi; exec "$@"'
    before = [LAUNCHER, "run", "-np", "2", "sh", "-c", die, "sh"]
    flags = {"epochs": 10**6, "evals_per_epoch": 0, "print_freq": 1e6, "learning_rate": 0.01}
    arguments = [*before, *command(one_hot, save_checkpoint_path="out", **flags)]
    result = subprocess.run(
        arguments, env=environment(gpu | variables), capture_output=True, text=True, timeout=60
    )
    assert result.returncode != 0
    assert "rank 1" in result.stderr
    assert not arrays("out")


def test_the_declarations_are_those_of_cublaslt(tmp_path):
    if (nvcc := shutil.which("nvcc")) is None:
        pytest.skip("there is no nvcc, and so no header of the runtime")
    source = Path(__file__).with_name("declarations.cu")
    folders = [f"-I{ROOT / each}" for each in ("src", "include")]
    compiler = [nvcc, "-std=c++20", "-x", "c++", "-Xcompiler=-fsyntax-only", "-c"]
    subprocess.run([*compiler, *folders, source], check=True, timeout=120)
