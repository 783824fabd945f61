from harness import Job
from private_names import missing_in, refusal, rename, unlisted_overrides


def test_the_listed_names_are_present_and_cover_the_overrides(job):
    def check():
        import roundel.tensorflow.embedding  # noqa: F401

        missing = missing_in("tensorflow") | missing_in("sharding", "PIPELINES")
        return missing, unlisted_overrides("tensorflow")

    assert job.run(check) == [({}, set())] * 3


def without_names(folder):
    rename("tensorflow", "_reshuffle_each_iteration _self_update_uid is_control_flow_graph")
    rename(
        "keras",
        "_moments _apply_weight_decay _save_model _initial_epoch _training_state "
        "_lookup_table_from_tokens",
    )
    import keras
    import numpy as np
    import tensorflow as tf

    import roundel
    import roundel.keras as hvd
    from roundel.tensorflow import SyncBatchNormalization, allreduce, embedding

    def model_of(*layers):
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), *layers, dense])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)), "mse", run_eagerly=True)
        return model

    data = np.ones((1, 1)), np.full((1, 1), 1.0 + hvd.rank())
    model = model_of()
    model.fit(*data, verbose=0)
    assert model.get_weights()[0].item() == 3
    assert keras.layers.BatchNormalization()(data[0], training=True).numpy().item() == 0

    with refusal("synchronized batch normalization", "_moments", "keras"):
        SyncBatchNormalization()
    with refusal("synchronized batch normalization", "_moments", "keras"):
        keras.layers.BatchNormalization(synchronized=True)(data[0], training=True)
    with refusal("tf.data", "_reshuffle_each_iteration", "tensorflow"):
        roundel.shard(tf.data.Dataset.range(4).shuffle(4))
    with refusal("tf.function", "is_control_flow_graph", "tensorflow"):
        tf.function(allreduce, autograph=False)(tf.ones(1))
    with refusal("DistributedEmbedding", "_self_update_uid", "tensorflow"):
        embedding.DistributedEmbedding([embedding.Embedding(4, 2)])([tf.constant([0])])
    with refusal("ModelCheckpoint", "_save_model", "keras"):
        model.fit(*data, callbacks=[keras.callbacks.ModelCheckpoint(f"{folder}/model.keras")])
    is_keras_3 = hasattr(keras, "ops")
    with refusal("Backup", "_initial_epoch" if is_keras_3 else "_training_state", "keras"):
        model.fit(*data, callbacks=[keras.callbacks.BackupAndRestore(f"{folder}/backup")])
    with refusal("lookup layer", "_lookup_table_from_tokens", "keras"):
        model_of(keras.layers.IntegerLookup(vocabulary=[1], output_mode="count")).fit(*data)
    if is_keras_3:
        with refusal("LARS", "_apply_weight_decay", "keras"):
            hvd.optimizers.LARS()


def test_a_lost_name_of_tensorflow_or_keras_stops_its_feature_and_no_other(tmp_path):
    env = {"TF_CPP_MIN_LOG_LEVEL": "2", "KERAS_BACKEND": "tensorflow"}
    with Job(ranks=2, env=env) as job:
        job.run(without_names, tmp_path)
    assert list(tmp_path.iterdir()) == []
