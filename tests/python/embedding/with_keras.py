"""What the common tests ask of Keras. Only ranks import this."""

from unittest import mock

import tensorflow as tf

import roundel
from roundel.tensorflow import embedding as dmp
from tests.python.embedding import kit

EXAMPLE = "tensorflow2_dlrm.py"
keras = tf.keras


def as_on_a_gpu():
    """Within this, batches are looked up by the framework's own operations."""
    layer = dmp.DistributedEmbedding
    return mock.patch.object(layer, "_look_up_on_host", layer._look_up_on_gpu)


def table(rows, width, combiner=None):
    if combiner is None:
        return keras.layers.Embedding(rows, width)
    return dmp.Embedding(rows, width, combiner=combiner)


def seed(value):
    keras.utils.set_random_seed(value)


def held_by(layer):
    return [each.shape[0] * each.shape[1] for each in layer.weights]


def call(layer, ids):
    return [each.numpy() for each in layer([tf.constant(each) for each in ids])]


def convert(each, samples):
    if each.form == "ragged":
        return tf.RaggedTensor.from_row_lengths(*kit.as_ragged(samples), validate=False)
    if each.form == "sparse":
        return tf.SparseTensor(*kit.as_sparse(samples))
    return tf.constant(kit.as_dense(each, samples), tf.int32)


def loss_of(outputs, vectors, targets, samples):
    terms = [output * vector for output, vector in zip(outputs, vectors, strict=True)]
    predictions = sum(tf.reduce_sum(term, list(range(1, term.shape.rank))) for term in terms)
    return tf.reduce_sum(tf.square(predictions - targets)) * roundel.size() / samples


def train(layer, inputs, vectors, dp_input, samples, wrap=lambda step: step):
    """Returns the first outputs and the last vectors."""
    vectors = [tf.Variable(each) for each in vectors]
    variables = [*layer.trainable_weights, *vectors]
    dmp.broadcast_variables(variables)

    @wrap
    def take_step(ids, targets):
        with tf.GradientTape() as tape:
            outputs = layer(ids)
            loss = loss_of(outputs, vectors, targets, samples)
        gradients = dmp.DistributedGradientTape(tape).gradient(loss, variables)
        for variable, gradient in zip(variables, gradients, strict=True):
            variable.assign_sub(kit.RATE * tf.convert_to_tensor(gradient))
        return outputs

    history = []
    for step in range(kit.STEPS):
        ids, targets = kit.batch_of(inputs, step, samples)
        own = kit.own_ids(layer, inputs, ids, convert, dp_input)
        history.append(take_step(own, tf.constant(targets[kit.own_samples(samples)])))
    return [[each.numpy() for each in part] for part in (history[0], vectors)]


def descend(layer, ids):
    """A step of SGD at the rate 1 on the sum of the outputs."""
    with tf.GradientTape() as tape:
        loss = sum(map(tf.reduce_sum, layer([tf.constant(each) for each in ids])))
    gradients = tape.gradient(loss, layer.trainable_weights)
    optimizer = dmp.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer.apply_gradients(zip(gradients, layer.trainable_weights, strict=True))
