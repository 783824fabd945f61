from harness import LAUNCHER, Job
from private_names import missing_in, refusal, rename, unlisted_overrides


def test_the_listed_names_are_present_and_cover_the_overrides(job):
    def check():
        import roundel.torch.embedding  # noqa: F401

        missing = missing_in("torch") | missing_in("sharding", "LOADERS", "NUMPY_RANDOMNESS")
        return missing, unlisted_overrides("torch")

    assert job.run(check) == [({}, set())] * 2


def without_names():
    rename(
        "torch",
        "_step_supports_amp_scaling _get_active_ddp_module _fsdp_flattened _schedulers _iterator "
        "_check_input_dim",
    )
    import torch
    import torch.distributed.fsdp

    del torch._C._storage_Use_Count
    import roundel
    import roundel.torch as hvd
    from roundel.torch import embedding, interception

    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    (weight * (1 + hvd.rank())).backward()
    optimizer.step()
    assert weight.item() == -1.5
    layer = embedding.DistributedEmbedding([embedding.Embedding(4, 2) for _ in range(2)])
    ids = [torch.tensor([0, 1])] * 2
    assert [each.shape for each in layer(ids)] == [(2, 2)] * 2

    if hasattr(torch.amp, "GradScaler"):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(weight * 2).backward()
        with refusal("GradScaler", "_step_supports_amp_scaling", "torch"):
            scaler.step(optimizer)
        assert weight.item() == -1.5
    with refusal("SyncBatchNorm", "_check_input_dim", "torch"):
        hvd.SyncBatchNorm(2)
    with refusal("sharding a DataLoader", "_iterator", "torch"):
        roundel.shard(torch.utils.data.DataLoader(range(4)))
    with refusal("during a backward pass", "_storage_Use_Count", "torch"):
        interception.has_aliases(weight)

    torch.distributed.init_process_group("roundel")
    with refusal("DistributedEmbedding", "_get_active_ddp_module", "torch"):
        layer(ids)
    with refusal("FSDP", "_fsdp_flattened", "torch"):
        hvd.DistributedOptimizer(torch.optim.SGD([torch.nn.Parameter(torch.zeros(()))], lr=1))
    torch.distributed.destroy_process_group()

    schedulers = torch.optim.lr_scheduler
    chained = schedulers.ChainedScheduler([schedulers.StepLR(optimizer, 1)])
    if hvd.rank() == 0:
        optimizer.zero_grad()
        weight.backward()
        optimizer.step()
        chained.step()
    with refusal("ChainedScheduler", "_schedulers", "torch"):
        hvd.join()


def test_a_lost_name_stops_its_feature_and_no_other():
    # On one host: between hosts, every optimizer sends gradients during the backward pass.
    with Job(ranks=2, starter=[LAUNCHER, "run", "-np", "2"]) as job:
        job.run(without_names)
