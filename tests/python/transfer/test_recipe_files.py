"""How the recipes put files and folders in place."""

import errno
import os
import stat
from pathlib import Path

import pytest

from roundel.recipes.files import atomically, write_json
from roundel.recipes.ranks import RecipeError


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
