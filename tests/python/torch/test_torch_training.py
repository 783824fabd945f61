"""Two ranks must learn what one process learns from both of their batches."""

import warnings

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam, AdamW
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from tests.python.torch.support import (
    RANKS,
    assert_equal,
    assert_trains_like_one_process,
    batch,
    distribute,
    joined_loss,
    loss_of,
    needs_cpu_scaler,
    network,
    noise,
    on_ranks,
    take_steps,
)


@pytest.fixture(params=["one_host", "two_hosts"])
def job(request):
    """Between the two hosts, every gradient is a bucket."""
    return request.getfixturevalue(request.param)


class Halving:
    """A user's own compressor."""

    @staticmethod
    def compress(tensor):
        return tensor.flatten() / 2, tensor.shape

    @staticmethod
    def decompress(tensor, shape):
        return tensor.view(shape) * 2


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-10),
        ({"gradient_predivide_factor": 8.0}, 1e-10),
        ({"compression": Halving}, 1e-10),
        ({"compression": hvd.Compression.fp16}, 2e-4),
        ({"compression": hvd.Compression.bf16}, 2e-3),
    ],
)
@on_ranks
def test_options_keep_the_result(options, tolerance):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 0.1, momentum=0.9), model, **options)
        return take_steps(model, optimizer, ranks)

    assert_trains_like_one_process(train, tolerance)


@on_ranks
def test_compression_rounds_the_gradients():
    model = network()
    optimizer = distribute(SGD(model.parameters(), 0.1), model, compression=hvd.Compression.bf16)
    take_steps(model, optimizer, [hvd.rank()], range(1))
    assert_equal(model[0].weight.grad, model[0].weight.grad.bfloat16().double())


@on_ranks
def test_bfloat16_parameters():
    def train(ranks, wrap):
        model = network(dtype=torch.bfloat16)
        return take_steps(model, wrap(SGD(model.parameters(), 0.5), model), ranks)

    assert_trains_like_one_process(train, 1e-2)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clearer", ["model", "optimizer"])
@on_ranks
def test_ways_to_clear_gradients(set_to_none, clearer):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(Adam(model.parameters(), 0.1), model)
        for step in range(3):
            (model if clearer == "model" else optimizer).zero_grad(set_to_none=set_to_none)
            loss_of(model, step, ranks).backward()
            optimizer.step()
        return model

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("unusual", [(0,), (1,), (0, 1)])
@on_ranks
def test_channels_last_and_transposed_parameters(unusual):
    def train(ranks, wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(16, 3)).double()
        if ranks != RANKS and hvd.rank() in unusual:
            model.to(memory_format=torch.channels_last)
            model[2].weight.data = model[2].weight.data.T.contiguous().T
        hvd.broadcast_parameters(model.state_dict(), 0)

        def loss(model, step, ranks):
            return model(batch(step, ranks, (3, 3, 3))).square().mean()

        return take_steps(model, wrap(SGD(model.parameters(), 0.1), model), ranks, loss=loss)

    assert_trains_like_one_process(train)


@on_ranks
def test_parameters_unused_on_one_rank_or_on_all():
    def loss(heads, step, ranks):
        # Head 1 is rank 1's, and at odd steps only. Nobody uses head 2.
        return sum(loss_of(heads[rank * (step % 2)], step, [rank]) for rank in ranks) / len(ranks)

    def train(ranks, wrap):
        heads = nn.ModuleList(network(seed) for seed in range(3))
        optimizer = wrap(AdamW(heads.parameters(), 0.1, weight_decay=0.5), heads)
        take_steps(heads, optimizer, ranks, loss=loss)
        assert_equal(heads[2].state_dict(), network(2).state_dict())
        return heads

    assert_trains_like_one_process(train)


@on_ranks
def test_a_rank_that_runs_no_backward_pass():
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 0.1), model)
        for step in range(4):
            optimizer.zero_grad()
            if step % 2 in ranks:
                (loss_of(model, step, [step % 2]) / len(ranks)).backward()
            optimizer.step()
        return model

    assert_trains_like_one_process(train)


@on_ranks
def test_ranks_whose_passes_reach_different_optimizers():
    def train(ranks, wrap):
        models = nn.ModuleList([network(0), network(1)])
        optimizers = [wrap(SGD(model.parameters(), 0.1), model) for model in models]
        for step in range(3):
            models.zero_grad()
            loss = sum(loss_of(models[rank], step, [rank]) for rank in ranks) / len(ranks)
            loss.backward()
            hvd.allreduce(loss.detach())
            for optimizer in optimizers:
                optimizer.step()
        return models

    assert_trains_like_one_process(train)


