"""The examples and the code of docs/torch-tools.md. They run on a test host, for Gloo's ports."""

import contextlib
import copy
import io
import itertools
import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

from harness import LAUNCHER, ROOT, Job, environment, stop, under

EXAMPLES = ROOT / "examples"
BACKENDS = "roundel", "gloo"
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
ENV = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
STEPS_AN_EPOCH = 4

# Each run gets a port of its own, or a rank might reach the store of the one before.
ports = itertools.count(14000)


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"needs {module}")


needs_new_torch = pytest.mark.skipif(torch.__version__ < "2.7", reason="needs PyTorch 2.7")
RESUMING = [
    pytest.param("lightning_resume.py", marks=needs("lightning")),
    pytest.param("fsdp2_resume.py", marks=needs_new_torch),
]


def job_of(ranks, cluster):
    starter = cluster.on("a", LAUNCHER, "run", "-np", ranks)
    return Job(ranks, env=ENV, timeout=240, framework="torch", starter=starter)


@pytest.fixture(scope="module")
def pair(cluster):
    with job_of(2, cluster) as started:
        yield started


@pytest.fixture(scope="module")
def trio(cluster):
    with job_of(3, cluster) as started:
        yield started


def run(job, example, *arguments):
    """What rank 0 prints. Runs share their ranks, since importing takes most of their time."""
    command, port = [str(each) for each in (EXAMPLES / example, *arguments)], next(ports)

    def as_script():
        with (
            mock.patch.dict(os.environ, MASTER_PORT=str(port)),
            mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
            mock.patch.object(sys, "argv", command),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            runpy.run_path(command[0], run_name="__main__")
        return output.getvalue()

    return job.run(as_script)[0]


def torchrun(cluster, ranks, example, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*launcher, "--nproc-per-node", ranks, EXAMPLES / example, *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        cluster.on("a", *under([], command, ENV)), env=environment(), text=True, **pipes
    ) as process:
        try:
            output, errors = process.communicate(timeout=570)
        finally:
            stop(process)
    print(output)
    assert process.returncode == 0, errors
    return output


@pytest.fixture(scope="module")
def banking77():
    folder = Path(os.environ.get("ROUNDEL_TEST_DATA", os.devnull)) / "banking77"
    if not folder.is_dir():
        pytest.skip("ROUNDEL_TEST_DATA does not name a folder that holds banking77")
    return folder.resolve()


@pytest.fixture(scope="module")
def pretrained():
    """Its folder, since a test host has no route to the hub."""
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            path = hf_hub_download(PRETRAINED, name)
    except Exception as error:
        pytest.skip(f"cannot download {PRETRAINED}: {type(error).__name__}")
    return Path(path).parent


def scores_in(output, backend):
    found = re.search(rf"On 2 ranks of {backend}: test loss (\S+), accuracy (\S+)", output)
    assert found, output
    return float(found[1]), float(found[2])


@needs("transformers")
def test_the_trainer_fine_tunes_to_the_same_bits_as_on_gloo(pair, banking77, pretrained, tmp_path):
    from safetensors.torch import load_file

    scores, weights = {}, {}
    for backend in BACKENDS:
        flags = ["--backend", backend, "--model", pretrained, "--output", tmp_path / backend]
        flags += ["--samples=45", "--batch-size=6"]
        scores[backend] = scores_in(run(pair, "huggingface_trainer.py", banking77, *flags), backend)
        weights[backend] = load_file(tmp_path / backend / "model.safetensors")

    # A sum of two has only one order.
    assert_close(weights["roundel"], weights["gloo"], rtol=0, atol=0)
    assert scores["roundel"] == scores["gloo"]
    name = "encoder.layer.0.output.dense.weight"
    before = load_file(pretrained / "model.safetensors")[name]
    assert not torch.equal(weights["roundel"][f"bert.{name}"], before)


@needs("transformers")
def test_the_trainer_reads_a_spreadsheets_file_or_names_the_line(pair, tmp_path):
    saved, unquoted = tmp_path / "saved.csv", tmp_path / "unquoted.csv"
    saved.write_bytes(b'\xef\xbb\xbfText, Category\r\n"Hi, you", greeting \r\n,\r\n  \r\n')
    unquoted.write_text("text,category\nHello,greeting\nHi, you,greeting\n")

    def read():
        read_rows = runpy.run_path(str(EXAMPLES / "huggingface_trainer.py"))["read_rows"]
        assert read_rows(saved) == [{"text": "Hi, you", "category": "greeting"}]
        with pytest.raises(SystemExit, match=r"unquoted\.csv, line 3"):
            read_rows(unquoted)

    pair.run(read)


@pytest.mark.long
@needs("transformers")
def test_the_trainer_reaches_its_accuracy(cluster, banking77, pretrained, tmp_path):
    flags = ["--model", pretrained, "--output", tmp_path]
    output = torchrun(cluster, 2, "huggingface_trainer.py", banking77, *flags)
    assert scores_in(output, "roundel")[1] >= 0.7


@pytest.fixture(scope="module")
def shared():
    return runpy.run_path(str(EXAMPLES / "byte_model.py"))


@pytest.fixture(scope="module")
def text(shared, tmp_path_factory):
    """It ends within a batch."""
    length = STEPS_AN_EPOCH * shared["BATCH_SIZE"] * (shared["CONTEXT"] + 1) + 100
    path = tmp_path_factory.mktemp("text") / "text"
    path.write_bytes(shared["PYTHONS_HELP"].read_bytes()[:length])
    return path


@pytest.fixture(scope="module")
def one_process(shared, text):
    """The losses of two epochs on whole batches without a break, and the weights after them."""
    torch.manual_seed(0)
    model, windows = shared["ByteModel"](), shared["read_windows"](text)
    optimizer = torch.optim.AdamW(model.parameters(), shared["LEARNING_RATE"])
    sampler = DistributedSampler(windows, num_replicas=1, rank=0)
    losses = [0.0, 0.0]
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in DataLoader(windows, shared["BATCH_SIZE"], sampler=sampler):
            optimizer.zero_grad()
            (loss := model(batch)).backward()
            optimizer.step()
            losses[epoch] += loss.item() / STEPS_AN_EPOCH
    assert losses[1] < losses[0]
    return losses, model.state_dict()


def weights_after(epoch, folder):
    if (latest := folder / "latest.ckpt").exists():
        saved = torch.load(latest)
        assert saved["global_step"] == epoch * STEPS_AN_EPOCH
        return {name.removeprefix("model."): each for name, each in saved["state_dict"].items()}
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder / f"epoch-{epoch}", folder / "whole.pt")
    return torch.load(folder / "whole.pt")["model"]


