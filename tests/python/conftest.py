import pytest

from namespaces import Cluster, UnavailableError


@pytest.fixture(scope="session")
def cluster():
    """Hosts a, b and c. A test that changes them, by `shape` for one, must change them back."""
    try:
        with Cluster(3) as hosts:
            yield hosts
    except UnavailableError as error:
        pytest.skip(str(error))