@on_ranks
def test_tied_weights():
    def train(ranks, wrap):
        torch.manual_seed(0 if ranks == RANKS else hvd.rank())
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
        model[2].weight = model[0].weight
        hvd.broadcast_parameters(model.state_dict(), 0)
        return take_steps(model, wrap(SGD(model.parameters(), 0.1), model), ranks)

    assert_trains_like_one_process(train)


@on_ranks
def test_gradients_that_share_memory():
    def train(ranks, wrap):
        model = nn.ParameterList([noise(4, seed=0), noise(4, seed=1)])
        optimizer = wrap(SGD(model.parameters(), 0.1), model)
        for step in range(2):
            gradient = batch(step, ranks).mean(0)
            model[0].grad, model[1].grad = gradient, gradient.view(4)
            optimizer.step()
        return model

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@on_ranks
def test_compiled_model(backend):
    def train(ranks, wrap):
        model = network()
        norm = nn.BatchNorm1d if ranks == RANKS else hvd.SyncBatchNorm
        model.insert(2, norm(5).double())
        compiled = model if ranks == RANKS else torch.compile(model, backend=backend)
        take_steps(compiled, wrap(SGD(compiled.parameters(), 0.1), compiled), ranks)
        return model

    assert_trains_like_one_process(train)


@on_ranks
def test_compiled_step_with_a_collective():
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 0.1), model)

        def step(inputs):
            optimizer.zero_grad()
            outputs = model(inputs)
            center = outputs.mean(0) if ranks == RANKS else hvd.allreduce(outputs.mean(0))
            spread = outputs.detach().view(-1, 2, 2).square().mean(0).T
            if ranks != RANKS:
                hvd.allreduce_(spread)
            (outputs / spread.sum() - 2 * center).square().mean().backward()
            optimizer.step()

        compiled = step if ranks == RANKS else torch.compile(step, backend="eager")
        for number in range(3):
            compiled(batch(number, ranks))
        return model

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks
def test_checkpointed_layers_are_one_pass(reentrant):
    def train(ranks, wrap):
        model = nn.Sequential(network(0), network(1))
        optimizer = wrap(SGD(model.parameters(), 0.1), model)
        for step in range(3):
            optimizer.zero_grad()
            values = batch(step, ranks).requires_grad_()
            for layer in (*model, model[0]):
                values = checkpoint(layer, values, use_reentrant=reentrant)
            values.square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
        return model

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("critic_passes", [1, 2])
@on_ranks
def test_two_optimizers_taking_turns(critic_passes):
    def train(ranks, wrap):
        generator, critic = models = nn.ModuleList([network(0), network(1)])
        for_generator = wrap(Adam(generator.parameters(), 0.05), generator)
        for_critic = wrap(
            Adam(critic.parameters(), 0.05), critic, backward_passes_per_step=critic_passes
        )
        for step in range(4):
            fake = generator(batch(step, ranks))
            (for_critic if step % 2 else critic).zero_grad()
            losses = [critic(fake.detach()).square().mean(), loss_of(critic, step + 9, ranks)]
            for loss in losses if critic_passes == 2 else [sum(losses)]:
                loss.backward()
            nn.utils.clip_grad_norm_(critic.parameters(), 0.1)
            for_critic.step()
            for_generator.zero_grad()
            (critic(fake) - 1).square().mean().backward()
            for_generator.step()
        return models

    assert_trains_like_one_process(train)


