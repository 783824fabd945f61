"""What Horovod programs do around their collectives. The checks run on three ranks."""

import importlib

import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import roundel
import roundel.tensorflow as hvd

SHARED = """init shutdown is_initialized size rank local_size local_rank cross_size cross_rank
is_homogeneous mpi_built mpi_enabled mpi_threads_supported gloo_built gloo_enabled nccl_built
ddl_built ccl_built cuda_built rocm_built sycl_built start_timeline stop_timeline Average Sum Adasum
Min Max Product ProcessSet global_process_set add_process_set remove_process_set allgather
grouped_allgather broadcast broadcast_ alltoall join size_op rank_op local_size_op local_rank_op
process_set_included_op check_num_rank_power_of_2 handle_average_backwards_compatibility _allreduce
_grouped_allreduce"""
MODULES = {
    "mpi_ops": SHARED,
    "functions": "broadcast_variables broadcast_object broadcast_object_fn allgather_object",
    "compression": "Compression",
    "sync_batch_norm": "SyncBatchNormalization",
}


def test_horovods_modules_hold_horovods_names(job):
    def check():
        package = importlib.import_module("horovod.tensorflow")
        for name, members in MODULES.items():
            module = importlib.import_module(f"horovod.tensorflow.{name}")
            for member in members.split():
                assert getattr(module, member) is getattr(package, member)
        assert package.Compression.fp16.dtype == tf.float16

    job.run(check)


def test_the_plain_reductions_sum_and_a_compressor_can_be_derived(job):
    def check():
        from horovod.tensorflow import mpi_ops, util
        from horovod.tensorflow.compression import Compressor

        class Negated(Compressor):
            compress = staticmethod(lambda tensor: (-tensor, None))
            decompress = staticmethod(lambda tensor, _: -tensor)

        assert hvd.allreduce(hvd.rank() + 1, op=hvd.Max, compression=Negated) == 1
        assert mpi_ops._allreduce(2.0, "named") == 6
        assert mpi_ops._grouped_allreduce([1, 2], None, hvd.Sum, 2.0) == [6, 12]
        assert_array_equal(mpi_ops._reducescatter([1, 2, 3]), [3 * hvd.rank() + 3])
        assert [n for n in range(9) if mpi_ops.check_num_rank_power_of_2(n)] == [1, 2, 4, 8]
        variable = tf.Variable(1.0)
        (refs,) = {util.vars_to_refs([[variable]]), util.vars_to_refs([[variable]])}
        assert util.refs_to_vars(refs)[0][0] is variable

    job.run(check)


def test_tf1_optimizers_and_hooks_are_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"tf\.compat\.v1\.train"):
        hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer())
    with pytest.raises(NotImplementedError, match="BroadcastGlobalVariablesHook"):
        hvd.BroadcastGlobalVariablesHook(0)


def test_traced_functions_outlive_shutdown_and_init(job):
    def check():
        def step(x):
            return hvd.allreduce(x, op=hvd.Sum, name="x") + hvd.allgather(x[None])[2]

        modes = {False, hvd.xla_supported()}
        steps = [tf.function(step, autograph=False, jit_compile=jit) for jit in sorted(modes)]
        x = tf.constant(float(hvd.rank()))
        for _ in range(2):
            assert [each(x) for each in steps] == [5] * len(steps)
            hvd.shutdown()
            for each in steps:
                with pytest.raises(tf.errors.FailedPreconditionError, match="init"):
                    each(x)
            hvd.init()
        assert [each.experimental_get_tracing_count() for each in steps] == [1] * len(steps)

    job.run(check)


def test_shards_of_a_dataset_see_each_sample_once(job):
    def work():
        dataset = tf.data.Dataset.range(20).shuffle(20, seed=1)
        return [int(sample) for sample in roundel.shard(dataset)]

    shards = job.run(work)
    assert [len(shard) for shard in shards] == [7, 7, 6]
    assert sorted(sample for shard in shards for sample in shard) == list(range(20))


def test_check_replicas_names_the_first_variable_that_differs(job):
    def check():
        variables = [tf.Variable(1, name="same"), tf.Variable(hvd.rank(), name="own")]
        with pytest.raises(roundel.MismatchError, match="own"):
            hvd.check_replicas(variables)
        hvd.broadcast_variables(variables, 0)
        hvd.check_replicas(variables)

    job.run(check)
