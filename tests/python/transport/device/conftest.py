import pytest

from harness import ROOT, Job
from tests.python.transport.device import routes


@pytest.fixture(scope="session")
def gpu_double():
    """The library that stands in for the CUDA driver and for NCCL."""
    library = ROOT / "build" / "release" / "tests" / "cpp" / "libgpu_double.so"
    assert library.exists(), "run `make build-tests` first"
    return str(library)


@pytest.fixture(scope="session")
def kit_device(pytestconfig):
    """What the GPU kit was told to run on. None outside the kit."""
    return pytestconfig.getoption("--device", None)


def pytest_generate_tests(metafunc):
    # All tests get the same list, so that pytest runs those of one setup together.
    every_setup = routes.setups(metafunc.config.getoption("--device", None))
    if metafunc.config.getoption("--across-hosts", None):  # CUDA IPC stays within a host.
        every_setup = [each for each in every_setup if routes.DIRECT.get(each.route) != "ipc"]
    if "setup" in metafunc.fixturenames:
        metafunc.parametrize("setup", every_setup, ids=str, scope="session")
    if "timed_setup" in metafunc.fixturenames:
        timed = [each for each in every_setup if each.framework == "torch"]
        timed = [each for each in timed if each.route in ("alone", "cpu", "ipc", "nccl")]
        timed = [each for each in timed if each.ranks <= 2]
        metafunc.parametrize("timed_setup", timed, ids=str)


def pytest_collection_modifyitems(config, items):
    """Drops a test's setups that make no sense. One that only lacks a GPU says so in the kit."""
    in_kit = config.getoption("--device", None) is not None

    def keep(item):
        if (mark := item.get_closest_marker("applies_to")) is None:
            return True
        setup, wanted = item.callspec.params["setup"], mark.kwargs
        if setup.framework != wanted["framework"] or setup.ranks not in wanted["ranks"]:
            return False
        if setup.route in wanted["routes"]:
            return True
        item.add_marker(pytest.mark.skip("it needs a GPU"))
        return in_kit and setup.route == "cpu" and not {"ipc", "nccl"}.isdisjoint(wanted["routes"])

    items[:] = filter(keep, items)


@pytest.fixture(scope="session")
def variables(request, setup):
    if setup.route not in routes.REAL and not routes.HAS_PYTHON_BACKEND:
        pytest.skip(routes.NO_PYTHON_BACKEND)
    needs_double = setup.route in routes.ON_THE_DOUBLE
    return setup.variables(request.getfixturevalue("gpu_double") if needs_double else None)


@pytest.fixture(scope="session")
def job(setup, variables):
    with Job(setup.ranks, env=variables, framework=setup.framework) as started:
        yield started
