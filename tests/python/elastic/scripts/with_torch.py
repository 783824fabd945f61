"""Trains with dropout, Adam, a scheduler and an ElasticSampler. The argument names the ordeal."""

import hashlib
import sys
import time
from pathlib import Path

import horovod.torch as hvd
import pytest
import torch
from events import RESTART, die_after_commit, tell
from torch import nn

SAMPLES, BATCH = 47, 4


def make_state():
    torch.manual_seed(hvd.rank())
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    adam = torch.optim.Adam(model.parameters(), 0.01)
    optimizer = hvd.DistributedOptimizer(
        adam, model.named_parameters(), sharded="sharded" in sys.argv
    )
    return hvd.elastic.TorchState(
        model,
        optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999),
        sampler=hvd.elastic.ElasticSampler(range(SAMPLES), seed=3),
        validation=hvd.elastic.ElasticSampler(range(4)),
        epoch=0,
        step=0,
        seen=[],
    )


def train(state, epochs, before_commit=lambda step: None):
    state.sync()
    tell("start", step=state.step)
    loader = torch.utils.data.DataLoader(range(SAMPLES), BATCH, sampler=state.sampler)
    for epoch in range(state.epoch, epochs):
        state.epoch = epoch
        state.sampler.set_epoch(epoch)
        for number, indices in enumerate(loader):
            inputs = (indices[:, None] * torch.arange(1, 4)).sin()
            state.optimizer.zero_grad()
            (state.model(inputs) - inputs[:, :1].cos()).square().mean().backward()
            state.optimizer.step()
            state.scheduler.step()
            state.sampler.record_batch(number, BATCH)
            state.seen += [(state.epoch, index) for index in hvd.allgather(indices).tolist()]
            list(state.validation)
            state.step += 1
            before_commit(state.step)
            state.commit()
    weights = b"".join(each.detach().numpy().tobytes() for each in state.model.parameters())
    tell("result", weights=hashlib.sha256(weights).hexdigest(), seen=state.seen)


def resume():
    """Dies within the first epoch, and then with that epoch's last batch committed."""
    if RESTART == 0:
        train(make_state(), 2)
    last = {0: 2, 1: 6}.get(RESTART)
    hvd.elastic.run(train)(make_state(), 2, lambda n: n - 1 == last and die_after_commit(last))


def resize():
    """Waits within the first epoch for the launcher to find other hosts."""
    state = make_state()

    def pause(step):
        while RESTART == 0 and step == 3:
            tell("pause")
            time.sleep(0.1)
            if hvd.allreduce(torch.tensor(float(Path("go").exists()))) == 1:
                return

    def set_rate():
        state.optimizer.param_groups[0]["lr"] = 0.01 * hvd.size()

    state.register_reset_callbacks([set_rate])
    hvd.elastic.run(train)(state, 2, pause)
    tell("rate", rate=state.optimizer.param_groups[0]["lr"])


def fixture():
    """Expects to find the commit of one step, with a gradient of 3 and a batch of 2."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    sampler = hvd.elastic.ElasticSampler(range(5))

    @hvd.elastic.run
    def report(state):
        momentum = optimizer.state[model.weight]["momentum_buffer"].item()
        tell(
            "result", weight=model.weight.item(), momentum=momentum, processed=sampler.processed_num
        )

    report(hvd.elastic.TorchState(model, optimizer, sampler=sampler))


def incomplete():
    """Commits where a restart would lose gradients, and where it would repeat samples."""
    model = nn.Linear(1, 1)
    sgd = torch.optim.SGD(model.parameters(), 0.5)
    optimizer = hvd.DistributedOptimizer(sgd, backward_passes_per_step=2)

    @hvd.elastic.run
    def commit(state):
        for finish in (optimizer.step, optimizer.zero_grad, model.zero_grad):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            with pytest.raises(ValueError, match="between the backward passes of one update"):
                state.commit()
            finish()
            state.commit()

        for number, _ in enumerate(state.sampler):
            state.commit()
            state.sampler.record_batch(number, 1)
        state.sampler.set_epoch(1)
        samples = iter(state.sampler)
        next(samples)
        state.commit()
        next(samples)
        with pytest.raises(ValueError, match="call its record_batch"):
            state.commit()
        tell("result")

    commit(hvd.elastic.TorchState(model, optimizer, sampler=hvd.elastic.ElasticSampler(range(8))))


hvd.init()
{"resume": resume, "resize": resize, "fixture": fixture, "incomplete": incomplete}[sys.argv[1]]()
