import pytest

from harness import Job

ENV = {
    # With `--across-hosts`, gradients then travel while the layer exchanges its own.
    "HOROVOD_FUSION_THRESHOLD": "0",
    "KERAS_BACKEND": "tensorflow",
    "OMP_NUM_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    # So that an op which holds the thread out of turn hangs a test.
    "TF_NUM_INTEROP_THREADS": "1",
}


@pytest.fixture(scope="session")
def torch_job():
    with Job(ranks=3, env=ENV, timeout=240, framework="torch") as started:
        yield started


@pytest.fixture(scope="session")
def keras_job():
    with Job(ranks=3, env=ENV, timeout=240, framework="tensorflow") as started:
        yield started


@pytest.fixture(scope="session")
def keras2_job():
    with Job(
        ranks=3, env=ENV | {"TF_USE_LEGACY_KERAS": "1"}, timeout=240, framework="tensorflow"
    ) as started:
        yield started
