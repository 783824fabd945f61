"""The module whose tables are sharded over the ranks."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from roundel import device_lookup
from roundel._core.collectives import Array
from roundel._core.runtime import size
from roundel.errors import MismatchError, UsageError
from roundel.shard_loads import REMEDY
from roundel.sharded_tables import DEFAULT_CHUNK, SHARD_MARK, Shard, ShardBags, ShardedTables
from roundel.torch import _compat
from roundel.torch.embedding import _on_device
from roundel.torch.embedding._layers import UNIFORM_BOUND, Bags, Embedding, bags_of, pool
from roundel.torch.shards import all_shards
from roundel.torch.shards import layers as _layers
from roundel.torch.staging import is_on_gpu
from roundel.torch.uncompiled import uncompiled


def _combiner_of(table: int, embedding: Any) -> str | None:
    """Refuses a layer that would compute something else once it is sharded."""
    kinds = Embedding, torch.nn.Embedding, torch.nn.EmbeddingBag
    if not any(getattr(type(embedding), "forward", None) is kind.forward for kind in kinds):
        raise UsageError(
            f"embeddings[{table}] must be an Embedding, a torch.nn.Embedding or a "
            f"torch.nn.EmbeddingBag with no forward of its own, not a {type(embedding).__name__}"
        )
    if not (
        isinstance(embedding.weight, torch.nn.UninitializedParameter) or embedding.weight.is_meta
    ):
        raise UsageError(
            f'embeddings[{table}] has allocated its whole table: make it with device="meta", '
            "and bring values in with set_weights"
        )
    plain = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}
    for name, value in (plain | {"include_last_offset": False}).items():
        if getattr(embedding, name, value) != value:
            raise UsageError(f"embeddings[{table}] sets {name}, which is not supported")
    if embedding.weight.dtype != torch.float32:
        raise UsageError(f"embeddings[{table}] is {embedding.weight.dtype}, not float32")
    combiner: str | None = getattr(embedding, "combiner", getattr(embedding, "mode", None))
    if combiner == "max":
        raise UsageError(f'embeddings[{table}] has the mode "max"; use "sum" or "mean"')
    return combiner


def _refuse_replication() -> None:
    """DistributedDataParallel would average each rank's shards with the others'."""
    if _compat.EMBEDDING_BESIDE_DDP.missing:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            _compat.EMBEDDING_BESIDE_DDP.require()
        return
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None:
        return
    shards = set(map(id, all_shards()))
    for name, parameter in wrapper.module.named_parameters():
        if id(parameter) in shards and name not in wrapper.parameters_to_ignore:
            raise UsageError(
                f"DistributedDataParallel would mix the ranks' shards in '{name}': wrap only the "
                "model's dense part in it, or use this module's DistributedOptimizer in its place"
            )


def _initial_values(embedding: Any, shard: Shard, seed: int) -> Tensor:
    values = torch.from_numpy(shard.draw(seed))
    if not isinstance(embedding, Embedding):
        return values.erfinv_().mul_(math.sqrt(2))  # PyTorch's own are standard normal.
    if not callable(embedding.embeddings_initializer):
        return values.mul_(UNIFORM_BOUND)
    if shard.rows > 0:
        # Ranks with the same seed must not fill their slices alike, nor fall out of step.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((seed, *shard[:5])))
            embedding.embeddings_initializer(values)
    return values


class _SendOutputs(torch.autograd.Function):  # type: ignore[misc]
    """`anchors` put this on the path to every table's parameter, also on a rank that owns none."""

    @staticmethod
    def forward(
        ctx: Any, tables: ShardedTables, counts: Array, pooled: Tensor, *anchors: Tensor
    ) -> Tensor:
        ctx.tables, ctx.counts, ctx.anchors = tables, counts, len(anchors)
        return torch.from_numpy(tables.send_outputs(counts, pooled.detach().numpy()))

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    @uncompiled
    def backward(ctx: Any, gradients: Tensor) -> Any:
        # Each rank's loss is one term of a mean over the ranks.
        pooled = ctx.tables.return_gradients(ctx.counts, gradients.detach().numpy(), 1 / size())
        return None, None, torch.from_numpy(pooled), *[None] * ctx.anchors


