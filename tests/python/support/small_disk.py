"""A file system that a test can fill. Only the ranks of one job see it."""

import contextlib
import shutil
import subprocess

import pytest

import roundel
from harness import LAUNCHER

_PRIVATELY = ["unshare", "--mount", "--propagation", "private"]


def private_starter(ranks):
    """Starts a `Job` in a mount namespace of its own. None without the right to make one."""
    trial = [*_PRIVATELY, "mount", "-t", "tmpfs", "tmpfs", "/mnt"]
    if not shutil.which("unshare"):
        return None
    if subprocess.run(trial, capture_output=True, timeout=60, check=False).returncode != 0:
        return None
    return [*_PRIVATELY, str(LAUNCHER), "run", "-np", str(ranks)]


class SmallDisk:
    def __init__(self, job, folder):
        self._job = job
        self.folder = folder

    def on_rank_0(self, function):
        return self._job.run(lambda: function() if roundel.rank() == 0 else None)[0]

    def leave(self, free_bytes):
        """Fills the disk, or empties it again, until that much is free."""
        filler = self.folder / "filler"

        def fill():
            filler.write_bytes(b"")
            filler.write_bytes(bytes(shutil.disk_usage(filler).free - free_bytes))

        self.on_rank_0(fill)

    def files(self, pattern):
        folder = self.folder
        return self.on_rank_0(
            lambda: {
                each.name: each.read_bytes() for each in folder.glob(pattern) if each.is_file()
            }
        )


@contextlib.contextmanager
def small_disk(job, folder):
    """8 MiB at `folder`, for a job that has a `private_starter`."""
    if private_starter(1) is None:
        pytest.skip("no right to mount a file system in a private namespace")
    disk = SmallDisk(job, folder)
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", str(folder)]
    disk.on_rank_0(lambda: subprocess.check_call(mount))
    yield disk
    disk.on_rank_0(lambda: subprocess.check_call(["umount", "--lazy", str(folder)]))
