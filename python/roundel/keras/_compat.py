"""The private names of Keras on which the adapter relies, by the feature that needs them."""

from roundel._core.compat import Feature
from roundel.keras._version import BACKEND, IS_KERAS_3, keras

_KERAS = keras.__name__
_MODEL = f"{_KERAS}:Model"
_OPTIMIZER = f"{_KERAS}:optimizers.Optimizer"
_CHECKPOINT = f"{_KERAS}:callbacks.ModelCheckpoint"
_LOOKUP = f"{_KERAS}:layers.StringLookup"

# In Keras 3.
SEEDS = "keras.src.random.seed_generator"
_DATA_ADAPTERS = "keras.src.trainers.data_adapters.data_adapter_utils"
# In Keras 2.
GRAPH_TRAINING = f"{_KERAS}.src.engine.training_v1"

#: Whether the batches of one execution reach the train function as one item.
STACKS_BATCHES = BACKEND == "jax" and tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)

MODELS = Feature("listing a model's layers", has={_MODEL: "_flatten_layers"})
CHECKPOINTS = Feature(
    "ModelCheckpoint on several ranks",
    has={_CHECKPOINT: "_save_model"},
    uses={} if IS_KERAS_3 else {_CHECKPOINT: "_options"},
)
LOOKUP_LAYERS = Feature(
    "sharing the vocabulary of a lookup layer",
    has={_LOOKUP: "_lookup_table_from_tokens"},
    uses={_LOOKUP: "_frozen_vocab_size"},
)
LARS = Feature(
    "LARS",
    has={_OPTIMIZER: "_apply_weight_decay _use_weight_decay"},
    uses={_OPTIMIZER: "_get_variable_index"} if IS_KERAS_3 else {},
)
RESUMING_TF_DATA = Feature(
    "resuming an epoch of a tf.data pipeline",
    has={"tensorflow:data.Dataset": "_functions _inputs"},
)

if IS_KERAS_3:
    TRAINING = Feature(
        "distributed training with Keras",
        has={_OPTIMIZER: "_var_key"},
        uses={
            _OPTIMIZER: "_learning_rate _trainable_variables _trainable_variables_indices "
            "_variables",
            _MODEL: "_jax_state _jax_state_synced" if BACKEND == "jax" else "",
        },
    )
    BACKUPS = Feature("BackupAndRestore on several ranks", uses={_MODEL: "_initial_epoch"})
    ELASTIC = Feature(
        "an elastic Keras state",
        has={
            SEEDS: "global_seed_generator",
            _DATA_ADAPTERS: "super_batch_iterator" if STACKS_BATCHES else "",
        },
    )
else:
    _LEGACY = f"{_KERAS}:optimizers.legacy.Optimizer"
    TRAINING = Feature(
        "distributed training with Keras",
        has={
            _LEGACY: "_compute_gradients _create_all_weights _get_hyper",
            GRAPH_TRAINING: "Model",
        },
        uses={
            _OPTIMIZER: "_built _index_dict _learning_rate _unique_id",
            _LEGACY: "_hyper _name _slots",
            f"{_KERAS}:optimizers.RMSprop": "_momentums",
            f"{_KERAS}:mixed_precision.LossScaleOptimizer": "_loss_scale",
        },
    )
    BACKUPS = Feature(
        "BackupAndRestore on several ranks",
        has={_MODEL: "_maybe_load_initial_counters_from_ckpt"},
        uses={_MODEL: "_training_state"},
    )
    ELASTIC = Feature("an elastic Keras state", uses={_MODEL: "_steps_per_execution"})

#: No result depends on these.
UNCHECKED = ("_supports_tf_logs",)  # Saves Keras 2 time.
