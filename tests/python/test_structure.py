"""Rules of the code base that no compiler checks."""

import ast
import graphlib
import re
import subprocess
from pathlib import Path

import roundel
from harness import ROOT

# What each folder of src/ may include, besides itself and include/roundel/.
CPP_EDGES = {
    "roundel": "",
    "core": "",
    "os": "core",
    "kernels": "core",
    "cuda": "core",
    "transport": "core kernels cuda",
    "engine": "core kernels cuda transport",
    "state": "core os",
    "launch": "core os state",
    "embedding": "core",
    "data": "core os kernels embedding",
    "recommender": "core os kernels cuda embedding data",
    "bindings": "core os state embedding data recommender",
    "cli": "core os launch data recommender",
}

# The parts of the Python package, by their modules. A module belongs to the longest that matches.
PYTHON_PARTS = {
    "core": "_core _native errors options process_sets",
    "shared": "basics device_lookup elastic runner shard_loads sharded_tables sharding vocabulary",
    "numpy": "__init__",
    "jax": "jax",
    "torch": "torch",
    "tensorflow": "tensorflow",
    "keras": "keras",
    # Horovod has Keras' optimizer and state under TensorFlow's name, and the embeddings are layers.
    "tensorflow with keras": "tensorflow.__init__ tensorflow.elastic tensorflow.keras "
    "tensorflow.embedding tensorflow.optimizer",
    "recipes": "recipes",
    "commands": "__main__ export startup",
}
PYTHON_EDGES = {
    "core": [],
    "shared": ["core"],
    "numpy": ["core", "shared"],
    "jax": ["core", "shared", "numpy"],
    "torch": ["core", "shared", "numpy"],
    "tensorflow": ["core", "shared", "numpy"],
    "keras": ["core", "shared", "numpy", "jax", "torch", "tensorflow"],
    "tensorflow with keras": ["core", "shared", "numpy", "tensorflow", "keras"],
    "recipes": ["core", "numpy", "keras", "tensorflow with keras"],
    "commands": ["core", "numpy", "recipes"],
}
LIBRARIES = sorted((Path(roundel.__file__).parent / "lib").glob("*.so"))


def sources():
    files = [*ROOT.glob("src/**/*.cc"), *ROOT.glob("src/**/*.h"), *ROOT.glob("include/**/*.h")]
    files += ROOT.glob("src/**/*.cu")
    assert files
    return {file.relative_to(ROOT): file.read_text() for file in files}


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def python_imports():
    """Every module's imports of Roundel's modules, also those within functions and for types."""
    package = ROOT / "python" / "roundel"
    files = {
        ".".join(file.relative_to(package).with_suffix("").parts): file
        for file in package.rglob("*.py")
        if "aliases" not in file.parts
    }

    def module_of(name):
        parts = name.split(".")[1:]
        candidates = (".".join(each) for each in (parts, [*parts, "__init__"], parts[:-1]))
        found = (each for each in candidates if each in files or each == "_native")
        return next(found, ".".join([*parts[:-1], "__init__"]))

    def named_by(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{each.name}" for each in node.names]
        return [each.name for each in node.names] if isinstance(node, ast.Import) else []

    return {
        module: {
            module_of(name)
            for node in ast.walk(ast.parse(file.read_text()))
            for name in named_by(node)
            if name.split(".")[0] == "roundel"
        }
        - {module}
        for module, file in files.items()
    }


def part_of(module):
    owners = {name: part for part, names in PYTHON_PARTS.items() for name in names.split()}
    return owners[max((name for name in owners if f"{module}.".startswith(f"{name}.")), key=len)]


def test_each_folder_includes_only_what_it_may():
    forbidden = [
        f"{path} includes {included}/"
        for path, text in sources().items()
        for included in re.findall(r'#include "(\w+)/', text)
        if included not in ("roundel", path.parts[1], *CPP_EDGES[path.parts[1]].split())
    ]
    assert forbidden == []


def test_the_folders_of_the_tests_mirror_the_sources():
    def folders(root, pattern):
        return {str(file.parent.relative_to(root)) for file in root.rglob(pattern)}

    native = folders(ROOT / "src", "*")
    package = folders(ROOT / "python" / "roundel", "*.py")
    assert folders(ROOT / "tests" / "cpp", "*_test.cc") - native == set()
    assert folders(ROOT / "tests" / "python", "test_*.py") - native - package == {"support"}


def test_the_engine_reaches_gpus_only_through_the_seam():
    """It may hold streams and events, as the API does, but knows no library that moves data."""
    vendors = r"(?i:nccl|nvidia|\bipc)|cuda/api\.h|cuda::api|\bcu[A-Z]"
    engine = {path: text for path, text in sources().items() if path.parts[1] == "engine"}
    assert engine
    assert [str(path) for path, text in engine.items() if re.search(vendors, text)] == []


def test_one_file_chooses_the_library_for_gpus():
    choosers = [
        str(path)
        for path, text in sources().items()
        if set(re.findall(r"\b(nccl|ipc)(?:/|::)", text)) - set(path.parts)
    ]
    assert choosers == ["src/transport/device/backends.cc"]


def test_each_part_of_the_package_imports_only_what_it_may():
    imports = python_imports()
    assert "_core.collectives" in imports["_core.objects"]
    forbidden = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if part_of(other) not in (part_of(module), *PYTHON_EDGES[part_of(module)])
    ]
    assert forbidden == []


def test_no_imports_form_a_circle():
    graphs = [python_imports(), PYTHON_EDGES, {name: on.split() for name, on in CPP_EDGES.items()}]
    for graph in graphs:
        assert list(graphlib.TopologicalSorter(graph).static_order())  # Raises with the circle.


def test_one_file_reads_the_environment():
    readers = [
        str(path) for path, text in sources().items() if re.search(r"\b(getenv|environ)\b", text)
    ]
    assert readers == ["src/core/environment.cc"]


def test_the_engine_exports_only_its_api():
    library = Path(roundel.__file__).parent / "lib" / "libroundel.so"
    symbols = output_of("nm", "-D", "--defined-only", "-C", "--format=just-symbols", library)
    names = r"\w*Error|Config|Group|Pending|Runtime|Tensor|[a-z_]+\("
    public = rf"(typeinfo (name )?for |vtable for )?roundel::({names})"
    assert "roundel::init()" in symbols
    assert [symbol for symbol in symbols.splitlines() if not re.match(public, symbol)] == []


def test_no_library_links_what_a_framework_brings():
    allowed = r"(ld-linux.*|lib(roundel|fmt|hwy|stdc\+\+|m|gcc_s|c|dl|pthread|rt))\.so"
    assert LIBRARIES
    for library in LIBRARIES:
        needed = re.findall(r"\(NEEDED\).*\[(.*)\]", output_of("readelf", "-d", library))
        assert needed
        if library.name == "libroundel_ucx.so":  # Only a job that needs UCX opens it.
            needed = [name for name in needed if not re.match(r"libuc[ps]\.so", name)]
        assert [name for name in needed if not re.match(allowed, name)] == []
