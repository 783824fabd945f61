"""Complex parameters train, and those that FSDP has sharded are refused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Adam

import roundel.torch as hvd
from tests.python.torch.support import (
    RANKS,
    assert_trains_like_one_process,
    batch,
    network,
    noise,
    on_ranks,
    take_steps,
)


@pytest.fixture(params=["one_host", "two_hosts"])
def job(request):
    return request.getfixturevalue(request.param)


def complex_noise(*shape, seed):
    return torch.view_as_complex(noise(*shape, 2, seed=seed))


@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 1e-10), ({"compression": hvd.Compression.fp16}, 1e-2)]
)
@on_ranks
def test_complex_parameters_beside_real_ones(options, tolerance):
    def loss(model, step, ranks):
        outputs = model[0](batch(step, ranks)) * model[2][0]
        return (model[1](outputs) + model[2][1].T[0]).abs().square().mean()

    def train(ranks, wrap):
        seed = 0 if ranks == RANKS else hvd.rank()
        extras = nn.ParameterList([complex_noise(4, seed=seed), complex_noise(2, 3, seed=seed)])
        model = nn.ModuleList([network(seed), nn.Linear(4, 2, dtype=torch.complex128), extras])
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = wrap(Adam(model.parameters(), 0.1), model, **options)
        take_steps(model, optimizer, ranks, range(2), loss)
        hvd.broadcast_optimizer_state(optimizer, 1)
        return take_steps(model, optimizer, ranks, range(2, 4), loss)

    assert_trains_like_one_process(train, tolerance)


@on_ranks
def test_complex_gradients_that_are_sparse_or_lazily_conjugated():
    def train(ranks, wrap):
        model = nn.ParameterList([complex_noise(3, 4, seed=seed) for seed in range(2)])
        optimizer = wrap(SGD(model.parameters(), 0.1), model)
        gradient = sum(complex_noise(3, 4, seed=5 + rank) for rank in ranks) / len(ranks)
        model[0].grad = gradient.to_sparse(1)
        model[1].grad = gradient.conj_physical().conj() if ranks == (1,) else gradient
        optimizer.step()
        return model

    assert_trains_like_one_process(train)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this PyTorch has no FSDP for CPUs")
@pytest.mark.parametrize("job", ["one_host"], indirect=True)
@pytest.mark.parametrize("kind", ["fully_shard", "flat", "original parameters"])
@on_ranks
def test_an_fsdp_model_is_refused(kind):
    from torch.distributed import fsdp

    dist.init_process_group("roundel")
    if kind == "fully_shard":
        model = fsdp.fully_shard(network(), mesh=dist.init_device_mesh("cpu", (2,)))
    else:
        model = fsdp.FullyShardedDataParallel(
            network(), device_id=torch.device("cpu"), use_orig_params=kind != "flat"
        )
    optimizer = SGD(model.parameters(), 0.1)
    for op in (hvd.Average, hvd.Adasum):
        with pytest.raises(ValueError, match=r"FSDP.*without DistributedOptimizer"):
            hvd.DistributedOptimizer(optimizer, op=op)
    with pytest.raises(ValueError, match=r"FSDP.*before you shard it"):
        hvd.broadcast_parameters(list(model.parameters()), 0)
    with pytest.raises(ValueError, match=r"FSDP.*torch\.distributed\.checkpoint"):
        hvd.broadcast_optimizer_state(optimizer, 0)
    dist.destroy_process_group()
