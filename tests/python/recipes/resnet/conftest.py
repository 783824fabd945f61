import pytest

from harness import Job
from small_disk import private_starter
from tests.python.recipes.resnet import support


@pytest.fixture(scope="session")
def job():
    with Job(
        ranks=2,
        env=support.TENSORFLOW,
        timeout=240,
        starter=private_starter(2),
        framework="tensorflow",
    ) as started:
        yield started


@pytest.fixture(scope="session")
def colours(job, tmp_path_factory):
    """Three classes of plain images. The files are uneven, and there is one for validation."""
    folder = tmp_path_factory.mktemp("colours")
    job.run(support.write_colours, folder, train=[40, 3, 22], validation=[23])
    return folder