@on_ranks
def test_sum_counts_each_gradient_once():
    def train(ranks, wrap):
        models = nn.ModuleList([network(0), network(1)])
        replaced = wrap(SGD(models.parameters(), 0.1), models)
        of_all = wrap(SGD(models.parameters(), 0.1), models, op=hvd.Sum)
        of_first = wrap(SGD(models[0].parameters(), 0.1), models, op=hvd.Sum)
        for step in range(3):
            models.zero_grad()
            for model in models:
                (loss_of(model, step, ranks) * len(ranks)).backward()
            of_all.step()
            of_first.step()
        del replaced
        return models

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("leftovers", ["stepped", "dropped", "dropped by the model", "carried"])
@on_ranks
def test_accumulation_with_leftover_micro_batches(op, leftovers):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 0.05), model, backward_passes_per_step=3, op=op)
        waiting = 0
        for step in range(15):
            (loss_of(model, step, ranks) * (len(ranks) if op == hvd.Sum else 1)).backward()
            waiting += 1
            epoch_ends = step % 5 == 4
            if waiting == 3 or (epoch_ends and leftovers == "stepped"):
                optimizer.step()
            if waiting == 3 or (epoch_ends and leftovers != "carried"):
                (model if "model" in leftovers else optimizer).zero_grad(set_to_none=step > 7)
                waiting = 0
        return model

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("explicit", [True, False])
@on_ranks
def test_clipping(explicit, passes):
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 1.0), model, backward_passes_per_step=passes)
        for step in range(3):
            optimizer.zero_grad()
            for part in range(passes):
                loss_of(model, 2 * step + part, ranks).backward()
            if explicit and ranks != RANKS:
                optimizer.synchronize()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.05) > 0.05
            if explicit and ranks != RANKS:
                with optimizer.skip_synchronize():
                    optimizer.step()
            else:
                optimizer.step()
        return model

    assert_trains_like_one_process(train)


@needs_cpu_scaler
@pytest.mark.parametrize("style", ["plain", "unscaled", "horovod", "fused"])
@pytest.mark.parametrize("batches", ["whole", "left over", "empty on one rank"])
@on_ranks
def test_all_skip_the_step_in_which_one_rank_overflows(style, batches):
    def train(ranks, wrap):
        model = network(dtype=torch.float32)
        optimizer = wrap(
            Adam(model.parameters(), 0.01, fused=style == "fused"),
            model,
            backward_passes_per_step=2 if batches == "left over" else 1,
        )
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(4):
            optimizer.zero_grad()
            blow_up = 1e38 if step == 1 and 1 in ranks else 1.0
            active = [rank for rank in ranks if rank == 1 or batches != "empty on one rank"]
            scaler.scale(joined_loss(model, step, ranks, active) * blow_up).backward()
            if style == "horovod" and ranks != RANKS:
                optimizer.synchronize()
                scaler.unscale_(optimizer)
                with optimizer.skip_synchronize():
                    scaler.step(optimizer)
            else:
                if style == "unscaled":
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_value_(model.parameters(), 0.05)
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        assert optimizer.state[model[0].bias]["step"] == 3
        return model

    assert_trains_like_one_process(train, 1e-5)


@on_ranks
def test_a_shard_of_an_iterable_dataset_serves_a_loader_every_epoch():
    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(7))

    loader = torch.utils.data.DataLoader(hvd.shard(Numbers()), batch_size=None)
    assert list(loader) == list(loader) == list(range(hvd.rank(), 7, hvd.size()))


@on_ranks
def test_a_step_skipped_by_hand_after_an_overflow():
    def train(ranks, wrap):
        model = network()
        optimizer = wrap(SGD(model.parameters(), 0.1), model)
        for step in range(3):
            optimizer.zero_grad()
            (loss_of(model, step, ranks) * (torch.inf if step in ranks else 1)).backward()
            if all(each.grad.isfinite().all() for each in model.parameters()):
                optimizer.step()
        return model

    assert_trains_like_one_process(train)


@on_ranks
def test_closure_with_a_line_search():
    def train(ranks, wrap):
        model = network()
        lbfgs = LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer = wrap(lbfgs, model)

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, 0, ranks)
            loss.backward()
            return loss

        optimizer.step(closure)
        return model

    assert_trains_like_one_process(train, 1e-8)


@on_ranks
def test_parameters_thawed_or_added_later():
    def train(ranks, wrap):
        model = network()
        model[0].bias.requires_grad_(False)
        optimizer = wrap(SGD(model[0].parameters(), 0.1), model)
        take_steps(model, optimizer, ranks, range(2))
        model.zero_grad()
        model[0].bias.requires_grad_(True)
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.2})
        return take_steps(model, optimizer, ranks)

    assert_trains_like_one_process(train)


@on_ranks
def test_ranks_may_list_parameters_in_different_orders():
    def train(ranks, wrap):
        model = network()
        parameters = list(model.parameters())[:: -1 if ranks == (1,) else 1]
        return take_steps(model, wrap(SGD(parameters, 0.1), model), ranks)

    assert_trains_like_one_process(train)


