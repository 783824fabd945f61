"""Hosts that differ, jobs that collide, disks that fill and ranks that die."""

import contextlib
import os
import re
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import roundel
from harness import Job
from small_disk import small_disk
from tests.python.recipes import kit

SAVED = kit.FIXTURES / "saved-1"


@pytest.fixture(scope="module")
def hosts(cluster):
    """These ranks never load a framework: each refusal comes before that."""
    with Job(4, starter=cluster.mpirun("openmpi", {"a": 2, "b": 2})) as job:
        yield job


@contextlib.contextmanager
def seen_by_b(cluster, folder, instead):
    cluster.run("b", "mount", "--bind", instead, folder)
    try:
        yield
    finally:
        cluster.run("b", "umount", folder)


@pytest.mark.parametrize("fault", ["cannot be read here", "are not the same here"])
def test_a_host_without_the_images_is_named(cluster, hosts, photos, tmp_path, fault):
    theirs = shutil.copytree(photos, tmp_path / "theirs")
    for each in (theirs / "red").iterdir():
        each.unlink() if "read" in fault else each.write_bytes(b"another")
    out = tmp_path / "out"
    with seen_by_b(cluster, photos, theirs):
        for command in (
            ("train", "--model-name", "MobileNet", "--dataset-dir", photos, "--output-dir", out),
            ("eval", "--model-dir", SAVED, "--dataset-dir", photos),
            ("benchmark", "--model-dir", SAVED, "--dataset-dir", photos),
            ("predict", "--model-dir", SAVED, "--input", photos, "--output", out),
        ):
            result = kit.on(hosts, *command)
            assert result.status == 2
            assert re.search(rf"on b: \d images of rank 0's \d+ {fault}: '\S+/red/", result.err)
        assert "9 images of rank 0's 27" in result.err
    assert not out.exists()


