"""Commits Keras' optimizers where a restart would lose their moments, or their summed gradients."""

import horovod.tensorflow as hvd
import keras
import pytest
import tensorflow as tf
from events import tell


@hvd.elastic.run
def step_and_commit(state, optimizer):
    weights = model.trainable_variables
    optimizer.apply_gradients([(tf.ones_like(each), each) for each in weights])
    state.commit()


def state_with(optimizer):
    listed = optimizer.variables
    return hvd.elastic.TensorFlowState(
        [*model.variables, *(listed() if callable(listed) else listed)]
    )


hvd.init()
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

adam = keras.optimizers.Adam()
with pytest.raises(ValueError, match="Adam has made variables that the state lacks"):
    step_and_commit(state_with(adam), adam)
step_and_commit(state_with(adam), adam)
sgd = keras.optimizers.SGD()
step_and_commit(state_with(sgd), sgd)

summing = hvd.DistributedOptimizer(keras.optimizers.SGD(), backward_passes_per_step=2)
state = hvd.elastic.TensorFlowKerasState(model, summing)
with pytest.raises(ValueError, match="between the backward passes of one update"):
    step_and_commit(state, summing)
step_and_commit(state, summing)
tell("result")
