"""Trains in a tf.function: once undisturbed, and once with a kill."""

import horovod.tensorflow as hvd
import tensorflow as tf
from events import RESTART, die_after_commit, tell


def make_state():
    tf.random.get_global_generator().reset_from_seed(hvd.rank())
    weights = tf.Variable(tf.random.get_global_generator().normal([3]))
    return hvd.elastic.TensorFlowState([weights, tf.Variable(tf.zeros(3))], step=0)


def train(state, dies=False):
    weights, velocity = state.variables

    @tf.function
    def take_step():
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_sum((weights - tf.random.get_global_generator().normal([3])) ** 2)
        velocity.assign(0.9 * velocity + tape.gradient(loss, [weights])[0])
        weights.assign_sub(0.01 * velocity)

    tell("start", step=state.step)
    while state.step < 8:
        take_step()
        state.step += 1
        if dies and state.step == 4:
            die_after_commit(3)
        state.commit()
    tell("result", weights=weights.numpy().tolist())


hvd.init()
if RESTART == 0:
    undisturbed = make_state()
    undisturbed.sync()
    train(undisturbed)
hvd.elastic.run(train)(make_state(), dies=RESTART == 0)
