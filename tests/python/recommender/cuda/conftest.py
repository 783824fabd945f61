"""In the suite these tests run on doubles. Those marked `in_kit` run on hardware in the GPU kit."""

import importlib.util
from pathlib import Path

import pytest

from harness import ROOT


@pytest.fixture(scope="module")
def _without_gpus():
    """Overrides that of the trainer's other tests."""


@pytest.fixture(scope="session")
def kit_device(pytestconfig):
    return pytestconfig.getoption("--device", None)


@pytest.fixture(scope="session")
def real_gpu(kit_device):
    """Variables for a run on hardware. The kit does not lie beside NVIDIA's packages."""
    if kit_device != "cuda":
        pytest.skip("it needs a GPU, and the kit")
    package = importlib.util.find_spec("nvidia")
    folders = [Path(each) for each in package.submodule_search_locations] if package else []
    libraries = {
        "ROUNDEL_CUBLAS_LIBRARY": "*/lib/libcublasLt.so.*",
        "ROUNDEL_NCCL_LIBRARY": "nccl/lib/libnccl.so.2",
    }
    return {
        name: str(path)
        for name, pattern in libraries.items()
        for folder in folders
        for path in folder.glob(pattern)
    }


@pytest.fixture(scope="session")
def gpu(request, kit_device):
    """Variables for a run on a GPU, with products in full float32."""
    exact = {"NVIDIA_TF32_OVERRIDE": "0"}
    if kit_device is not None:
        return request.getfixturevalue("real_gpu") | exact
    folder = ROOT / "build" / "release" / "tests" / "cpp"
    driver, rest = folder / "libgpu_double.so", folder / "librecommender_double.so"
    assert rest.exists(), "run `make build-tests` first"
    return exact | {
        "ROUNDEL_CUDA_LIBRARY": str(driver),
        "ROUNDEL_NCCL_LIBRARY": str(driver),
        "ROUNDEL_CUBLAS_LIBRARY": str(rest),
        "ROUNDEL_RECOMMENDER_KERNELS": str(rest),
    }
