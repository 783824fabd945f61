"""`shard` of loaders, samplers and datasets, on ranks whose generators differ."""

import random

import pytest
import torch
from torch.utils import data

import roundel
import roundel.torch as hvd

SAMPLES = 101


class Stream(data.IterableDataset):
    """It shuffles alike in all of a loader's workers, and then gives each its part."""

    def __iter__(self):
        worker = data.get_worker_info()
        if worker is None:
            return iter(torch.randperm(SAMPLES).tolist())
        order = random.Random(worker.seed - worker.id).sample(range(SAMPLES), SAMPLES)
        own = order[worker.id :: worker.num_workers]
        return iter(random.sample(own, len(own)))


class Buckets(data.Sampler):
    def __init__(self):
        pass

    def __len__(self):
        return 11

    def __iter__(self):
        return (each.tolist() for each in torch.randperm(SAMPLES).split(10))


def loader(dataset=range(SAMPLES), **options):
    return data.DataLoader(dataset, **{"batch_size": 10, **options})


def shuffled_subset():
    return data.random_split(range(SAMPLES), [SAMPLES])[0]


LOADERS = {
    "shuffle": lambda: hvd.shard(loader(shuffle=True)),
    "workers": lambda: hvd.shard(loader(shuffle=True, num_workers=2, persistent_workers=True)),
    "no batches": lambda: hvd.shard(loader(shuffle=True, batch_size=None)),
    "subset": lambda: hvd.shard(loader(shuffled_subset(), shuffle=True)),
    "batch sampler": lambda: hvd.shard(loader(batch_size=1, batch_sampler=Buckets())),
    "sampler alone": lambda: loader(sampler=hvd.shard(data.SubsetRandomSampler(range(SAMPLES)))),
    "dataset alone": lambda: loader(hvd.shard(shuffled_subset()), shuffle=True),
    "stream": lambda: hvd.shard(loader(Stream())),
    "stream in workers": lambda: hvd.shard(loader(Stream(), num_workers=2)),
    "stream alone": lambda: loader(hvd.shard(Stream())),
    "stream alone in workers": lambda: loader(hvd.shard(Stream()), num_workers=2),
    "stream alone in lasting workers": lambda: loader(
        hvd.shard(Stream()), num_workers=2, persistent_workers=True
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_that_shuffles_gives_every_sample_once_in_each_epoch(job, name):
    def body():
        torch.manual_seed(hvd.rank())
        own = LOADERS[name]()
        assert isinstance(own, data.DataLoader)
        epochs = []
        for _ in range(3):
            if hvd.rank() == 0:
                next(iter(own))
            batches = [torch.as_tensor(each).reshape(-1) for each in own]
            assert name.startswith("stream") or len(batches) == len(own)
            epochs.append(torch.cat(batches).tolist())
        return epochs

    epochs = list(zip(*job.run(body), strict=True))
    assert [sorted(first + second) for first, second in epochs] == [list(range(SAMPLES))] * 3
    assert len({tuple(first) for first, _ in epochs}) == 3


@pytest.mark.parametrize("workers", [0, 1])
def test_new_loaders_of_one_stream_give_new_orders_and_in_the_end_new_first_batches(job, workers):
    def body():
        own = hvd.shard(Stream())
        epochs = [torch.cat(list(loader(own, num_workers=workers))).tolist() for _ in range(2)]
        return epochs + [next(iter(loader(own, num_workers=workers))).tolist() for _ in range(11)]

    first, second = job.run(body)
    assert all(not {*ours} & {*theirs} for ours, theirs in zip(first, second, strict=True))
    assert first[0] != first[1]
    assert len({tuple(each) for each in first[-3:]}) == 3


def test_a_loader_in_order_gives_every_second_batch_and_loads_no_other(job):
    class Counting(data.Dataset):
        loaded = 0

        def __len__(self):
            return 7

        def __getitem__(self, index):
            self.loaded += 1
            return index

    def body():
        dataset = Counting()
        return [each.tolist() for each in hvd.shard(loader(dataset, batch_size=2))], dataset.loaded

    assert job.run(body) == [([[0, 1], [4, 5]], 4), ([[2, 3], [6]], 3)]


def test_weighted_draws_are_dealt_as_one_process_would_make_them(job):
    def body():
        torch.manual_seed(hvd.rank())
        sampler = data.WeightedRandomSampler(torch.arange(1.0, SAMPLES + 1), 41, replacement=False)
        return torch.cat(list(hvd.shard(loader(sampler=sampler)))).tolist()

    first, second = job.run(body)
    assert (len(first), len(second), len({*first, *second})) == (21, 20, 41)


def test_splits_that_differ_by_rank_are_refused(job):
    def body():
        torch.manual_seed(hvd.rank())
        train, _ = data.random_split(range(SAMPLES), [80, 21])
        sampler = data.DistributedSampler(range(SAMPLES), 2, hvd.rank())
        for dataset, message in [
            (train, "differ in the samples"),
            (loader(train, shuffle=True), "differ in the samples"),
            (loader(sampler=data.SubsetRandomSampler(train.indices)), "differ in the indices"),
            (loader(sampler=sampler), "DistributedSampler gives each rank its part already"),
            (loader(Stream(), num_workers=hvd.rank()), "with 1 workers"),
        ]:
            with pytest.raises(roundel.MismatchError, match=message):
                hvd.shard(dataset)

    job.run(body)


def test_tensors_of_every_kind(job):
    def body():
        whole = torch.arange(10.0).reshape(5, 2)
        columns = whole.bfloat16(), whole.to_sparse(), whole.clone().requires_grad_()
        for own in hvd.shard(columns):
            assert own.to_dense().tolist() == whole[hvd.rank() :: 2].tolist()
        order = torch.randperm(50, generator=torch.Generator().manual_seed(hvd.rank()))
        return [(int(x), int(y)) for x, y in hvd.shard(data.TensorDataset(order * 2.0, order))]

    first, second = job.run(body)
    assert sorted(first + second) == [(2 * each, each) for each in range(50)]
