"""PyTorch's private names on which the adapter relies, by the feature that needs them."""

import torch

from roundel._core.compat import Feature

#: Begins the names of the operations on lists of tensors.
FOREACH = "_foreach_"
#: Ends the names of an optimizer's tables of hooks, which a trial of it leaves out.
HOOKS = "_hooks"
_AMP = "torch.amp" if hasattr(torch.amp, "GradScaler") else "torch.cuda.amp"

OPTIMIZER = Feature(
    "DistributedOptimizer",
    has={
        "torch": f"{FOREACH}mul_",
        "torch._C": "_current_autograd_node _current_graph_task_id _is_torch_function_enabled "
        "DisableTorchFunctionSubclass",
        "torch:Tensor": "_post_accumulate_grad_hooks _version",
        "torch:UntypedStorage": "_cdata",
        "torch.autograd:Variable": "_execution_engine",
    },
    uses={"torch.optim:Optimizer": "_optimizer_load_state_dict_post_hooks hooked"},
)
OVERLAP = Feature(
    "sending gradients during a backward pass", has={"torch._C": "_storage_Use_Count"}
)
LOSS_SCALING = Feature(
    "GradScaler with DistributedOptimizer",
    uses={f"{_AMP}:GradScaler": "_step_supports_amp_scaling"},
)
NESTED_SCHEDULERS = Feature(
    "join with a SequentialLR or ChainedScheduler",
    uses={"torch.optim.lr_scheduler": "_schedulers"},
)
ASYNC_COLLECTIVES = Feature(
    "an asynchronous collective",
    has={"torch._C": "DisableTorchFunctionSubclass", "torch:Tensor": "_version"},
)
SPARSE = Feature("reducing sparse tensors", has={"torch:Tensor": "_indices _values"})
BACK_END = Feature(
    'the back end "roundel"',
    has={
        "torch._C": "_current_graph_task_id",
        "torch.autograd": "_profiler_enabled _record_function_with_args_enter",
    },
)
BACK_END_BESIDE_OTHERS = Feature(
    'a group of "roundel" under a default group of another back end',
    has={"torch.distributed.distributed_c10d": "_get_default_store"},
)
FSDP = Feature(
    "telling FSDP's shards from replicas",
    uses={"torch.distributed.fsdp._common_utils": "_fsdp_flattened"},
)
SYNC_BATCH_NORM = Feature("SyncBatchNorm", has={"torch.nn:BatchNorm1d": "_check_input_dim"})
EMBEDDING = Feature(
    "DistributedEmbedding",
    has={
        "torch._C": "_current_graph_task_id",
        "torch:Tensor": "_version",
        "torch.nn:Module": "_apply _load_from_state_dict _register_state_dict_hook",
    },
    uses={"torch.nn:Module": "_extra_state _parameters"},
)
EMBEDDING_BESIDE_DDP = Feature(
    "DistributedEmbedding beside torch.distributed",
    has={"torch.nn.parallel:DistributedDataParallel": "_get_active_ddp_module"},
)

#: Not all versions have these, or not all programs load them. None can change a result.
UNCHECKED = (
    "_opt_called _step_count _with_counter",  # They spare a scheduler a warning.
    # A process group's methods. If PyTorch calls one by another name, it raises by itself.
    "_allgather_base _device_types _end_coalescing _get_backend _get_sequence_number_for_group "
    "_reduce_scatter_base _set_default_timeout _set_group_desc _source_rank _start_coalescing "
    "_timeout",
    "torch.distributed._tensor",  # The earlier name of a module that is public now.
    "_call_end_callbacks_on_jit_fut _RecordFunction",  # They end a profiler's event.
    "torch._dynamo",  # Tells that the compiler is loaded.
)
