"""Whole commands in fresh processes, full-size architectures, and pretrained weights."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from harness import ROOT, environment
from tests.python.recipes import kit

pytestmark = pytest.mark.long

SCRIPT = ROOT / "examples" / "run_train_tf.py"
FEATURES = ROOT / "benchmarks" / "recipes" / "features.py"
B1_URL = "https://tfhub.dev/google/efficientnet/b1/feature-vector/1"


def require_model(repository):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        pytest.skip(f"cannot download {repository}: {type(error).__name__}")


def write_application(name, folder):
    """An EfficientNet of random weights whose features tell colours apart, whatever the seed.

    As initialised it is chaotic, and an image's noise decides its features. This one is nearly
    linear, and has statistics that keep the features from fading to nothing.
    """
    import keras

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(
        include_top=False, weights=None, input_shape=(32, 32, 3)
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            if "project" not in layer.name:  # An activation follows, which is straight out there.
                layer.beta.assign(np.full(layer.beta.shape, 6.0))
        elif isinstance(layer, keras.layers.DepthwiseConv2D):  # Averages the noise away.
            layer.kernel.assign(np.ones(layer.kernel.shape))
        elif layer.name.endswith("_se_expand"):  # Holds the gates still.
            layer.kernel.assign(np.zeros(layer.kernel.shape))
    random = np.random.default_rng(0)
    images = [kit.coloured(colour, random, (32, 32)) for colour in [*kit.COLOURS.values()] * 16]
    model(np.array(images, "float32"), training=True)
    folder.mkdir()
    model.save_weights(folder / "random.weights.h5")


def test_tlt_on_two_hosts(cluster, pair, catalog, tmp_path):
    kit.on_root(pair, write_application, "EfficientNetB0", tmp_path / "weights")
    (tmp_path / "hostfile").write_text("a\nb\nc\n")
    command = (
        *(
            *kit.TLT,
            "train",
            "-f",
            "tensorflow",
            "--dataset-dir",
            catalog,
            "--output-dir",
            tmp_path,
        ),
        *("--dataset-name", "cifar10", "--model-name", "efficientnet_b0", "--distributed"),
        *("--hostfile", tmp_path / "hostfile", "--nnodes", 2, "--nproc_per_node", 2),
        *("--weights", tmp_path / "weights", "--image-size", 32, "--use_horovod"),
    )
    sent = cluster.traffic("b").sent
    result = kit.shell(*cluster.on("a", *command), timeout=500)
    metrics = result.metrics
    assert result.saved == tmp_path / "efficientnet_b0" / "1"
    assert (metrics["ranks"], metrics["train_samples"], metrics["val_samples"]) == (4, 18, 6)
    assert metrics["val_accuracy"] > 0.6
    assert cluster.traffic("b").sent - sent > 1280 * 10 * 4  # The head's gradient.
    assert "\nNumber of nodes: 2\nNumber of processes per node: 2\n" in result.out


def test_the_script_with_a_tf_hub_url_under_mpirun(cluster, pair, catalog, tmp_path):
    kit.on_root(pair, write_application, "EfficientNetB1", tmp_path / "weights")
    result = kit.shell(
        *cluster.mpirun("openmpi", {"a": 2}, {"PYTHONPATH": environment()["PYTHONPATH"]}),
        *(sys.executable, SCRIPT, "--use_case", "image_classification", "--model_name", B1_URL),
        *("--dataset_name", "cifar10", "--dataset_dir", catalog, "--output_dir", tmp_path),
        *("--image-size", 32, "--epochs", 30, "--weights", tmp_path / "weights"),
    )
    assert result.metrics["val_accuracy"] > 0.6
    first, *_, last = result.metrics["history"]
    assert last["loss"] < first["loss"] / 10
    assert result.out.count("******Distributed Training*****") == 2
    assert "TF Hub model: efficientnet_b1" in result.out
    assert f"Weights: {tmp_path / 'weights'}" in result.out
    assert "Effective learning rate: 0.0113137 " in result.out


def test_bert_base_under_the_launcher(catalog, tmp_path):
    require_model("google-bert/bert-base-uncased")
    result = kit.shell(
        *(*kit.ROUNDEL, "run", "-np", 2, "--no-prefix", sys.executable, SCRIPT),
        *("--use_case", "text_classification", "--model_name", "bert-base-uncased"),
        *("--hf_bert_tokenizer", "bert-base-uncased", "--dataset_name", "imdb_reviews"),
        *("--dataset_dir", catalog, "--output_dir", tmp_path, "--batch_size", 4, "--epochs", 2),
        timeout=550,
    )
    assert "Parameters: 109,482,240 trained" in result.out
    assert result.metrics["val_accuracy"] >= 0.9


@pytest.mark.parametrize("name", ["ResNet50", "DenseNet121", "MobileNet", "ConvNeXtTiny"])
def test_applications_get_their_own_preprocessing_and_are_saved(single, name, tmp_path):
    def error():
        import keras

        from roundel.recipes.models import building
        from roundel.recipes.models.network import ModelOptions

        options = ModelOptions(name, weights="random", image_size=32)
        network = building.build(building.identify(options, None), options, classes=2)
        network.whole.save(tmp_path / "model.keras")
        features = keras.saving.load_model(tmp_path / "model.keras").get_layer("features")
        backbone = next(each for each in features.layers if isinstance(each, keras.Model))
        family = {"ResNet50": "resnet", "DenseNet121": "densenet", "ConvNeXtTiny": "convnext"}
        module = getattr(keras.applications, family.get(name, "mobilenet"))
        pixels = network.synthetic_batch(2).astype("float32")
        theirs = np.mean(backbone(module.preprocess_input(pixels.copy())), axis=(1, 2))
        return np.abs(features(pixels) - theirs).max() / np.abs(theirs).max()

    assert kit.on_root(single, error) < 1e-4


def test_a_killed_command_leaves_no_rank_and_resumes(convnet, photos, tmp_path):
    command = (
        *(*kit.ROUNDEL, "train", "--model-name", convnet, "--dataset-dir", photos),
        *("--output-dir", tmp_path, "--batch-size", 2, "-np", 2),
    )
    words = [*map(str, command), "--epochs", "100000"]
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, text=True) as first:
        assert any(line.startswith("Epoch 3/") for line in first.stdout)
        first.send_signal(signal.SIGKILL)
        first.stdout.read()  # This ends when the launcher, and so every rank, has gone.
    resumed = kit.shell(*command, "--epochs", 300)
    assert "Resuming after epoch" in resumed.out
    assert "Epoch 1/" not in resumed.out
    assert [each["epoch"] for each in resumed.metrics["history"]] == list(range(1, 301))


def test_an_image_model_loads_without_roundel_or_keras_hub(image_run):
    program = f"""
