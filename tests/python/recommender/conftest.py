import pytest

from tests.python.recommender.support import make_data


@pytest.fixture(autouse=True)
def _in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="module")
def _without_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session")
def one_hot(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("one_hot"))


@pytest.fixture(scope="session")
def ragged(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("ragged"), longest=3)
