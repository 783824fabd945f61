"""Every key of the configuration, with its kind and default."""

from typing import Any, NamedTuple

from roundel.recipes.resnet.values import (
    Parser,
    boolean,
    choice,
    loss_scale,
    not_offered,
    number,
    path,
    text,
    whole,
)

IMAGENET_EXAMPLES = {"train_dataset": 1_281_167, "validation_dataset": 50_000}
DATASETS = tuple(IMAGENET_EXAMPLES)


class Setting(NamedTuple):
    parse: Parser
    #: None means off, or that the value follows from other settings or from the data.
    default: Any = None
    is_list: bool = False


def _section(name: str, settings: dict[str, Setting]) -> dict[str, Setting]:
    return {f"{name}.{key}": setting for key, setting in settings.items()}


_CLASSES = Setting(whole(2, 1_000_000), 1000)
_FRACTION = number(below=1)
_MODEL = Setting(choice("resnet", also={"resnet50": "resnet"}), "resnet")

_RUNTIME = {
    "distribution_strategy": Setting(
        choice("off", "one_device", "mirrored", "multi_worker_mirrored"), "mirrored"
    ),
    "num_gpus": Setting(whole(0), 1),
    "enable_xla": Setting(boolean, False),
    "loss_scale": Setting(loss_scale),
    "run_eagerly": Setting(boolean, False),
    "tpu": Setting(not_offered("Roundel does not run on TPUs")),
    "all_reduce_alg": Setting(text),
    "worker_hosts": Setting(not_offered("give the hosts to `roundel run` or mpirun")),
    "task_index": Setting(whole(-1), -1),
    "gpu_thread_mode": Setting(choice("global", "gpu_private", "gpu_shared")),
    "per_gpu_thread_count": Setting(whole(0, 1024), 0),
    "dataset_num_private_threads": Setting(whole(0, 1024)),
    "batchnorm_spatial_persistent": Setting(boolean, False),
}


def _dataset(split: str) -> dict[str, Setting]:
    return {
        "name": Setting(text, "imagenet2012"),
        "data_dir": Setting(path),
        "filenames": Setting(path, is_list=True),
        "builder": Setting(choice("records", "synthetic", "tfds"), "records"),
        "split": Setting(text, split),
        "image_size": Setting(whole(8, 4096), 224),
        "num_channels": Setting(whole(1, 3), 3),
        "num_classes": _CLASSES,
        "num_examples": Setting(whole(1)),
        "batch_size": Setting(whole(1, 2**20), 128),
        "use_per_replica_batch_size": Setting(boolean, True),
        "num_devices": Setting(whole(1), 1),
        "dtype": Setting(
            choice(
                *("float32", "bfloat16", "float16"),
                also={"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"},
            ),
            "float32",
        ),
        "one_hot": Setting(boolean, False),
        "mean_subtract": Setting(boolean, True),
        "standardize": Setting(boolean, True),
        "augmenter.name": Setting(choice("randaugment")),
        "augmenter.params.num_layers": Setting(whole(1, 10), 2),
        "augmenter.params.magnitude": Setting(whole(0, 30), 10),
        "shuffle_buffer_size": Setting(whole(1), 10_000),
        "file_shuffle_buffer_size": Setting(whole(1), 1024),
        "cache": Setting(boolean, False),
        "download": Setting(not_offered("prepare the data set first, with `tfds build`")),
        "skip_decoding": Setting(boolean, True),
        "tf_data_service": Setting(not_offered("each rank reads its own share of the files")),
    }


_OPTIMIZER = {
    "name": Setting(choice("momentum", "sgd", "rmsprop", "adam", "adamw", "lars"), "momentum"),
    "momentum": Setting(_FRACTION, 0.9),
    "decay": Setting(_FRACTION, 0.9),
    "epsilon": Setting(number(), 0.001),
    "nesterov": Setting(boolean, False),
    "beta_1": Setting(_FRACTION, 0.9),
    "beta_2": Setting(_FRACTION, 0.999),
    "moving_average_decay": Setting(_FRACTION, 0.0),
    "lookahead": Setting(boolean, False),
    "weight_decay": Setting(number()),
}

_LEARNING_RATE = {
    "name": Setting(
        choice("stepwise", "exponential", "cosine_with_warmup", "polynomial"), "stepwise"
    ),
    "initial_lr": Setting(number(), 0.1),
    "scale_by_batch_size": Setting(number(), 1 / 256),
    "warmup_epochs": Setting(number(), 5.0),
    "boundaries": Setting(number(), [30.0, 60.0, 80.0], is_list=True),
    "multipliers": Setting(number(), [each / 256 for each in (0.1, 0.01, 0.001, 0.0001)], True),
    "examples_per_epoch": Setting(whole(1)),
    "decay_epochs": Setting(number(least=0.001)),
    "decay_rate": Setting(_FRACTION),
    "staircase": Setting(boolean, False),
}

_TRAIN = {
    "epochs": Setting(whole(1, 9999), 90),
    "steps": Setting(whole(1)),
    "seed": Setting(whole(0), 0),
    "resume_checkpoint": Setting(boolean, True),
    "metrics": Setting(
        choice("accuracy", "top_5", also={"acc": "accuracy", "top_1": "accuracy"}),
        ["accuracy", "top_5"],
        is_list=True,
    ),
    "set_epoch_loop": Setting(boolean, False),
    "callbacks.enable_checkpoint_and_export": Setting(boolean, True),
    "callbacks.enable_tensorboard": Setting(boolean, True),
    "callbacks.enable_time_history": Setting(boolean, True),
    "callbacks.enable_backup_and_restore": Setting(boolean, False),
    "time_history.log_steps": Setting(whole(1), 100),
    "tensorboard.track_lr": Setting(boolean, True),
    "tensorboard.write_model_weights": Setting(boolean, False),
}

SETTINGS = {
    "mode": Setting(choice("train_and_eval", "export_only"), "train_and_eval"),
    "model_dir": Setting(path),
    "model_name": _MODEL,
    **_section("runtime", _RUNTIME),
    **_section("train_dataset", _dataset("train")),
    **_section("validation_dataset", _dataset("validation")),
    "model.name": _MODEL,
    "model.num_classes": _CLASSES,
    "model.model_params.num_classes": _CLASSES,
    "model.model_params.batch_size": Setting(whole(1)),
    "model.model_params.use_l2_regularizer": Setting(boolean, True),
    "model.model_params.rescale_inputs": Setting(boolean, False),
    "model.loss.name": Setting(
        choice("sparse_categorical_crossentropy", "categorical_crossentropy"),
        "sparse_categorical_crossentropy",
    ),
    "model.loss.label_smoothing": Setting(_FRACTION, 0.0),
    **_section("model.optimizer", _OPTIMIZER),
    **_section("model.learning_rate", _LEARNING_RATE),
    **_section("train", _TRAIN),
    "evaluation.epochs_between_evals": Setting(whole(1), 1),
    "evaluation.steps": Setting(whole(1)),
    "evaluation.skip_eval": Setting(boolean, False),
    "export.checkpoint": Setting(path),
    "export.destination": Setting(path),
}
