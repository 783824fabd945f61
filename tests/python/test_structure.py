"""Rules of the code base that no compiler checks."""

import re
import subprocess
from pathlib import Path

import roundel
from harness import ROOT

LAYERS = [
    *("roundel", "core", "os", "kernels", "transport", "engine", "launch"),
    *("embedding", "data", "recommender", "bindings", "cli"),
]
LIBRARIES = sorted((Path(roundel.__file__).parent / "lib").glob("*.so"))


def sources():
    files = [*ROOT.glob("src/**/*.cc"), *ROOT.glob("src/**/*.h"), *ROOT.glob("include/**/*.h")]
    assert files
    return {file.relative_to(ROOT): file.read_text() for file in files}


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def test_each_folder_includes_only_those_before_it():
    upward = [
        f"{path} includes {included}/"
        for path, text in sources().items()
        for included in re.findall(r'#include "(\w+)/', text)
        if LAYERS.index(included) > LAYERS.index(path.parts[1])
    ]
    assert upward == []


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
        assert [name for name in needed if not re.match(allowed, name)] == []
