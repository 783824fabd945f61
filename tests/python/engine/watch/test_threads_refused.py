"""Whichever thread the system refuses, the job ends and says so."""

import resource
import subprocess
import sys

import pytest

from harness import LAUNCHER, environment

STACK = 4 << 30
# Each thread reserves a stack of that size, so the address space decides how many can start.
ROOM_FOR_THREADS = f"""
import resource, sys, roundel
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + int(sys.argv[1]) * {STACK} + {STACK // 2},) * 2)
roundel.init()
"""


def run_with_huge_stacks(*command, address_space=resource.RLIM_INFINITY):
    limits = ["prlimit", f"--stack={STACK}", f"--as={address_space}"]
    return subprocess.run(
        [*limits, LAUNCHER, "run", "-np", "2", *command],
        env=environment({"OPENBLAS_NUM_THREADS": "1"}),
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


@pytest.mark.parametrize("threads", [0, 1, 2])
def test_a_rank_names_the_thread_that_it_cannot_start(threads):
    result = run_with_huge_stacks(sys.executable, "-c", ROOM_FOR_THREADS, str(threads))
    assert result.returncode == 1
    assert "cannot start a thread (roundel-" in result.stderr
    assert "terminate called" not in result.stderr


def test_the_launcher_names_the_thread_that_it_cannot_start():
    result = run_with_huge_stacks("true", address_space=STACK // 2)
    assert result.returncode == 1
    assert "cannot start a thread (roundel-output)" in result.stderr
