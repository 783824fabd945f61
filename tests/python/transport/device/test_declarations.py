"""Holds what we know of CUDA and NCCL to NVIDIA's own headers, library and assembler.

They come with PyPI's build of PyTorch, and none of these checks needs a GPU.
"""

import ctypes
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness import ROOT, Job, environment

PACKAGES = Path(sysconfig.get_path("platlib"))

COMPARISON = """
#include <type_traits>
#include "transport/device/nccl/api.h"
#include <cuda.h>
#include <nccl.h>
using namespace roundel;

template <typename Theirs> struct Ours { using Type = Theirs; };
template <typename Theirs> struct Ours<Theirs*> { using Type = typename Ours<Theirs>::Type*; };
#define MAP(theirs, ours) template <> struct Ours<theirs> { using Type = ours; }; \\
  static_assert(sizeof(theirs) == sizeof(ours) && alignof(theirs) == alignof(ours));
MAP(CUcontext, cuda::ContextHandle) MAP(CUevent, cuda::EventHandle) MAP(CUresult, int)
MAP(CUfunction, cuda::KernelHandle) MAP(CUmodule, cuda::ModuleHandle) MAP(CUuuid, cuda::Uuid)
MAP(CUstream, cuda::StreamHandle) MAP(CUdeviceptr, void*) MAP(CUstreamCaptureStatus, int)
MAP(CUdevice_attribute, int) MAP(CUmemoryPool, cuda::PoolHandle) MAP(CUmemPool_attribute, int)
MAP(const CUmemPoolProps, const cuda::PoolSettings)
MAP(CUipcMemHandle, cuda::IpcHandle) MAP(CUpointer_attribute, int)
MAP(CUstreamCaptureMode, int) MAP(ncclComm_t, nccl::Handle) MAP(ncclUniqueId, nccl::UniqueId)
MAP(ncclResult_t, int) MAP(ncclRedOp_t, nccl::Op) MAP(ncclDataType_t, nccl::Type)
template <> struct Ours<ncclConfig_t> { using Type = nccl::Settings; };

template <typename Theirs, typename Mine>
constexpr bool kSame = std::is_same_v<typename Ours<Theirs>::Type, Mine> ||
                       (std::is_same_v<Theirs, CUdeviceptr> && std::is_same_v<Mine, const void*>);
template <typename A, typename... As, typename B, typename... Bs>
constexpr bool same(A (*)(As...), B (*)(Bs...)) { return kSame<A, B> && (kSame<As, Bs> && ...); }
#define CHECK(name, ...) static_assert(same(&name, (int (*)(__VA_ARGS__)) nullptr), #name);
namespace roundel::cuda { ROUNDEL_CUDA_FUNCTIONS(CHECK) }
namespace roundel::nccl { ROUNDEL_NCCL_FUNCTIONS(CHECK) }
static_assert(same(&ncclGetErrorString, decltype(nccl::Api::error_string)()));
static_assert(same(&ncclGetLastError, decltype(nccl::Api::last_error)()));

#define EQUAL(ours, theirs) static_assert((long)(ours) == (long)(theirs), #ours);
EQUAL(cuda::kSuccess, CUDA_SUCCESS) EQUAL(cuda::kNotReady, CUDA_ERROR_NOT_READY)
EQUAL(cuda::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY) EQUAL(cuda::kNoDevice, CUDA_ERROR_NO_DEVICE)
EQUAL(cuda::kComputeCapability, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
EQUAL(cuda::kMapToDevice, CU_MEMHOSTALLOC_DEVICEMAP)
EQUAL(cuda::kStreamNonBlocking, CU_STREAM_NON_BLOCKING)
EQUAL(cuda::kEventDisableTiming, CU_EVENT_DISABLE_TIMING)
EQUAL(cuda::kNotCapturing, CU_STREAM_CAPTURE_STATUS_NONE)
EQUAL(cuda::kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED)
EQUAL(cuda::kEnablePeerAccess, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
EQUAL(cuda::kMapToDevice, CU_MEMHOSTREGISTER_DEVICEMAP)
EQUAL(cuda::kWaitUntilAtLeast, CU_STREAM_WAIT_VALUE_GEQ)
EQUAL(cuda::kOrdinalOfPointer, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
EQUAL(cuda::kReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
EQUAL(cuda::PoolSettings().type, CU_MEM_ALLOCATION_TYPE_PINNED)
EQUAL(cuda::PoolSettings().location_type, CU_MEM_LOCATION_TYPE_DEVICE)
EQUAL(offsetof(cuda::PoolSettings, location_type), offsetof(CUmemPoolProps, location.type))
EQUAL(offsetof(cuda::PoolSettings, device), offsetof(CUmemPoolProps, location.id))
EQUAL(nccl::kSuccess, ncclSuccess) EQUAL(nccl::kInProgress, ncclInProgress)
EQUAL(nccl::kOldestVersion, NCCL_VERSION(2, 18, 0))
EQUAL(nccl::Op::kSum, ncclSum) EQUAL(nccl::Op::kProduct, ncclProd) EQUAL(nccl::Op::kMax, ncclMax)
EQUAL(nccl::Op::kMin, ncclMin) EQUAL(nccl::Op::kAverage, ncclAvg)
#define TYPE(name) EQUAL(nccl::Type::k##name, nccl##name)
TYPE(Int8) TYPE(Uint8) TYPE(Int32) TYPE(Uint32) TYPE(Int64) TYPE(Uint64)
TYPE(Float16) TYPE(Float32) TYPE(Float64) TYPE(Bfloat16)

constexpr ncclConfig_t kDefaults = NCCL_CONFIG_INITIALIZER;
EQUAL(nccl::Settings().magic, kDefaults.magic)
EQUAL(nccl::Settings().cluster_size, kDefaults.cgaClusterSize)
#define FIELD(ours, theirs) EQUAL(offsetof(nccl::Settings, ours), offsetof(ncclConfig_t, theirs))
FIELD(size, size) FIELD(magic, magic) FIELD(version, version) FIELD(blocking, blocking)
FIELD(cluster_size, cgaClusterSize)
EQUAL(sizeof(nccl::Settings), offsetof(ncclConfig_t, minCTAs))
"""


