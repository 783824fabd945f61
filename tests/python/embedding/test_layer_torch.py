import copy
import functools
from importlib.metadata import version

import numpy as np
import pytest

import roundel
from tests.python.embedding import kit


def on_ranks(test):
    """Makes a test of a function that takes `torch` and the embedding module, on three ranks."""

    def on_rank():
        from tests.python.embedding.with_torch import dmp, torch

        test(torch, dmp)

    def run(torch_job):
        torch_job.run(on_rank)

    return run


@on_ranks
def test_adam_with_torchs_own_layers_equals_the_unsharded_model(torch, dmp):
    nn = torch.nn

    def tables(device):
        return [
            nn.Embedding(30, 4, device=device),
            nn.EmbeddingBag(9, 4, mode="mean", device=device),
            nn.EmbeddingBag(3, 4, mode="sum", device=device),
            nn.Embedding(8, 4, device=device).requires_grad_(False),
        ]

    torch.manual_seed(0)
    whole, top = nn.ModuleList(tables("cpu")), nn.Linear(16, 1)
    batches = [[torch.randint(3, (6, *shape)) for shape in ((), (3,), (2,), ())] for _ in range(6)]
    # Two layers, which the second micro-batch runs again before any backward pass.
    first = dmp.DistributedEmbedding(tables("meta")[:2], row_slice_threshold=100)
    second = dmp.DistributedEmbedding(tables("meta")[2:], data_parallel_threshold=12)
    first.set_weights([each.weight.detach() for each in whole[:2]])
    second.set_weights([each.weight.detach() for each in whole[2:]])
    model = nn.ModuleList(
        [first, second, copy.deepcopy(top) if roundel.rank() == 1 else nn.Linear(16, 1)]
    )
    dmp.broadcast_variables(model.state_dict(), root_rank=1)
    model = copy.deepcopy(model)

    def sharded(ids):
        own = [each[kit.own_samples()] for each in ids]
        outputs = model[0](own[:2]) + model[1](own[2:])
        return model[2](torch.cat([each.relu_() for each in outputs], 1))

    def unsharded(ids):
        return top(torch.cat([table(ids[i]).relu() for i, table in enumerate(whole)], 1))

    distributed = dmp.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), 0.1), model.named_parameters()
    )
    plain = torch.optim.Adam([*whole.parameters(), *top.parameters()], 0.1)
    for forward, optimizer in ((sharded, distributed), (unsharded, plain)):
        for pair in zip(batches[::2], batches[1::2], strict=True):
            optimizer.zero_grad()
            sum(forward(ids).square().mean() for ids in pair).backward()
            optimizer.step()
    got = [*model[0].get_weights(True), *model[1].get_weights(True), model[2].weight.detach()]
    kit.assert_close(got, [each.weight.detach() for each in (*whole, top)])


