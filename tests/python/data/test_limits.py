import gzip
import resource

import pytest

from tests.python.data.support import read_yaml, refusal, run, write_table


def address_space(megabytes):
    return lambda: resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20, megabytes << 20))


def test_threads_that_cannot_start_are_named(tmp_path):
    table = write_table(tmp_path / "t.csv", {"x": range(10), "y": [0, 1] * 5})
    words = ["csv", "--train", table, "--label=y", "--output", tmp_path / "out"]
    message = run(*words, "--threads=1024", status=1, preexec_fn=address_space(500))
    assert "cannot start a thread" in message
    assert "lower --threads" in message


@pytest.mark.parametrize("start", ["", 'x,y\n1,0\n2,1\n"'])
def test_a_huge_line_is_refused_in_bounded_memory(tmp_path, start):
    file = tmp_path / "t.csv.gz"
    file.write_bytes(gzip.compress(start.encode()) + gzip.compress(b"a" * (1 << 24)) * 128)
    words = ["csv", "--train", file, "--label=y", "--output", tmp_path / "out", "--threads=1"]
    assert "limit" in run(*words, status=2, preexec_fn=address_space(1000))


@pytest.mark.long
def test_the_spec_of_the_widest_table_can_be_read(tmp_path):
    columns = {f"q{i}_".ljust(300, "x"): range(4) for i in range(9999)}
    table = write_table(tmp_path / "t.csv", columns | {"y": [0, 1] * 2})
    run("csv", "--train", table, "--label=y", "--output", tmp_path / "data")
    run("transcribe", "--src_dataset_path", tmp_path / "data", "--dst_dataset_path", tmp_path / "o")
    assert read_yaml(tmp_path / "o/train/length.json") == 1
    wider = write_table(table, columns | {"z": range(4), "y": [0, 1] * 2})
    assert "limit of 10000" in refusal("csv", "--train", wider, "--label=y", "--output", tmp_path)
