"""Damage is refused by name, a copy is as good as the original, and a user's files are safe."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.python.recommender.support import arrays, assert_same, manifest, run, trained

BOTH = {"restore_checkpoint_path": "out", "save_checkpoint_path": "out"}


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_every_file_has_the_standard_checksum(one_hot):
    run(one_hot, np=2, max_steps=1, save_checkpoint_path="out")
    folder = Path("out/current")
    contents = {file.relative_to(folder): file.read_bytes() for file in folder.glob("*/*")}
    lines = [f"{crc32c(data):08x} {len(data)} {name}" for name, data in contents.items()]
    assert sorted(manifest("out")["files"]) == sorted(lines)
    rest = (folder / "checkpoint.json").read_bytes().split(b"\n", 2)[2]
    assert manifest("out")["checksum"] == f"{crc32c(rest):08x}"


def flip(data, place, bit=0):
    return data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]


DAMAGE = [
    ("dense/top_0_kernel.npy", lambda data: data[:128] + bytes(len(data) - 128)),
    ("sparse/feature_0.npy", lambda data: flip(data, 4000)),
    ("sparse/feature_0.npy", lambda data: data[:-4]),
    ("sparse/feature_2.npy", lambda data: data.replace(b" \n", b"\n\n", 1)),
    ("adam/feature_1_m.npy", lambda _: Path("out/current/adam/feature_1_v.npy").read_bytes()),
    ("checkpoint.json", lambda data: data.replace(b'"step": 1', b'"step": 3')),
    ("checkpoint.json", lambda data: data.replace(b'"version": 2', b'"version": 3')),
    ("checkpoint.json", lambda data: data.replace(b'"version": 2', b'"version": 1')),
    ("checkpoint.json", lambda data: data.replace(b'"checksum"', b'"checksul"')),
    ("checkpoint.json", lambda data: data[:-1]),
]


@pytest.mark.parametrize(("ranks", "mode"), [(1, "train"), (3, "eval")])
def test_damage_is_refused_once_and_by_name(one_hot, ranks, mode):
    run(one_hot, max_steps=1, optimizer="adam", learning_rate=0.01, save_checkpoint_path="out")
    for name, damage in DAMAGE:
        file = Path("out/save-1", name)
        intact = file.read_bytes()
        file.write_bytes(damage(intact))
        errors = run(one_hot, status=2, np=ranks, mode=mode, **BOTH).stderr
        assert errors.count(f"'{file}'") == errors.count("is damaged") == 1, errors
        file.write_bytes(intact)
    assert names_in("out") == ["current", "dense", "save-1", "sparse"]


def test_a_whole_checkpoint_of_a_later_version_is_refused_as_such(one_hot):
    rest = b'  "format": "roundel-recommender",\n  "version": 3\n}\n'
    put("out/checkpoint.json", f'{{\n  "checksum": "{crc32c(rest):08x}",\n{rest.decode()}')
    errors = run(one_hot, status=2, restore_checkpoint_path="out").stderr
    assert "has format version 3, and this Roundel reads versions up to 2; upgrade" in errors
    assert "damaged" not in errors


def test_a_checkpoint_of_more_files_than_may_be_open():
    flags = {"synthetic_dataset_cardinalities": ",".join(["2"] * 60), "optimizer": "adam"}
    flags |= {"synthetic_dataset_valid_batches": 1, "max_steps": 1, "learning_rate": 0.01}
    saved = trained(None, **flags)
    assert_same(
        trained(None, before=["prlimit", "--nofile=64"], restore_checkpoint_path="out", **flags),
        saved,
    )


def through_zipfile(source, target):
    with zipfile.ZipFile(shutil.make_archive("archive", "zip", source)) as archive:
        archive.extractall(target)


def with_links_as(replace):
    def copy(source, target):
        shutil.copytree(source, target, symlinks=True)
        for link in filter(Path.is_symlink, list(Path(target).iterdir())):
            text = str(link.readlink())
            link.unlink()
            replace(link, text)

    return copy


COPIES = {
    "cp -r": lambda *paths: subprocess.run(["cp", "-r", *paths], check=True, timeout=60),
    "cp -rL": lambda *paths: subprocess.run(["cp", "-rL", *paths], check=True, timeout=60),
    "zipfile": through_zipfile,
    "links left out": with_links_as(lambda link, text: None),
    "links as text": with_links_as(Path.write_text),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_opens_and_takes_further_saves(one_hot, how):
    run(one_hot, max_steps=2, checkpoint_freq=1, save_checkpoint_path="original")
    put("original/dense/notes.txt")
    COPIES[how]("original", "out")
    assert "kept" not in run(one_hot, **BOTH).stderr
    assert names_in("out") == ["current", "dense", "save-3", "sparse"]
    assert Path("out/dense/notes.txt").read_text() == "mine"
    run(one_hot, restore_checkpoint_path="original", save_checkpoint_path="original")
    assert_same(arrays("out"), arrays("original"))


def test_what_differs_in_a_copy_is_kept(one_hot):
    run(one_hot, max_steps=1, save_checkpoint_path="original")
    shutil.copytree("original", "out")
    put("out/sparse/feature_0.npy")
    put("out/save-1/notes.txt")
    assert "are now in 'out/sparse.kept'" in run(one_hot, **BOTH).stderr
    assert Path("out/sparse.kept/feature_0.npy").read_text() == "mine"
    assert Path("out/current/notes.txt").read_text() == "mine"


def test_a_users_files_keep_their_paths(one_hot):
    run(one_hot, max_steps=1, save_checkpoint_path="out")
    mine = [
        *("current/notes.txt", "current/plots/a.png", "current/checkpoint.json.partial"),
        *("dense/top_9_bias.npy", "sparse/feature_0.npy.bak", "current/vocabularies/cat_0.txt"),
        *("save.partial/notes.txt", "save.partial/sparse/a.npy", "save.outdated"),
        *("current.partial", "save-2/notes.txt", "save-9.bak/checkpoint.json"),
    ]
    for name in mine:
        put(f"out/{name}", name)
    put("out/save.partial/sparse/feature_0.npy")
    put("elsewhere/sparse/feature_0.npy")
    Path("out/save.partial-2").symlink_to("../elsewhere")

    run(one_hot, checkpoint_freq=1, **BOTH)
    assert [Path("out", name).read_text() for name in mine] == mine
    assert Path("elsewhere/sparse/feature_0.npy").exists()
    assert not Path("out/save.partial/sparse/feature_0.npy").exists()
    assert sorted(path.name for path in Path("out").glob("save-?")) == ["save-2", "save-4"]
    run(one_hot, mode="eval", restore_checkpoint_path="out")


def test_a_users_file_whose_name_the_next_save_needs_stays_behind(one_hot):
    run(one_hot, max_steps=1, save_checkpoint_path="out")
    put("out/current/adam/feature_0_m.npy")
    result = run(one_hot, optimizer="adam", learning_rate=0.01, **BOTH)
    assert "'out/save-1' has files that could not move" in result.stderr
    assert [file.read_text() for file in Path("out/save-1").rglob("*.*")] == ["mine"]


def test_no_output_takes_the_place_of_a_users_partial_file(one_hot):
    put("scores.partial")
    run(one_hot, predictions="scores")
    assert Path("scores.partial").read_text() == "mine"
    assert names_in(".") == ["dlrm_tf_log.json", "scores", "scores.partial"]


def test_arrays_can_be_changed_on_purpose(one_hot):
    table = np.ones_like(trained(one_hot, max_steps=0)["feature_0"])
    np.save("out/sparse/feature_0.npy", table)
    run(one_hot, status=2, max_steps=0, **BOTH)
    members = manifest("out")
    del members["checksum"], members["files"]
    put("out/current/checkpoint.json", json.dumps(members))
    run(one_hot, max_steps=0, **BOTH)
    assert np.array_equal(arrays("out")["feature_0"], table)
    assert "checksum" in manifest("out")
    assert names_in("out") == ["current", "dense", "save-2", "sparse"]
