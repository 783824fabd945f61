"""What the tests of all frameworks share. It runs on the ranks."""

import contextlib
import functools
import inspect
import os
import sys

import roundel


def _restart():
    roundel.shutdown()
    roundel.init()


def on_ranks(body):
    """Runs a test's body on each rank of its module's job, with a new check."""

    @functools.wraps(body)
    def test(job, **arguments):
        job.run(_restart)
        job.run(body, **arguments)

    names = ["job", *inspect.signature(body).parameters]
    kind = inspect.Parameter.KEYWORD_ONLY
    test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return test


def switch_off():
    """As a script for local SGD does."""
    roundel.shutdown()
    os.environ["ROUNDEL_CHECK_REPLICAS"] = "0"
    try:
        roundel.init()
    finally:
        del os.environ["ROUNDEL_CHECK_REPLICAS"]


def train(step, steps=70):
    for index in range(steps):
        step(index)


def expect_drift(step, *words, since=0, process_set=roundel.global_process_set):
    """All members must fail at one step, within 100 of `since`, with the words in the message."""
    index, message = 0, "nothing was raised"
    try:
        for index in range(since + 100):
            step(index)
    except Exception as error:
        message = str(error)
    if jax := sys.modules.get("roundel.jax"):
        with contextlib.suppress(RuntimeError):  # Compiled code hands its error on until then.
            jax.synchronize()
    for word in ("the replicas differ", "Likely causes", "ROUNDEL_CHECK_REPLICAS=0", *words):
        assert word in message, message
    assert index > since
    assert set(roundel.allgather_object(index, process_set=process_set)) == {index}
