"""Runs the tests for back ends that PyTorch ships, and writes each one's outcome as JSON.

Usage: pytorch_suite.py gloo|roundel OUTPUT [PATTERN]

The suite chooses its tests by the back end's name, and gives one that it does not know almost none.
So Roundel is registered under the name "gloo", and gets exactly Gloo's.
"""

import json
import multiprocessing
import os
import re
import sys
import unittest
from pathlib import Path

library, output, pattern = (*sys.argv[1:], "")[:3]
# With fewer ranks, it skips its tests of subgroups.
os.environ.update(
    BACKEND="gloo", WORLD_SIZE="8", INIT_METHOD=f"file://{Path(output).resolve()}.store"
)
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch._dynamo  # noqa: E402, F401  Loaded once here, and not by each rank.
import torch.distributed as dist  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

if library == "roundel":
    from roundel.torch.c10d import profiling, registration

    dist.Backend.register_backend("gloo", registration._create, extended_api=True, devices=["cpu"])
    profiling._PREFIX = "gloo"


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # This one compares the name that the group reports with the one that it was asked for by.
        reads_name = self._testMethodName == "test_ddp_logging_data_cpu"
        distributed_test.BACKEND = library if reads_name else "gloo"
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, *arguments):
        if library == "roundel":
            assert dist.group.WORLD.name() == "roundel"
        super().run_test(*arguments)


outcomes = {}
for name in filter(re.compile(pattern).search, unittest.TestLoader().getTestCaseNames(Suite)):
    result = unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    faults = [text for _, text in result.errors + result.failures]
    outcomes[name] = faults[0] if faults else "skipped" if result.skipped else "passed"
    Path(output).write_text(json.dumps(outcomes))