def _record_updates(layer: Any, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata["updates"] = layer._tables.loads.updates


class DistributedEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Shards `embeddings`, which must not have allocated their tables, over all ranks.

    It maps a list of ids to a list of outputs, for this rank's samples. Every rank must make the
    same calls, forward and backward. It has a parameter for each table, which is empty where this
    rank owns nothing of it.
    """

    def __init__(
        self,
        embeddings: Iterable[torch.nn.Module],
        strategy: str = "basic",
        column_slice_threshold: int | None = None,
        row_slice_threshold: int | None = None,
        dp_input: bool = True,
        input_table_map: Sequence[int] | None = None,
        data_parallel_threshold: int | None = None,
        gpu_embedding_size: int | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        _compat.EMBEDDING.require()
        super().__init__()
        layers = list(embeddings)
        self._tables = ShardedTables(
            layers,
            [_combiner_of(*each) for each in enumerate(layers)],
            dp_input=dp_input,
            strategy=strategy,
            input_table_map=input_table_map,
            column_slice_threshold=column_slice_threshold,
            row_slice_threshold=row_slice_threshold,
            data_parallel_threshold=data_parallel_threshold,
            gpu_embedding_size=gpu_embedding_size,
        )
        self.strategy = self._tables.strategy
        self._sparse = [bool(layer.sparse) for layer in layers]
        # It follows the module to its device, where outputs go even if every table is offloaded.
        self.register_buffer("_home", torch.empty(0, device=device), persistent=False)
        seed = int(torch.randint(2**62, (), device="cpu"))
        for layer, shard in zip(layers, self._tables.shards, strict=True):
            values = _initial_values(layer, shard, seed)
            values = values if shard.offloaded else values.to(self._home.device)
            self.register_parameter(
                shard.name, torch.nn.Parameter(values, layer.weight.requires_grad)
            )
        self._register_state_dict_hook(_record_updates)
        _layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _compat.EMBEDDING.require()
        super().__setstate__(state)
        _layers.add(self)

    def _held(self) -> list[tuple[Shard, Tensor]]:
        return [(shard, getattr(self, shard.name)) for shard in self._tables.shards]

    def _read(self, table: int, start: int, stop: int) -> Any:
        held = getattr(self, self._tables.shards[table].name)
        return held.detach()[start:stop].float().cpu().numpy()

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        """It refuses another rank's shards also with `strict=False`, which would skip them."""
        stored = [key for key in state if key.startswith(prefix + SHARD_MARK)]
        for shard, held in self._held():
            key, table = prefix + shard.name, f"{prefix}{SHARD_MARK}_{shard.table}_"
            if key in state and state[key].shape == held.shape:
                continue
            if not shard.replicated and any(each.startswith(table) for each in stored):
                raise MismatchError(
                    f"Missing key '{key}' of shape {list(held.shape)}: the state dict holds "
                    f"another shard of table {shard.table} than this rank's; {REMEDY}"
                )
        if stored and any(held.is_meta for _, held in self._held()):
            self._tables.loads.after_unknown_file()
        elif stored:
            self._tables.loads.before_own_file(self._read, metadata.get("updates"))
        super()._load_from_state_dict(state, prefix, metadata, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """`to` and its kin leave offloaded tables on the host."""
        offloaded = {shard.name: held for shard, held in self._held() if shard.offloaded}
        self._parameters.update(dict.fromkeys(offloaded))
        try:
            return super()._apply(fn, *args, **kwargs)
        finally:
            self._parameters.update(offloaded)

    @uncompiled
    def forward(self, inputs: Sequence[Any]) -> list[Tensor]:
        tables = self._tables
        with tables.reading_ids():
            _refuse_replication()
            given = [bags_of(*each) for each in tables.with_combiners(inputs)]
            for bags in given:
                tables.check_output_axes(bags.axes)
        look_up = self._look_up_on_device if is_on_gpu(self._home) else self._look_up_on_host
        parts = look_up(given)
        axes = [bags.axes for bags in given] if tables.dp_input else [(-1,)] * len(parts)
        return [
            part.view(*shape, width)
            for part, shape, width in zip(parts, axes, tables.widths, strict=True)
        ]

    def _look_up_on_device(self, given: list[Bags]) -> Sequence[Tensor]:
        tables = self._tables
        with tables.reading_ids():
            summaries = _on_device.summarize(given)
        bags, ids = (each.tolist() for each in tables.count(summaries, self._read, "on a GPU"))
        held = [parameter for _, parameter in self._held()]
        outputs = device_lookup.of(tables).run(
            _on_device.Operations(tables, held, self._sparse, self._home),
            {
                position: device_lookup.Bags(each.ids, each.offsets.diff())
                for position, each in zip(tables.inputs, given, strict=True)
            },
            lambda rank, position: bags[rank][position],
            lambda rank, position: ids[rank][position],
        )
        return [each.to(self._home) for each in outputs]

    def _look_up_on_host(self, given: list[Bags]) -> Sequence[Tensor]:
        tables = self._tables
        with tables.reading_ids():
            arrays = [(bags.ids.cpu().numpy(), bags.offsets.cpu().numpy()) for bags in given]
        counts, work = tables.route(arrays, self._read)

        pooled, anchors = [torch.empty(0, dtype=torch.float32, device="cpu")], []
        for (shard, held), to_pool in zip(self._held(), work, strict=True):
            if shard.rows == 0:
                anchors.append(held)
            else:
                pooled.append(self._pool(shard, held, to_pool).reshape(-1).to("cpu", torch.float32))
        flat = _SendOutputs.apply(tables, counts, torch.cat(pooled), *anchors).to(self._home)
        # The unsafe kind lets outputs be changed in place, and is safe since `flat` never is.
        parts: Sequence[Tensor] = flat.unsafe_split_with_sizes(tables.output_sizes(counts).tolist())
        return parts

    def _pool(self, shard: Shard, held: Tensor, bags: ShardBags) -> Tensor:
        rows, offsets, sizes = map(torch.from_numpy, bags)
        is_mean = self._tables.combiners[shard.table] == "mean"
        return pool(held, rows, offsets, sizes if is_mean else None, self._sparse[shard.table])

    def get_weights(self, all_ranks: bool = False) -> list[Array]:
        """The whole tables on rank 0, and on the others too if `all_ranks`. All ranks call it."""
        return self._tables.get_weights(self._read, all_ranks)

    def set_weights(self, weights: Any, chunk: int = DEFAULT_CHUNK, use_lock: bool = False) -> None:
        """Shards rank 0's whole tables: arrays or paths of .npy files. All ranks call it.

        Only rank 0 reads, so `use_lock` makes no difference.
        """
        held = [parameter.detach() for _, parameter in self._held()]

        def write(table: int, start: int, rows: Array) -> None:
            held[table][start : start + len(rows)] = torch.from_numpy(rows)

        self._tables.set_weights(weights, chunk, write)
