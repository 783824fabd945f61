import importlib.metadata

import pytest

from harness import Job


def installed_flavors():
    """The environment of each Keras that can run here."""
    if importlib.metadata.version("keras").startswith("2."):
        return {"keras2": {}}
    flavors = {name: {"KERAS_BACKEND": name} for name in ("tensorflow", "torch", "jax")}
    return flavors | {"keras2": {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "1"}}


FLAVORS = installed_flavors()
# tf-keras is the Keras 2 that `make test-oldest` covers in full.
PARAMS = [
    pytest.param(name, marks=[pytest.mark.long] if "TF_USE_LEGACY_KERAS" in env else [])
    for name, env in FLAVORS.items()
]


def environment_of(flavor):
    return {"TF_CPP_MIN_LOG_LEVEL": "2", "OMP_NUM_THREADS": "1", **FLAVORS[flavor]}


@pytest.fixture(scope="session", params=PARAMS)
def flavor(request):
    return request.param


@pytest.fixture(scope="session")
def flavor_env(flavor):
    return environment_of(flavor)


@pytest.fixture(scope="session")
def job(flavor_env):
    with Job(ranks=2, env=flavor_env, timeout=240, framework="keras") as started:
        yield started
