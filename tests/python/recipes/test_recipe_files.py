"""How the recipes put files and folders in place."""

import os
import stat

import pytest

from roundel.recipes.files import atomically
from roundel.recipes.ranks import RecipeError
from roundel.recipes.training.checkpoints import RunFolder
from roundel.recipes.training.events import EventLog


def test_a_folder_gets_its_name_only_once_all_of_it_is_synced(tmp_path):
    def write(make):
        with atomically(tmp_path / "served") as partial:
            (partial / "variables").mkdir(parents=True)
            make(partial / "variables/data")

    with pytest.raises(RecipeError, match="served: No such device or address"):
        write(lambda path: os.mknod(path, stat.S_IFSOCK))  # Which cannot be opened to sync it.
    assert list(tmp_path.iterdir()) == []
    write(lambda path: path.write_text("weights"))
    assert (tmp_path / "served/variables/data").read_text() == "weights"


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
