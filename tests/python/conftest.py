import os

import pytest

from namespaces import Cluster, UnavailableError


@pytest.fixture(scope="session")
def cluster():
    """Hosts a, b and c. A test that changes them, by `shape` for one, must change them back."""
    with Cluster(3) as hosts:
        yield hosts


def skip_if_unavailable():
    """Skips a test that lacks test hosts or an MPI. Under ROUNDEL_TEST_NEEDS_HOSTS=1 it fails."""
    try:
        return (yield)
    except UnavailableError as error:
        if os.environ.get("ROUNDEL_TEST_NEEDS_HOSTS") == "1":
            raise
        pytest.skip(str(error))


pytest_runtest_setup = pytest_runtest_call = pytest.hookimpl(wrapper=True)(skip_if_unavailable)
