"""`import horovod` and `horovod.run`. Each adapter's tests cover its own names."""

import os
import sys

import pytest

import roundel
from harness import launch


def test_the_launcher_puts_the_aliases_before_a_real_horovod(tmp_path):
    (tmp_path / "horovod.py").write_text("raise SystemExit('the real one')")
    script = """
import horovod, roundel
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from horovod.common.util import num_rank_is_power_2, split_list
from horovod.runner import run
assert split_list([1, 2, 3, 4, 5], 3) == [[1, 2], [3, 4], [5]]
assert [n for n in range(9) if num_rank_is_power_2(n)] == [1, 2, 4, 8]
assert run is horovod.run is horovod.runner.run is roundel.run
assert issubclass(roundel.PeerLostError, HorovodInternalError)
assert HostsUpdatedInterrupt(True).skip_sync
for name in ("spark", "ray", "mxnet", "errors"):
    try:
        __import__("horovod." + name)
    except ModuleNotFoundError as error:
        print(error)
"""
    path = os.pathsep.join([str(tmp_path), roundel.__path__[0] + "/.."])
    result = launch(1, sys.executable, "-c", script, env={"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
    endings = [line.split()[-1] for line in result.stdout.splitlines()]
    assert endings == ["Spark", "Ray", "MXNet", "'horovod.errors'"]


def test_run_returns_results_by_rank(capfd):
    def train(base, scale):
        roundel.init()
        return roundel.rank(), int(roundel.allreduce(base + roundel.rank(), op=roundel.Sum) * scale)

    with pytest.warns(DeprecationWarning, match="np is deprecated"):
        results = roundel.run(train, [10], {"scale": 2}, np=2, hosts="localhost:2", use_gloo=True)
    assert results == [(0, 42), (1, 42)]
    assert "ignoring use_gloo" in capfd.readouterr().err


def test_run_raises_with_the_cause_and_not_its_consequences():
    def train():
        roundel.init()
        if roundel.rank() == 1:
            raise KeyError("the cause")
        roundel.barrier()

    with pytest.raises(RuntimeError, match=r"(?s)rank 1 failed.*KeyError: 'the cause'"):
        roundel.run(train, num_proc=2)


def test_run_notices_a_rank_that_leaves_without_a_result():
    with pytest.raises(RuntimeError, match=r"no result from ranks \[0\]"):
        roundel.run(lambda: os._exit(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_proc": 0}, "at least 1"),
        ({"use_gloo": True, "use_mpi": True}, "exclude each other"),
        ({"hosts": "localhost:1", "hostfile": "hosts"}, "exclude each other"),
        ({"hosts": "localhost:x"}, "name:slots"),
        ({"hosts": "localhost:1", "num_proc": 2}, "too few"),
        ({"hostfile": "no-such-file"}, "cannot read 'no-such-file'"),
        ({"num_proc": 2, "min_num_proc": 3}, "--min-np 3 is above -np 2"),
    ],
)
def test_run_refuses_what_it_cannot_do(arguments, message):
    with pytest.raises(ValueError, match=message):
        roundel.run(print, **arguments)
