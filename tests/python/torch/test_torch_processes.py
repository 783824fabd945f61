"""Whole scripts, for what needs a job of its own."""

import sys

from harness import launch

LOADERS = """
import torch
import roundel.torch as hvd

hvd.init()


class Ranks(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.tensor([hvd.rank(), hvd.size(), hvd.local_rank()])


if __name__ == "__main__":
    for method in ("fork", "spawn", "fork"):
        loader = torch.utils.data.DataLoader(
            Ranks(), batch_size=None, num_workers=1, multiprocessing_context=method
        )
        for answer in loader:
            assert answer.tolist() == [hvd.rank(), 2, hvd.rank()]
            assert hvd.allreduce(answer, op=hvd.Sum).tolist() == [1, 4, 1]
        assert hvd.allgather_object(method) == [method, method]
    print("finished")
"""

LIFE_CYCLE = """
import pytest
import torch
from torch.nn.utils import clip_grad_norm_
import horovod.torch as hvd
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.compression import Compression
from horovod.torch.mpi_ops import Average, allreduce_async_, is_homogeneous, poll, size

assert (hvd.HorovodInternalError, hvd.Compression) == (HorovodInternalError, Compression)

with pytest.raises(hvd.HorovodInternalError):
    hvd.allreduce(torch.ones(1))
with pytest.raises(ValueError, match="not been initialized"):
    hvd.rank()

hvd.init()
# The function was imported before Roundel, and has a left-over micro-batch to clip.
clipped = torch.zeros(1, requires_grad=True)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD([clipped], 1.0), backward_passes_per_step=2)
(clipped * (-2, 8)[hvd.rank()]).backward()
assert clip_grad_norm_(clipped, 1.0) == 3
optimizer.step()
assert clipped.item() == pytest.approx(-1)

weight = torch.zeros(1, requires_grad=True)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1.0))
for step in (1, 2):
    optimizer.zero_grad()
    (weight * hvd.rank()).backward()
    optimizer.step()
    assert weight.item() == -0.5 * step
    hvd.shutdown()
    hvd.init()

if hvd.rank() == 0:
    # The other rank has left, which is no obstacle to taking a gradient.
    optimizer.zero_grad()
    (3 * weight).backward()
    assert weight.grad.item() == clip_grad_norm_(weight, 5.0) == 3
    with pytest.raises(hvd.HorovodInternalError, match="rank 1"):
        optimizer.step()
print("finished")
"""


def run_on_two_ranks(source, folder):
    (folder / "script.py").write_text(source)
    result = launch(2, sys.executable, folder / "script.py", timeout=240)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("finished") == 2


def test_data_loader_workers_know_the_rank_and_leave_the_job_alone(tmp_path):
    run_on_two_ranks(LOADERS, tmp_path)


def test_before_init_after_a_second_init_and_after_a_peer_has_left(tmp_path):
    run_on_two_ranks(LIFE_CYCLE, tmp_path)