@pytest.mark.parametrize("scheduled", ["before", "after"])
@on_ranks
def test_wrapping_keeps_state_defaults_and_scheduler(scheduled):
    def train(ranks, wrap):
        model = network()
        original = Adam(model.parameters(), 0.1, betas=(0.5, 0.6))
        take_steps(model, original, RANKS, range(2))
        if scheduled == "before":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(original, 0.5)
        optimizer = wrap(original, model)
        if scheduled == "after":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        assert isinstance(optimizer, Adam)
        assert type(optimizer).__name__ == "Adam"
        assert optimizer.defaults["betas"] == (0.5, 0.6)
        model.register_buffer("hook_calls", torch.zeros(()))
        optimizer.register_step_post_hook(lambda *_: model.hook_calls.add_(1))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for step in range(2, 5):
                take_steps(model, optimizer, ranks, [step])
                scheduler.step()
                optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.param_groups[0]["lr"] == 0.1 / 8
        return model

    assert_trains_like_one_process(train)


def embedding_loss(table, step, ranks):
    rows = torch.tensor([[step, step, 5, rank] for rank in ranks])
    return table(rows).sin().mean()


def embedding():
    return nn.Embedding.from_pretrained(noise(8, 3, seed=0), freeze=False, sparse=True)


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@on_ranks
def test_sparse_gradients(sparse_as_dense):
    def loss(tables, step, ranks):
        own = [embedding_loss(tables[rank], step, [rank]) for rank in ranks]
        return embedding_loss(tables[0], step + 1, ranks) + sum(own) / len(ranks)

    def train(ranks, wrap):
        tables = nn.ModuleList([embedding(), embedding(), embedding()])
        optimizer = torch.optim.SparseAdam(list(tables.parameters()), 0.1)
        optimizer = wrap(optimizer, tables, sparse_as_dense=sparse_as_dense)
        return take_steps(tables, optimizer, ranks, loss=loss)

    assert_trains_like_one_process(train)


@on_ranks
def test_repeated_rows_are_merged_before_they_travel():
    table = embedding()
    optimizer = distribute(SGD(table.parameters(), 0.1), table)
    table(torch.tensor([hvd.rank()] * 100)).sum().backward()
    optimizer.step()
    assert table.weight.grad._indices().tolist() == [[0, 1]]
    assert_equal(table.weight.grad._values(), torch.full((2, 3), 50.0).double())


@on_ranks
def test_join_with_sparse_and_dense_gradients():
    def train(ranks, wrap):
        table, dense = model = nn.ModuleList([embedding(), network()])
        optimizer = wrap(SGD(model.parameters(), 0.1), model)
        for step in range(4):
            active = [rank for rank in ranks if step < 2 + 2 * rank]
            if not active:
                break
            optimizer.zero_grad()
            loss = embedding_loss(table, step, active) + loss_of(dense, step, active)
            (loss * len(active) / len(ranks)).backward()
            optimizer.step()
        if ranks != RANKS:
            assert hvd.join() == 1
        return model

    assert_trains_like_one_process(train)


@on_ranks
def test_adasum_merges_the_changes_of_local_steps():
    model, expected = network(), network()
    optimizer = distribute(Adam(model.parameters(), 0.1), model, op=hvd.Adasum)
    take_steps(model, optimizer, [hvd.rank()], range(3))

    replicas = [network(), network()]
    optimizers = [Adam(replica.parameters(), 0.1) for replica in replicas]
    for step in range(3):
        for rank in RANKS:
            replicas[rank].load_state_dict(expected.state_dict())
            take_steps(replicas[rank], optimizers[rank], [rank], [step])
        for name, start in expected.state_dict().items():
            a, b = (replica.state_dict()[name] - start for replica in replicas)
            dot = (a * b).sum()
            start += (1 - dot / (2 * a.square().sum())) * a + (1 - dot / (2 * b.square().sum())) * b
    hvd.check_replicas(model)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    optimizer.synchronize()
    with pytest.raises(AssertionError, match="Adasum"), optimizer.skip_synchronize():
        pass


@needs_cpu_scaler
@pytest.mark.parametrize("unscales", [False, True])
@on_ranks
def test_adasum_skips_the_step_in_which_one_rank_overflows(unscales):
    model = network(dtype=torch.float32)
    optimizer = distribute(SGD(model.parameters(), 0.1), model, op=hvd.Adasum)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaler.scale(loss_of(model, 0, [hvd.rank()]) * (1, 1e38)[hvd.rank()]).backward()
    if unscales:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 512
    assert_equal(model.state_dict(), network(dtype=torch.float32).state_dict())
