"""Installs Roundel as a user would, in an empty environment outside the checkout."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness import ROOT

BRIEF_TRAINING = [ROOT / "examples" / "fashion_mnist.py", "--epochs", "1", "--samples", "512"]


class Installation:
    def __init__(self, folder, requirement):
        self.folder = folder
        self.python = folder / "bin" / "python"
        self.run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.run(sys.executable, "-m", "pip", "--python", self.python, "install", requirement)

    def run(self, *command):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(
            command,
            cwd=self.folder,
            env=variables,
            capture_output=True,
            text=True,
            timeout=1500,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def launch(self, *command):
        return self.run(self.folder / "bin" / "roundel", "run", "-np", "2", *command)

    def evaluate(self, module, expression):
        return self.run(self.python, "-c", f"import {module}; print({expression})").strip()


BUNDLED = ("libdnnl", "libfmt", "libhwy", "libhwloc", "libroundel", "libuc", "libyaml")


def the_wheel():
    wheels = list((ROOT / "dist").glob("roundel-*.whl"))
    assert len(wheels) == 1, "run `make wheel` first"
    return wheels[0]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("wheel"), the_wheel())


def test_the_wheel_needs_no_library_of_the_build_machine(installed):
    assert "manylinux" in the_wheel().name
    package = Path(installed.evaluate("roundel", "roundel.cmake_prefix()"))
    assert installed.folder in package.parents
    for binary in [*package.rglob("*.so"), *(package / "bin").iterdir()]:
        for line in installed.run("ldd", binary).splitlines():
            assert "not found" not in line
            if line.strip().startswith(BUNDLED):
                assert str(installed.folder) in line


def test_the_wheel_offers_pytorch_a_back_end_for_several_hosts(installed):
    entries = "m.entry_points(group='torch.distributed.backends')['roundel'].module"
    assert installed.evaluate("importlib.metadata as m", entries).startswith("roundel.torch.")
    package = Path(installed.evaluate("roundel", "roundel.cmake_prefix()"))
    assert "libucp" in installed.run("ldd", package / "lib" / "libroundel_ucx.so")


def test_horovods_names_work_with_and_without_the_launcher(installed):
    assert installed.evaluate("horovod", "horovod.__version__") == "0.28.1"
    script = "import roundel as r; r.init(); print(r.allreduce(r.rank() + 1, op=r.Sum))"
    output = installed.run(
        installed.folder / "bin" / "horovodrun", "-np", "2", installed.python, "-c", script
    )
    assert sorted(output.splitlines()) == ["[0]<stdout>:3", "[1]<stdout>:3"]


def test_the_wheel_has_the_name_of_distributed_embeddings(installed):
    found = installed.evaluate(
        "importlib.util as u", "u.find_spec('distributed_embeddings').origin"
    )
    assert installed.folder in Path(found).parents


def build_and_run_the_cpp_example(installed, prefix, build):
    installed.run(
        "cmake",
        "-S",
        ROOT / "examples" / "cpp",
        "-B",
        build,
        "-GNinja",
        f"-DCMAKE_PREFIX_PATH={prefix}",
    )
    installed.run("cmake", "--build", build)
    return sorted(installed.launch(build / "allreduce").splitlines())


@pytest.mark.parametrize("source", ["wheel", "cmake --install"])
def test_find_package_serves_the_cpp_example(installed, tmp_path, source):
    prefix = tmp_path / "prefix"
    if source == "wheel":
        prefix = installed.evaluate("roundel", "roundel.cmake_prefix()")
    else:
        installed.run("cmake", "--install", ROOT / "build" / "release", "--prefix", prefix)
    assert build_and_run_the_cpp_example(installed, prefix, tmp_path / "build") == [
        f"[{rank}]<stdout>:rank {rank} of 2: y = 3.000 x + 2.000" for rank in (0, 1)
    ]


@pytest.mark.long
def test_the_wheel_trains_a_keras_model(installed):
    # Borrows this environment's TensorFlow; the long tests install one afresh.
    packages = Path(installed.evaluate("sysconfig", "sysconfig.get_path('purelib')"))
    (packages / "frameworks.pth").write_text(sysconfig.get_path("purelib"))
    assert "same bits" in installed.launch(installed.python, *BRIEF_TRAINING)


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_installation_trains_a_keras_model(tmp_path, source):
    url = the_wheel().as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    installation = Installation(tmp_path, f"roundel[tensorflow] @ {url}")
    assert "same bits" in installation.launch(installation.python, *BRIEF_TRAINING)