def installed(pattern):
    found = sorted(PACKAGES.glob(pattern))
    if not found:
        pytest.skip(f"no package has installed {pattern}; PyPI's torch for Linux brings it")
    return found[-1]


def test_declarations_match_the_headers(tmp_path):
    cuda, nccl = installed("nvidia/*/include/cuda.h"), installed("nvidia/nccl/include/nccl.h")
    # The runtime's headers need a toolkit. Of them, nccl.h uses only these names.
    (tmp_path / "cuda_fp16.h").touch()
    (tmp_path / "cuda_runtime.h").write_text(
        "#include <cuda.h>\nusing cudaStream_t = CUstream;\nusing cudaEvent_t = CUevent;\n"
    )
    (tmp_path / "comparison.cc").write_text(COMPARISON)
    folders = [tmp_path, ROOT / "src", ROOT / "include", cuda.parent, nccl.parent]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "comparison.cc"]
    subprocess.run(
        command + [f"-I{each}" for each in folders], cwd=tmp_path, check=True, timeout=120
    )


def python(program, **variables):
    return subprocess.run(
        [sys.executable, "-c", program],
        env=environment(variables),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=120,
    ).stdout


def test_the_nccl_that_is_already_loaded_is_found_and_has_every_function():
    library = installed("nvidia/nccl/lib/libnccl.so.2")
    ours, theirs = python(
        "import ctypes; from roundel import _native; version = ctypes.c_int()\n"
        f"ctypes.CDLL({str(library)!r}).ncclGetVersion(ctypes.byref(version))\n"
        "print(_native.nccl_version(), version.value)"
    ).split()
    assert ours == theirs != "0"


@pytest.mark.parametrize("setting", ["none", "/no/such/file", "libm.so.6"])
def test_an_override_that_is_unusable_is_not_replaced_by_the_default(gpu_double, setting):
    program = (
        "from roundel import _native; print(_native.cuda_available(), _native.nccl_version() > 0)"
    )
    for cuda, nccl, expected in (
        (setting, gpu_double, "False True"),
        (gpu_double, setting, "True False"),
    ):
        assert (
            python(program, ROUNDEL_CUDA_LIBRARY=cuda, ROUNDEL_NCCL_LIBRARY=nccl).strip()
            == expected
        )


@pytest.mark.parametrize(("given", "expected"), [(None, b"lo"), ("eth7", b"eth7")])
def test_nccl_is_kept_on_loopback_from_the_start(gpu_double, monkeypatch, given, expected):
    def read():
        getenv = ctypes.CDLL(None).getenv  # `os.environ` does not see what C++ sets.
        getenv.restype = ctypes.c_char_p
        return getenv(b"NCCL_SOCKET_IFNAME")

    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    variables = {"NCCL_SOCKET_IFNAME": given} if given else {}
    with Job(2, env={"ROUNDEL_CUDA_LIBRARY": gpu_double, **variables}) as job:
        assert job.run(read) == [expected] * 2


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("module", ["sketch", "transfer"])
def test_the_kernels_assemble_and_keep_to_registers(tmp_path, module, architecture):
    assembler = installed("triton/backends/nvidia/bin/ptxas")
    source = ROOT / "src" / "cuda" / "kernels" / f"{module}.ptx"
    strict = ["--warning-as-error", "--warn-on-local-memory-usage", "--warn-on-spills"]
    command = [assembler, *strict, f"-arch={architecture}", source]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