import sys
sys.modules["roundel"] = sys.modules["keras_hub"] = None
import keras, numpy
model = keras.saving.load_model({str(image_run.saved / "model.keras")!r})
print(model.predict(numpy.full((1, 50, 52, 3), {kit.COLOURS["green"]}), verbose=0).argmax())
"""
    assert kit.shell(sys.executable, "-c", program).out == "1\n"


def test_weights_in_the_older_format(pair, bert, table, text_run, tmp_path):
    older = shutil.copytree(bert, tmp_path / "older")
    program = """
import sys, safetensors.torch, torch
torch.save(safetensors.torch.load_file(sys.argv[1]), sys.argv[2])
"""
    files = older / "model.safetensors", older / "pytorch_model.bin"
    assert kit.shell(sys.executable, "-c", program, *files).status == 0
    files[0].unlink()
    result = kit.shell(
        *(*kit.ROUNDEL, "train", "--model-name", older, "--dataset-file", table, "-np", 2),
        *("--output-dir", tmp_path / "out", "--epochs", 3, "--batch-size", 4, "--lr", 0.003),
        env={"HF_HOME": str(tmp_path / "cache")},
    )
    assert result.metrics["loss"] == pytest.approx(text_run.metrics["loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("repository", "limit"),
    [
        ("timm/resnet18.a1_in1k", 1e-4),
        ("facebook/dinov2-small", 1e-3),
        ("google/vit-base-patch16-224", 1e-3),
        ("sentence-transformers/all-MiniLM-L6-v2", 1e-2),
        ("distilbert/distilbert-base-uncased", 1e-3),
        ("FacebookAI/roberta-base", 1e-3),
    ],
)
def test_features_match_timm_and_transformers(repository, limit):
    require_model(repository)
    result = kit.shell(sys.executable, FEATURES, repository)
    assert result.status == 0, result.err
    assert json.loads(result.out.splitlines()[-1])["relative_error"] < limit


@pytest.mark.parametrize("framework", ["tensorflow", "pytorch", "jax"])
def test_real_predictions_do_not_depend_on_ranks_or_cores(tmp_path, framework):
    require_model("timm/resnet18.a1_in1k")
    flowers = kit.real_data("flowers")
    trained = kit.shell(
        *(*kit.ROUNDEL, "train", "--model-name", "timm/resnet18.a1_in1k", "--image-size", 96),
        *("--dataset-dir", flowers, "--output-dir", tmp_path, "--epochs", 10, "-f", framework),
    )
    assert trained.metrics["val_accuracy"] > 0.6
    for name, flags in (("one.csv", ()), ("two.csv", ("-np", 2))):
        files = "--input", flowers / "roses", "--output", tmp_path / name
        assert (
            kit.shell(*kit.ROUNDEL, "predict", "--model-dir", trained.saved, *files, *flags).status
            == 0
        )
    assert (tmp_path / "one.csv").read_bytes() == (tmp_path / "two.csv").read_bytes()
