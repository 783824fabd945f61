"""`hvd.elastic` within one run. Restarts are tested in ../elastic."""

import copy
import random

import pytest
import torch
from torch import nn

import roundel.torch as hvd


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_state_is_synced_and_restored_in_place(job):
    def check():
        torch.manual_seed(hvd.rank())
        model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2))
        model.to(memory_format=torch.channels_last)
        model.register_buffer("narrow", torch.randn(3, 2).bfloat16().T)
        model.register_buffer("empty", torch.zeros(0, 2))
        optimizer = torch.optim.Adam(model.parameters(), 0.1 * (1 + hvd.rank()))

        def step():
            model(torch.randn(2, 2, 3, 3)).square().sum().backward()
            optimizer.step()

        def contents():
            return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

        if hvd.rank() == 0:
            step()  # The other rank's optimizer has no state yet.
        expected = hvd.broadcast_object(contents())
        state = hvd.elastic.TorchState(model, optimizer, losses=[hvd.rank()])
        state.sync()
        assert_same(contents(), expected)
        assert (optimizer.param_groups[0]["lr"], state.losses) == (0.1, [0])

        step()
        state.commit()
        expected = contents()
        for _ in range(2):
            step()
            state.losses.append(1)
            state.restore()
            assert_same(contents(), expected)
            assert state.losses == [0]
        assert state.model is model
        assert optimizer.state[model[0].weight]["exp_avg"].stride() == model[0].weight.stride()

    job.run(check)


def test_a_handler_of_the_scripts_own(job):
    def check():
        from horovod.torch.elastic import state as states

        class Handler(states.StateHandler):
            def save(self):
                self.kept = set(self.value)

            def restore(self):
                self.value.intersection_update(self.kept)

        usual = states.get_handler_registry()
        states.set_handler_registry([*usual, (set, Handler)])
        try:
            state = hvd.elastic.TorchState(seen={1})
        finally:
            states.set_handler_registry(usual)
        state.seen = seen = {2}
        seen.add(3)
        state.restore()
        return state.seen is seen, seen

    assert job.run(check) == [(True, {2})] * 2


@pytest.mark.parametrize(("samples", "processed"), [(11, 0), (11, 4), (11, 10), (11, 12), (0, 0)])
def test_the_sampler_deals_what_is_left(job, samples, processed):
    def deal():
        sampler = hvd.elastic.ElasticSampler(range(samples), seed=5)
        sampler.set_epoch(2)
        sampler.record_batch(0, processed // 2)
        assert sampler.state_dict() == {"epoch": 2, "processed_num": processed}
        sampler.load_state_dict(sampler.state_dict())
        assert len(sampler) == len(list(sampler))
        return list(sampler)

    order = list(range(samples))
    random.Random(7).shuffle(order)
    left = order[processed:]
    left += order[: len(left) % 2]
    assert job.run(deal) == [left[0::2], left[1::2]]


@pytest.mark.parametrize("samples", [1, 8, 9, 11])
def test_an_epoch_without_set_epoch_is_refused(job, samples):
    def check():
        sampler = hvd.elastic.ElasticSampler(range(samples))
        for number, _ in enumerate(torch.utils.data.DataLoader(range(samples), 2, sampler=sampler)):
            sampler.record_batch(number, 2)
        with pytest.raises(ValueError, match="call its set_epoch between epochs"):
            sampler.record_batch(0, 2)
        sampler.set_epoch(1)
        sampler.record_batch(0, 2)
        return sampler.processed_num

    assert job.run(check) == [4, 4]
