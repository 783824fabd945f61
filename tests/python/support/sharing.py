"""A pytest plug-in by which tests share imported frameworks and started ranks."""

import contextlib
import gc
import os
import sys

import pytest

import fork_server
from harness import FORK_SERVER, Job


def pytest_addoption(parser):
    parser.addoption(
        "--fresh-pythons",
        action="store_true",
        help="start every Python as users do, and not from the fork server",
    )


def pytest_configure(config):
    # Otherwise each of thousands of processes compiles Roundel's source anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Parallel workers inherit the server.
    if FORK_SERVER not in os.environ and not config.getoption("--fresh-pythons"):
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        os.environ[FORK_SERVER] = stack.enter_context(fork_server.running())


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Looking for garbage among the frameworks' modules would take a third of this time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes a whole folder, so that the folder's ranks start once."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """The ranks of all folders would not fit in memory together."""
    yield
    if nextitem is not None and nextitem.path.parent != item.path.parent:
        for job in list(Job.started):
            job.close()
