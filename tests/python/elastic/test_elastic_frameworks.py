"""Each framework's state across restarts. The adapters' own tests cover it within a process."""

import collections
import importlib.metadata
import re
import shutil

import pytest

from harness import ROOT, python_with
from tests.python.elastic.support import FIXTURES, script

STORING = ("-np", 2, "--state-dir", "state", "--max-restarts")
HAS_KERAS_3 = not importlib.metadata.version("keras").startswith("2.")


def steps_at_restarts(job):
    return [each["step"] for each in job.events("start") if each["restart"] and not each["rank"]]


def assert_as_undisturbed(job):
    """The script has first trained without storing or dying."""
    results = job.events("result")
    assert [each["restart"] > 0 for each in results] == [False, False, True, True]
    assert [each["weights"] for each in results] == [results[0]["weights"]] * 4


@pytest.mark.parametrize("optimizer", ["whole", "sharded"])
def test_pytorch_goes_on_as_if_undisturbed(start, optimizer):
    job = start(*STORING, 2, *script("torch", "resume", optimizer))
    job.end()
    assert steps_at_restarts(job) == [2, 6]
    assert_as_undisturbed(job)


def test_pytorch_sees_each_sample_once_across_a_resize(start, discovery, tmp_path):
    discovery.lists("localhost:2")
    job = start("--min-np", 2, *discovery.flags, *script("torch", "resize"))
    job.until(lambda: job.events("pause"))
    discovery.lists("localhost:3")
    job.until(lambda: list(job.temporary.glob("roundel-state-*/resize.0")))
    (tmp_path / "go").touch()
    job.end()

    (step,) = steps_at_restarts(job)
    assert 3 <= step < 6
    results = job.events("result")
    assert [each["weights"] for each in results] == [results[0]["weights"]] * 3
    for epoch, dealt in enumerate([47 - 8 * step, 47]):
        counts = collections.Counter(index for e, index in results[0]["seen"] if e == epoch)
        assert sorted(counts) == list(range(47))
        assert counts.total() - 47 == -dealt % 3
    assert [each["rate"] for each in job.events("rate")] == [pytest.approx(0.03, rel=0.02)] * 3


def test_pytorchs_part_of_format_1_is_read(start, tmp_path):
    shutil.copytree(FIXTURES / "torch_v1", tmp_path / "state")
    job = start("-np", 1, "--state-dir", "state", *script("torch", "fixture"))
    job.end()
    (result,) = job.events("result")
    assert (result["weight"], result["momentum"], result["processed"]) == (0.5, 3, 2)


def test_tensorflow_goes_on_as_if_undisturbed(start):
    job = start(*STORING, 1, *script("tensorflow"))
    job.end()
    assert steps_at_restarts(job) == [3]
    assert_as_undisturbed(job)


OTHER_KERASES = [{"KERAS_BACKEND": "torch"}, {"KERAS_BACKEND": "jax"}, {"TF_USE_LEGACY_KERAS": "1"}]


@pytest.mark.parametrize(
    "env",
    [{}, *(pytest.param(env, marks=pytest.mark.long) for env in OTHER_KERASES if HAS_KERAS_3)],
    ids=str,
)
def test_keras_goes_on_as_if_undisturbed(start, env):
    job = start(*STORING, 1, *script("keras"), env={"KERAS_BACKEND": "tensorflow", **env})
    job.end()
    assert steps_at_restarts(job) == [[1, 1]]
    assert_as_undisturbed(job)


@pytest.mark.long
@pytest.mark.parametrize("name", ["pytorch", "keras"])
def test_the_examples_learn_and_go_on_with_fewer_ranks(start, name):
    python = python_with(name.removeprefix("py"))
    example = [python, ROOT / "examples" / f"{name}_elastic.py", "--samples=4096"]
    first = start("-np", 2, "--state-dir", "state", *example, "--epochs=1").end()
    second = start("-np", 1, "--state-dir", "state", *example, "--epochs=2").end()
    pattern = r"Epoch (\d) on (\d) ranks?: accuracy ([\d.]+)"
    epochs = re.findall(pattern, first) + re.findall(pattern, second)
    assert [each[:2] for each in epochs] == [("1", "2"), ("2", "1")]
    assert float(epochs[1][2]) > 0.6


@pytest.mark.parametrize("arguments", [("torch", "incomplete"), ("late_variables",)], ids=str)
def test_a_commit_that_a_restart_could_not_go_on_from_is_refused(start, arguments):
    job = start(*STORING, 0, *script(*arguments))
    job.end()
    assert len(job.events("result")) == 2