@pytest.mark.skipif(version("torch").startswith(("2.1.", "2.2.")), reason="no GradScaler for CPUs")
@on_ranks
def test_an_overflow_in_one_shard_makes_all_ranks_skip_the_step(torch, dmp):
    layer = dmp.DistributedEmbedding([dmp.Embedding(4, 2, sparse=True) for _ in range(3)])
    bias = torch.nn.Parameter(torch.zeros(()))
    optimizer = dmp.DistributedOptimizer(torch.optim.SGD([*layer.parameters(), bias], 1.0))
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    for factor, expected in ((torch.inf, (0, 2)), (1, (-1, 2))):
        optimizer.zero_grad()
        outputs = layer([torch.tensor([1])] * 3)
        scaler.scale(bias + outputs[0].sum() + factor * outputs[1].sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (bias.item(), scaler.get_scale()) == expected


@on_ranks
def test_a_clip_takes_in_the_shards_of_all_ranks(torch, dmp):
    nn = torch.nn
    torch.manual_seed(0)
    ids = torch.randint(5, (4, 2, 6))

    def train(clip, sharded, passes=1):
        torch.manual_seed(1)
        whole, top = nn.ModuleList(nn.Embedding(5, 2) for _ in range(2)), nn.Linear(4, 1)
        layer = dmp.DistributedEmbedding([dmp.Embedding(5, 2) for _ in whole])
        layer.set_weights([each.weight.detach() for each in whole])
        model = nn.ModuleList([layer if sharded else whole, top])
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        if sharded:
            optimizer = dmp.DistributedOptimizer(optimizer, backward_passes_per_step=passes)
        norms = []
        for batch in ids:
            optimizer.zero_grad()
            plain = [table(each) for table, each in zip(whole, batch, strict=True)]
            outputs = layer(list(batch[:, kit.own_samples()])) if sharded else plain
            (top(torch.cat(outputs, 1)) - 3).square().mean().backward()
            norms.append(clip(list(model.parameters())))
            optimizer.step()
        tables = layer.get_weights(True) if sharded else [each.weight.detach() for each in whole]
        return [*tables, top.weight.detach(), torch.stack(norms)]

    for kind, passes in [(2, 1), (2, 2), (1, 1), ("inf", 1)]:
        clip = functools.partial(nn.utils.clip_grad_norm_, max_norm=0.1, norm_type=kind)
        kit.assert_close(train(clip, True, passes), train(clip, False))

    def by_hand(parameters):
        gradients = [each.grad for each in parameters if each.grad is not None]
        norm = torch.cat([each.flatten() for each in gradients]).norm()
        for gradient in gradients:
            gradient.data.mul_(0.1 / norm)
        return norm

    with pytest.raises(roundel.MismatchError, match=r"clip_grad_norm_.*embedding shards"):
        train(by_hand, True)


@on_ranks
def test_a_compiled_model_trains_and_a_table_may_go_unused(torch, dmp):
    tables = [dmp.Embedding(4, 3, torch.nn.init.ones_) for _ in range(2)]
    layer = dmp.DistributedEmbedding(tables, input_table_map=[1])
    optimizer = dmp.DistributedOptimizer(torch.optim.SGD(layer.parameters(), 1.0))
    loss_of = torch.compile(lambda ids: 3 * layer([ids - 1])[0].sum(), backend="eager")
    loss_of(torch.tensor([roundel.rank() + 1])).backward()
    optimizer.step()
    assert [each[:, 0].tolist() for each in layer.get_weights(True)] == [[1] * 4, [0, 0, 0, 1]]


@on_ranks
def test_offloaded_tables_stay_on_the_host(torch, dmp):
    def devices(layer):
        return [each.device.type for each in layer.parameters() if each.numel()]

    tables = [dmp.Embedding(rows, 2) for rows in (4, 4, 4, 50, 50, 50)]
    made_there = dmp.DistributedEmbedding(tables, gpu_embedding_size=10, device="meta")
    moved = dmp.DistributedEmbedding(tables, gpu_embedding_size=10).to("meta")
    assert devices(made_there) == devices(moved) == ["meta", "cpu"]


@on_ranks
def test_initializers_fill_slices_differently(torch, dmp):
    torch.manual_seed(0)
    tables = [
        dmp.Embedding(900, 4, lambda values: values.normal_(3, 0.5)),
        torch.nn.Embedding(900, 4, device="meta"),
    ]
    own, normal = dmp.DistributedEmbedding(tables, row_slice_threshold=1).get_weights(True)
    assert len(np.unique(own)) > 3500
    moments = [own.mean(), own.std(), normal.mean(), normal.std()]
    assert moments == pytest.approx([3, 0.5, 0, 1], abs=0.06)


@on_ranks
def test_a_state_dict_loads_only_on_its_own_rank(torch, dmp):
    def build():
        tables = dmp.DistributedEmbedding([dmp.Embedding(9, 2)], row_slice_threshold=1)
        return torch.nn.ModuleList([tables, dmp.IntegerLookup(5)])

    saved, loaded = build(), build()
    saved[1](torch.tensor([8, 6]))
    states = roundel.allgather_object(saved.state_dict())
    with pytest.raises(RuntimeError, match="Missing key"):
        loaded.load_state_dict(states[roundel.rank() - 1])
    loaded.load_state_dict(states[roundel.rank()])
    kit.assert_close(loaded[0].get_weights(), saved[0].get_weights())
    assert loaded[1](torch.tensor([6, 1])).tolist() == [2, 3]


@on_ranks
def test_the_plain_layer_pools_every_form_of_ids(torch, dmp):
    from tests.python.embedding.with_torch import convert

    ids, _ = kit.batch_of(kit.ANY_SHAPE, 0)
    for each, samples in zip(kit.ANY_SHAPE, ids, strict=True):
        rows, width, combiner = kit.TABLES[each.table]
        layer = dmp.Embedding(rows, width, combiner=combiner)
        outputs = [layer(convert(each, samples))]
        if each.form == "ragged":
            layout = {"layout": torch.jagged} if hasattr(torch, "jagged") else {}
            nested = torch.nested.nested_tensor(list(map(torch.tensor, samples)), **layout)
            outputs.append(dmp.embedding_lookup(layer.weight, nested, combiner))
        expected = kit.weights_on_rows(each, samples) @ layer.weight.detach().numpy()
        kit.assert_close([output.detach() for output in outputs], [expected] * len(outputs))


@on_ranks
def test_what_sharding_would_change_is_refused(torch, dmp):
    nn = torch.nn
    for table, message in [
        (nn.Embedding(4, 2), 'make it with device="meta"'),
        (nn.Embedding(4, 2, padding_idx=0, device="meta"), "sets padding_idx"),
        (nn.Embedding(4, 2, dtype=torch.float64, device="meta"), "not float32"),
        (nn.EmbeddingBag(4, 2, mode="max", device="meta"), 'the mode "max"'),
        (nn.Linear(4, 2), "not a Linear"),
    ]:
        with pytest.raises(roundel.UsageError, match=message):
            dmp.DistributedEmbedding([table])
    layer = dmp.DistributedEmbedding([dmp.Embedding(4, 3, combiner="sum")])
    for ids, message in [
        (torch.ones(2, 2), "expected integers"),
        ((torch.tensor([1, 2]), torch.tensor([0, 3])), "offsets of input 0 must rise"),
    ]:
        with pytest.raises(roundel.UsageError, match=message):
            layer([ids])
    with pytest.raises(roundel.UsageError, match="op=Average"):
        dmp.DistributedOptimizer(torch.optim.SGD(layer.parameters(), 1.0), op=roundel.Sum)
    lars = type("LARS", (torch.optim.SGD,), {})
    cut = dmp.DistributedEmbedding([dmp.Embedding(6, 2)], row_slice_threshold=1)
    with pytest.raises(roundel.UsageError, match="LARS works on whole tables"):
        dmp.DistributedOptimizer(lars(cut.parameters(), 1.0))


@on_ranks
def test_what_would_mix_shards_of_equal_shape_is_refused(torch, dmp):
    import roundel.torch as hvd
    from roundel.torch.elastic import TorchState

    layer = dmp.DistributedEmbedding([dmp.Embedding(6, 2)], row_slice_threshold=1)
    before = layer.get_weights(all_ranks=True)
    for op in (hvd.Average, hvd.Adasum):
        with pytest.raises(roundel.UsageError, match="average different ranks' embedding shards"):
            hvd.DistributedOptimizer(torch.optim.SGD(layer.parameters(), 1.0), op=op)
    dense = hvd.DistributedOptimizer(torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0))
    with pytest.raises(roundel.UsageError, match="average different ranks' embedding shards"):
        dense.add_param_group({"params": layer.parameters()})
    with pytest.raises(roundel.UsageError, match="overwrite each rank's embedding shards"):
        hvd.broadcast_parameters(layer.state_dict(), root_rank=0)
    # Also where a rank has no state yet, or it would wait for a root that has.
    optimizer = dmp.DistributedOptimizer(torch.optim.Adam(layer.parameters()))
    with pytest.raises(roundel.UsageError, match="overwrite the state of each rank's"):
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    with pytest.raises(roundel.UsageError, match="cannot hold sharded"):
        TorchState(layer)
    np.testing.assert_array_equal(layer.get_weights(all_ranks=True), before)


