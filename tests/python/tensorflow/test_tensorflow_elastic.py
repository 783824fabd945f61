"""`hvd.elastic` within one run. Restarts are tested in ../elastic."""

import pytest


def test_variables_are_synced_and_restored(job):
    def check():
        import horovod.tensorflow as hvd
        import tensorflow as tf

        own = hvd.rank() + 1
        variables = [tf.Variable([own, own], dtype=tf.bfloat16), tf.Variable(own, dtype=tf.int64)]
        state = hvd.elastic.TensorFlowState(variables, batch=own)

        def contents():
            return [tf.cast(each, tf.int32).numpy().tolist() for each in variables], state.batch

        def advance():
            for each in variables:
                each.assign_add(tf.ones_like(each))
            state.batch += 1

        state.sync()
        synced = contents()
        advance()
        state.commit()
        advance()
        state.restore()
        assert issubclass(hvd.elastic.TensorFlowKerasState, hvd.elastic.ObjectState)
        return synced, contents()

    assert job.run(check) == [(([[1, 1], 1], 1), ([[2, 2], 2], 2))] * 3


def test_a_graph_and_its_session(job):
    def check():
        import horovod.tensorflow as hvd
        import tensorflow as tf

        with tf.Graph().as_default() as graph:
            variable = tf.Variable(hvd.rank() + 1.0)
            advance = variable.assign_add(1)
            with pytest.raises(ValueError, match="needs a session"):
                hvd.elastic.TensorFlowState()
            with tf.compat.v1.Session() as session:
                session.run(variable.initializer)
                graph.finalize()
                state = hvd.elastic.TensorFlowState()
                state.sync()
                session.run(advance)
                state.commit()
                session.run(advance)
                state.restore()
                return session.run(variable)

    assert job.run(check) == [2] * 3