def test_hosts_with_different_models_are_refused(cluster, hosts, photos, tmp_path):
    ours, theirs = (shutil.copytree(SAVED, tmp_path / name) for name in ("ours", "theirs"))
    content = bytearray((theirs / "model.keras").read_bytes())
    content[len(content) // 2] ^= 1
    (theirs / "model.keras").write_bytes(content)
    with seen_by_b(cluster, ours, theirs):
        for command in (
            ("eval", "--dataset-dir", photos),
            ("predict", "--input", photos, "--output", tmp_path / "out.csv"),
        ):
            result = kit.on(hosts, *command, "--model-dir", ours)
            assert result.status == 2
            assert f"on a and b, have different copies of {ours}/model.keras" in result.err


def test_hosts_with_different_vocabularies_are_refused(cluster, hosts, bert, tmp_path):
    def fetch():
        from roundel.recipes.models import catalog, pretrained
        from roundel.recipes.ranks import SharedError

        try:
            return pretrained.fetch(catalog.find_source(str(bert)))
        except SharedError as error:
            return error.message

    theirs = shutil.copytree(bert, tmp_path / "theirs")
    with seen_by_b(cluster, bert, theirs):
        assert hosts.run(fetch) == [bert] * 4
        (theirs / "vocab.txt").write_text("\n".join(reversed(kit.VOCABULARY)))
        assert all("different settings or vocabularies" in each for each in hosts.run(fetch))


def test_a_rank_that_loses_its_images_later_ends_the_job(hosts, photos):
    def run_over():
        from roundel.recipes.data import feeds
        from roundel.recipes.ranks import SharedError

        files = sorted(photos.glob("*/*"))
        if roundel.rank() == 3:
            files = [each.with_name("gone.png") for each in files]
        try:
            feeds.run_over(feeds.ImageFeed(files, 8, False), lambda pixels, _: pixels, 3, "")
        except SharedError as error:
            return error.message

    (message,) = set(hosts.run(run_over))
    assert "rank 3 cannot read" in message
    assert "No such file or directory; rank 0 can" in message


def test_hosts_that_share_a_cache_download_once(hosts, bert, tmp_path):
    def download(cache):
        if not cache.exists():
            with cache.with_suffix(".log").open("a") as log:
                log.write(socket.gethostname())
            time.sleep(0.2)
            cache.touch()
        return bert

    def fetch():
        from roundel.recipes.models import catalog, pretrained
        from roundel.recipes.ranks import leader_first, once_per_host

        leader_first(lambda: download(tmp_path / "keras"))
        with mock.patch("huggingface_hub.snapshot_download") as hub:
            hub.side_effect = lambda *_, **__: download(tmp_path / "hub")
            pretrained.fetch(catalog.find_source("some/net"))
        return socket.gethostname(), once_per_host(roundel.rank, root_first=True)

    assert hosts.run(fetch) == [("a", 0), ("a", 0), ("b", 2), ("b", 2)]
    assert [(tmp_path / name).read_text() for name in ("keras.log", "hub.log")] == ["a", "a"]


@pytest.mark.parametrize("flag", ["-np", "--max-restarts"])
def test_ranks_of_mpirun_start_no_jobs_of_their_own(hosts, train, flag):
    result = kit.on(hosts, *train, flag, 2)
    assert result.status == 2
    assert f"a launcher has started 4 ranks, so leave out {flag}\n" in result.err


def test_distributed_takes_the_ranks_that_are_there(pair, train):
    assert kit.on(pair, *train, "--distributed").metrics["ranks"] == 2


def test_a_second_job_with_the_same_settings_is_refused(pair, single, train, tmp_path):
    def train_and_wait():
        """Holds its first step until the other job has had its answer."""
        from roundel.recipes.training.trainer import Trainer

        step = Trainer._step

        def waiting(*given):
            (tmp_path / "running").touch()
            while not (tmp_path / "answered").exists():
                time.sleep(0.01)
            return step(*given)

        with mock.patch.object(Trainer, "_step", waiting):
            return kit.here(*train)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(single.run, train_and_wait)
        try:
            while not (tmp_path / "running").exists() and not first.done():
                time.sleep(0.01)
            second = kit.on(pair, *train)
        finally:
            (tmp_path / "answered").touch()
    assert (second.status, "another run with the same settings" in second.err) == (2, True)
    assert first.result()[0].saved.name == "1"


def test_a_full_disk_ends_all_ranks_and_spares_the_checkpoint(pair, train, tmp_path):
    flags = *train, "--epochs", 3, "--checkpoint-minutes", 0
    with small_disk(pair, tmp_path) as disk:
        pair.run(kit.interrupted, 4, *flags)
        before = disk.files("*/unfinished-*/*")
        disk.leave(0)
        result = kit.on(pair, *flags)
        assert result.status == 1
        assert re.fullmatch(
            r".*: cannot write \S+/state.npz: No space left on device\n", result.err
        )
        assert disk.files("*/unfinished-*/*") == before

        disk.leave(2 * len(before["state.npz"]) + 8192)  # For checkpoints, but not for the model.
        result = kit.on(pair, *flags)
        assert result.status == 1
        assert "Resuming after epoch 1 and 1 steps" in result.out
        assert "tiny-convnet: No space left on device; the same command goes on" in result.err
        assert disk.files("tiny-convnet/**/*") == {}

        disk.leave(2**22)
        result = kit.on(pair, *flags)
        assert "Resuming after epoch 3," in result.out
        assert "model.keras" in disk.files("tiny-convnet/1/*")


def test_a_restart_after_the_model_was_saved_trains_no_second_one(pair, train):
    def attempt(launch, count):
        variables = {"ROUNDEL_LAUNCH_ID": launch, "ROUNDEL_RESTART_COUNT": count}
        with mock.patch.dict(os.environ, variables):
            return kit.here(*train)

    attempts = [pair.run(attempt, *each)[0] for each in (("x", "0"), ("x", "1"), ("y", "1"))]
    assert [each.saved.name for each in attempts] == ["1", "1", "2"]
    assert "Epoch" not in attempts[1].out