@on_ranks
def test_distributed_data_parallel_serves_the_dense_part_and_is_refused_around_shards(torch, dmp):
    nn, dist = torch.nn, torch.distributed
    dist.init_process_group("roundel")
    torch.manual_seed(0)
    whole, top = [nn.Embedding(5, 2) for _ in range(3)], nn.Linear(6, 1)
    ids = torch.randint(5, (3, 6))
    tables = [dmp.Embedding(5, 2) for _ in whole]
    layer = dmp.DistributedEmbedding(tables)
    layer.set_weights([each.weight.detach() for each in whole])
    dense = nn.parallel.DistributedDataParallel(copy.deepcopy(top))
    own = list(ids[:, kit.own_samples()])

    def step(looked_up, model, *modules):
        model(torch.cat(looked_up, 1)).square().mean().backward()
        torch.optim.SGD(nn.ModuleList([model, *modules]).parameters(), 0.1).step()

    step(layer(own), dense, layer)
    step([table(each) for table, each in zip(whole, ids, strict=True)], top, *whole)
    kit.assert_close(layer.get_weights(all_ranks=True), [each.weight.detach() for each in whole])
    torch.testing.assert_close(dense.module.weight, top.weight)

    # Slices of equal shape, with which DistributedDataParallel itself finds no fault.
    sliced = dmp.DistributedEmbedding([dmp.Embedding(6, 2)], row_slice_threshold=1)
    with pytest.raises(roundel.UsageError, match="would mix the ranks' shards"):
        nn.parallel.DistributedDataParallel(sliced)(own[:1])
    dist.destroy_process_group()
