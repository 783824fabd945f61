"""TensorFlow's tensors on a plug-in's device, which may pose as a CUDA GPU, and on a real one."""

import importlib.util
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import Job
from tests.python.transport.device import carriers, routes


def build_plugin(folder, *flags):
    package = Path(importlib.util.find_spec("tensorflow").origin).parent
    source = Path(__file__).with_name("tensorflow_plugin.c")
    libraries = [f"-L{package}", "-l:libtensorflow_framework.so.2"]
    command = ["cc", "-shared", "-fPIC", f"-I{package}/include", source, *libraries, *flags]
    subprocess.run([*command, "-o", folder / "libfake.so"], check=True, timeout=60)
    return {"TF_CPP_MIN_LOG_LEVEL": "2", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(folder)}


def pose_as_a_build_for_cuda():
    import tensorflow as tf

    from roundel.tensorflow import _replica_watch

    tf.test.is_built_with_cuda = lambda: True
    _replica_watch._SKETCHING_DEVICES = ()  # The plug-in has no arithmetic.


@pytest.fixture(scope="module", params=["other-device", "double-ipc"])
def placed(request, tmp_path_factory, gpu_double):
    """A job, its route, and the name of its device."""
    folder, route = tmp_path_factory.mktemp("plugins"), request.param
    if route == "other-device":
        with Job(ranks=2, env=build_plugin(folder)) as job:
            yield job, route, "FAKE:0"
        return
    env = build_plugin(
        folder, "-DON_THE_DOUBLE", gpu_double, f"-Wl,-rpath,{Path(gpu_double).parent}"
    )
    with Job(ranks=2, env=env | routes.Setup("tensorflow", route, 2).variables(gpu_double)) as job:
        yield job, route, "GPU:0"


def in_every_mode(body):
    """`body` gets a function that runs a step under the device's scope, and returns its arrays."""

    @pytest.mark.parametrize("soft", [True, False], ids=["soft", "strict"])
    @pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
    def test(placed, graph, soft):
        job, route, device = placed

        def on_rank():
            import tensorflow as tf

            pose_as_a_build_for_cuda()
            import roundel.tensorflow as hvd

            def put(values, dtype=tf.float32):
                with tf.device("CPU:0"):
                    tensor = tf.constant(values, dtype)
                with tf.device(device):
                    tensor = tf.identity(tensor)
                assert tensor.backing_device.endswith(device)
                return tensor

            def run(step, *inputs):
                def scoped(*tensors):
                    with tf.device(device):
                        return step(*tensors)

                results = (tf.function(scoped, autograph=False) if graph else scoped)(*inputs)
                return tf.nest.map_structure(lambda each: each.numpy().tolist(), results)

            tf.config.set_soft_device_placement(soft)
            with carriers.carried_by(route):
                body(tf, hvd, device, put, run)

        job.run(on_rank)

    return test


@in_every_mode
def test_collectives(tf, hvd, device, put, run):
    rank = hvd.rank()

    def step(tensor):
        return [
            hvd.allreduce(tensor, name="mean", compression=hvd.Compression.fp16),
            hvd.grouped_allreduce([tensor, tensor], op=hvd.Sum, device_dense=device)[1],
            hvd.allgather(tensor),
            hvd.broadcast(tensor, 1),
            hvd.alltoall(tensor),
            hvd.alltoall(tensor, splits=[2, 0])[0],
            hvd.reducescatter(tensor),
            hvd.size_op(),
            hvd.rank_op(),
        ]

    assert run(step, put([rank, 4])) == [
        [0.5, 4],
        [1, 8],
        [0, 4, 1, 4],
        [1, 4],
        [[0, 1], [4, 4]][rank],
        [[0, 4, 1, 4], []][rank],
        [[0.5], [4]][rank],
        2,
        rank,
    ]
    assert run(hvd.join) in (0, 1)


@in_every_mode
def test_variables_are_broadcast_where_they_lie(tf, hvd, device, put, run):
    with tf.device(device):
        variable = tf.Variable(put([hvd.rank() + 1]))
    with tf.device("CPU:0"):
        on_host = tf.Variable([hvd.rank() + 5.0])
    with carriers.carried_by("cpu"):
        assert run(lambda: hvd.broadcast_([variable, on_host], root_rank=1)) == [[2], [6]]
    assert run(hvd.allreduce, put([1])) == [1]
    assert variable.device.endswith(device)
    assert [variable.numpy(), on_host.numpy()] == [[2], [6]]
    hvd.check_replicas([variable, on_host])


@in_every_mode
def test_gradients(tf, hvd, device, put, run):
    with tf.device(device):
        variable = tf.Variable(put([1, 2]))

    def step(upstream):
        with tf.GradientTape() as tape:
            output = tf.identity(variable)
        (exchanged,) = hvd.DistributedGradientTape(tape).gradient(output, [variable], upstream)
        with tf.GradientTape() as tape:
            output = hvd.allreduce(variable, op=hvd.Sum)
        return exchanged, tape.gradient(output, variable, upstream)

    assert run(step, put([hvd.rank(), 4])) == ([0.5, 4], [1, 8])


@in_every_mode
def test_the_scope_decides_where_tensors_travel_and_not_their_place(tf, hvd, device, put, run):
    with tf.device("CPU:0"):
        on_host = tf.constant([2.0])
    tensor = put([4]) if hvd.rank() == 0 else on_host
    with carriers.carried_by("cpu"):
        assert run(lambda x: hvd.allreduce(x, device_dense="/cpu:0"), tensor) == [3]
    assert run(hvd.allreduce, tensor) == [3]
    # One rank has no memory on the GPU to show.
    assert run(hvd.allgather, put([[1, 2]] if hvd.rank() else np.zeros((0, 2)))) == [[1, 2]]
    with pytest.raises(tf.errors.FailedPreconditionError, match="disagree on the shape"):
        run(hvd.allreduce, put([1] * (1 + hvd.rank())))


@pytest.mark.parametrize("placed", ["double-ipc"], indirect=True)
def test_an_embedding_layer_exchanges_on_the_device(placed):
    job, route, _ = placed

    def on_rank():
        import tensorflow as tf

        pose_as_a_build_for_cuda()
        from tests.python.embedding import kit, with_keras

        # The plug-in has no kernels for variables to take part in.
        def on_host(make, **arguments):
            with tf.device("CPU:0"):
                return make(**arguments)

        tf.config.set_soft_device_placement(True)
        with tf.variable_creator_scope(on_host), carriers.carried_by(route):
            kit.check_training(
                with_keras, kit.SLICINGS["columns"], wrap=lambda x: tf.function(x, autograph=False)
            )

    job.run(on_rank)
