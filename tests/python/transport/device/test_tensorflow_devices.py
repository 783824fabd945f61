"""TensorFlow's tensors on a plug-in's device, and on a GPU if there is one."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

from harness import Job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    package = Path(importlib.util.find_spec("tensorflow").origin).parent
    plugin = tmp_path_factory.mktemp("plugins") / "libfake.so"
    source = Path(__file__).with_name("tensorflow_plugin.c")
    libraries = [f"-L{package}", "-l:libtensorflow_framework.so.2"]
    command = ["cc", "-shared", "-fPIC", f"-I{package}/include", source, *libraries, "-o", plugin]
    subprocess.run(command, check=True, timeout=60)
    env = {
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(plugin.parent),
    }
    with Job(ranks=2, env=env) as started:
        yield started


def has_device(kind):
    import tensorflow as tf

    return bool(tf.config.list_physical_devices(kind))


@pytest.fixture(params=["FAKE", "GPU"])
def device(request, job):
    present = all(job.run(has_device, request.param))
    if request.param == "GPU" and not present:
        pytest.skip("TensorFlow sees no GPU, so staging is tested with a plug-in's device only")
    assert present
    return f"{request.param}:0"


def in_every_mode(body):
    """`body` gets a function that runs a step under the device's scope, and returns its arrays."""

    @pytest.mark.parametrize("soft", [True, False], ids=["soft", "strict"])
    @pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
    def test(job, device, graph, soft):
        def on_rank():
            import tensorflow as tf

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
    assert run(lambda: hvd.broadcast_([variable, on_host], root_rank=1)) == [[2], [6]]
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
