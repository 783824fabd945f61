import subprocess

import pytest

from harness import ROOT


@pytest.fixture(scope="session")
def gpu_double():
    """The library that stands in for the CUDA driver and for NCCL."""
    build = ROOT / "build" / "release"
    command = ["cmake", "--build", build, "--target", "gpu_double"]
    subprocess.run(command, check=True, timeout=300)
    return str(build / "tests" / "cpp" / "devices" / "libgpu_double.so")
