"""How the recipes put files and folders in place."""

import errno
import os
import stat
from pathlib import Path

import pytest

from roundel.recipes.files import atomically, write_json
from roundel.recipes.ranks import RecipeError
from roundel.recipes.training.checkpoints import RunFolder
from roundel.recipes.training.events import EventLog


def test_every_file_of_a_folder_is_on_disk_before_it_has_its_name(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda at: synced.append(Path(f"/dev/fd/{at}").readlink()))
    with atomically(tmp_path / "served") as partial:
        (partial / "variables").mkdir(parents=True)
        (partial / "variables/data").write_text("weights")
    assert set(synced[:-1]) == {partial, partial / "variables", partial / "variables/data"}
    assert synced[-1] == tmp_path
    assert (tmp_path / "served/variables/data").read_text() == "weights"


def test_a_file_system_that_cannot_sync_folders_is_written_to(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "fsync", fsync)
    write_json(tmp_path / "metrics.json", 1)
    assert (tmp_path / "metrics.json").read_text() == "1\n"


def test_a_failure_to_sync_keeps_the_old_file(tmp_path, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    path = tmp_path / "metrics.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(RecipeError, match=r"metrics\.json: Input/output error"):
        write_json(path, 1)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {path.name: "old"}


@pytest.mark.parametrize(
    "theirs", [[], [".partial-notes", "best-3-copy.npz", "logs/train/plot.png"]]
)
def test_a_run_removes_its_own_files_and_no_others(tmp_path, theirs):
    run = RunFolder(tmp_path, "model", [])
    ours = [".lock", ".partial-0123456789ab", "best-3.npz", "best-4.npz", "features.npz"]
    for name in ours + theirs:
        (run.path / name).parent.mkdir(parents=True, exist_ok=True)
        (run.path / name).touch()
    EventLog.begin(run.logs, [])
    run.keep_only_best(4)
    assert (run.best(3).exists(), run.best(4).exists()) == (False, True)
    run.finish()
    assert {each for each in run.path.rglob("*") if each.is_file()} == {
        run.path / x for x in theirs
    }
    assert run.path.exists() == bool(theirs)