def only_loss_in(output, epoch, ranks, backend):
    (line,) = re.findall(r"^Epoch .*", output, re.MULTILINE)
    heading, _, loss = line.partition(": loss ")
    assert heading == f"Epoch {epoch} on {ranks} ranks of {backend}"
    return float(loss)


def assert_same_training(actual, expected):
    """A step moves a weight by about 3e-3."""
    assert actual[0] == pytest.approx(expected[0], abs=2e-4)
    assert_close(actual[1], expected[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("example", RESUMING)
def test_three_ranks_resume_what_two_began(example, pair, trio, text, one_process, tmp_path):
    halfway, ends = {}, {}
    for backend in BACKENDS:
        folder, losses = tmp_path / backend, []
        for epoch, job in enumerate((pair, trio), start=1):
            flags = ["--backend", backend, "--text", text, "--epochs", epoch]
            losses.append(
                only_loss_in(run(job, example, folder, *flags), epoch, job.ranks, backend)
            )
            weights = weights_after(epoch, folder)
            halfway.setdefault(backend, weights)
        ends[backend] = losses, weights

    assert_close(halfway["roundel"], halfway["gloo"], rtol=0, atol=0)
    assert_same_training(ends["roundel"], ends["gloo"])
    assert_same_training(ends["roundel"], one_process)


@pytest.mark.long
@pytest.mark.parametrize("example", RESUMING)
def test_two_ranks_resume_what_three_began_under_torchrun(
    example, cluster, text, one_process, tmp_path
):
    losses = []
    for epoch, ranks in (1, 3), (2, 2):
        output = torchrun(cluster, ranks, example, tmp_path, "--text", text, "--epochs", epoch)
        losses.append(only_loss_in(output, epoch, ranks, "roundel"))
    assert_same_training((losses, weights_after(2, tmp_path)), one_process)


@pytest.mark.parametrize(
    "heading",
    [
        "DistributedDataParallel",
        pytest.param("Accelerate", marks=needs("accelerate")),
        pytest.param("Pipelining", marks=needs_new_torch),
    ],
)
def test_the_pages_code_takes_the_step_of_one_process(heading, pair):
    page = (ROOT / "docs" / "torch-tools.md").read_text()
    imports, code = (
        re.search(r"```python\n(.*?)```", each, re.DOTALL)[1]
        for each in (page, page.partition(f"\n## {heading}\n")[2])
    )

    def check():
        rank, loss_of = int(os.environ["RANK"]), torch.nn.functional.mse_loss
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        inputs, targets = torch.randn(2, 8, 3)
        loss_of((reference := copy.deepcopy(model))(inputs), targets).backward()
        torch.optim.SGD(reference.parameters(), 0.1).step()

        rows = list(zip(inputs, targets, strict=True))
        loader = {
            "DistributedDataParallel": DataLoader(rows[rank::2], 4),
            "Accelerate": DataLoader(rows, 4),
            "Pipelining": DataLoader(rows, 8),
        }[heading]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        given = {"model": model, "optimizer": optimizer, "loader": loader, "loss_of": loss_of}
        exec(imports + code, given)
        assert dist.get_backend() == "roundel"
        dist.destroy_process_group()
        assert_close(model[rank].state_dict(), reference[rank].state_dict())

    pair.run(check)
