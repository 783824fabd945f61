"""The frameworks' private names on which `shard` relies, by the feature that needs them."""

from roundel._core.compat import Feature

_STEPS = "tensorflow.python.data.ops"
STRUCTURE = "tensorflow.python.data.util.structure"
CONTEXT = "tensorflow.python.eager.context"

PIPELINES = Feature(
    "sharding a tf.data pipeline",
    has={
        "tensorflow:data.Dataset": "_functions _inputs",
        STRUCTURE: "from_compatible_tensor_list to_tensor_list",
        # A step is recognised by the name of its class.
        f"{_STEPS}.filter_op": "_FilterDataset",
        f"{_STEPS}.from_tensor_slices_op": "_TensorSliceDataset",
        f"{_STEPS}.map_op": "_ParallelMapDataset",
        f"{_STEPS}.random_op": "_RandomDataset",
        f"{_STEPS}.shard_op": "_ShardDataset",
        f"{_STEPS}.shuffle_op": "_ShuffleDataset",
        f"{_STEPS}.skip_op": "_SkipDataset",
        f"{_STEPS}.take_op": "_TakeDataset",
    },
    uses={
        CONTEXT: "_seed",
        f"{_STEPS}.dataset_ops": "_generator _input_dataset _options_attr",
        f"{_STEPS}.flat_map_op": "_map_func",
        f"{_STEPS}.from_generator_op": "args generator_state get_iterator_id_fn",
        f"{_STEPS}.from_tensor_slices_op": "_tensors",
        f"{_STEPS}.ragged_batch_op": "_mapped_dataset",
        f"{_STEPS}.random_op": "_rerandomize _seed _seed2",
        f"{_STEPS}.readers": "_impl",
        f"{_STEPS}.repeat_op": "_count",
        f"{_STEPS}.shuffle_op": "_reshuffle_each_iteration _seed _seed2",
        f"{_STEPS}.structured_function": "_func _input_structure",
    },
)
LOADERS = Feature("sharding a DataLoader", uses={"torch.utils.data:DataLoader": "_iterator"})
NUMPY_RANDOMNESS = Feature(
    "sharding a dataset that draws from numpy.random",
    has={"numpy.random.mtrand": "_rand", "numpy.random:RandomState": "_bit_generator"},
)
