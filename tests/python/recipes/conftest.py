import shutil

import pytest

from harness import Job
from small_disk import private_starter
from tests.python.recipes import kit

QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "OMP_NUM_THREADS": "1", "KERAS_BACKEND": "tensorflow"}


@pytest.fixture(scope="package")
def pair():
    with Job(
        ranks=2, env=QUIET, timeout=300, starter=private_starter(2), framework="tensorflow"
    ) as job:
        yield job


@pytest.fixture(scope="package")
def single():
    with Job(ranks=1, env=QUIET, timeout=300, framework="tensorflow") as job:
        yield job


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("transfer")


@pytest.fixture(scope="package")
def convnet(root, pair):
    kit.on_root(pair, kit.write_convnet, root / "tiny-convnet")
    return root / "tiny-convnet"


@pytest.fixture(scope="package")
def bert(root):
    return kit.write_bert(root / "tiny-bert")


@pytest.fixture(scope="package")
def photos(root):
    return kit.write_photos(root / "photos")


@pytest.fixture(scope="package")
def untidy_photos(root, photos):
    """With a stray file, and two images that cannot be read."""
    folder = shutil.copytree(photos, root / "untidy")
    (folder / "LICENSE.txt").write_text("terms")
    (folder / "red" / "empty.JPG").touch()
    (folder / "blue" / "cut.png").write_bytes((folder / "blue" / "00.png").read_bytes()[:200])
    return folder


@pytest.fixture(scope="package")
def table(root):
    return kit.write_sentences(root / "sentences.csv")


@pytest.fixture(scope="package")
def catalog(root, pair):
    kit.on_root(pair, kit.write_catalog, root / "catalog")
    return root / "catalog"


@pytest.fixture
def train(convnet, photos, tmp_path):
    flags = "--model-name", convnet, "--dataset-dir", photos, "--output-dir", tmp_path
    return "train", *flags, "--batch-size", 4


@pytest.fixture(scope="package")
def image_run(root, pair, convnet, untidy_photos):
    return kit.on(
        pair,
        *("train", "--model-name", convnet, "--dataset-dir", untidy_photos, "--epochs", 4),
        *("--output-dir", root / "image-run", "--batch-size", 4, "--learning-rate", 0.005),
    )


@pytest.fixture(scope="package")
def text_run(root, pair, bert, table):
    return kit.on(
        pair,
        *("train", "--model_name", bert, "--dataset_dir", table.parent),
        *("--dataset_file", table.name, "--output_dir", root / "text-run", "--epochs", 3),
        *("--batch_size", 4, "--learning_rate", 0.003),
    )
