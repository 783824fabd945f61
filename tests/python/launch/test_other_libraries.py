"""Scripts whose libraries know nothing of Roundel train one model under it, or fail."""

import sys
from importlib.util import find_spec

import pytest

from harness import launch, python_with, run_under
from launching import PACKAGE, ROUNDEL, lines_of
from namespaces import library_of

pytestmark = pytest.mark.timeout(300)

# Two steps on one batch of all 8 samples, which is the same however ranks divide them.
PROBLEM = """
import os, torch
torch.manual_seed(0)
x, y = torch.randn(8, 3), torch.randn(8, 1)

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(3, 1))
    def forward(self, x, y):
        return {"loss": (x @ self.weight - y).square().mean()}

def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)

def check(name, trained):
    optimizer = sgd(reference := Model())
    for _ in range(2):
        optimizer.zero_grad()
        reference(x, y)["loss"].backward()
        optimizer.step()
    torch.testing.assert_close(next(trained.parameters()), reference.weight)
    os.write(1, f"{name} is right\\n".encode())

def refused(function):
    try:
        function()
    except ValueError as error:
        os.write(1, f"{error}\\n".encode())

samples = [{"x": each, "y": label} for each, label in zip(x, y)]
"""

ACCELERATE = """
from accelerate import Accelerator, PartialState
assert PartialState().num_processes == 2
accelerator = Accelerator()
loader = torch.utils.data.DataLoader(samples, batch_size=4)
model, optimizer, loader = accelerator.prepare(model := Model(), sgd(model), loader)
for _ in range(2):
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
check("Accelerate", model)
"""

TRAINER = """
from transformers import Trainer, TrainingArguments
arguments = TrainingArguments(
    per_device_train_batch_size=4, num_train_epochs=2, lr_scheduler_type="constant", max_grad_norm=0
)
Trainer(model := Model(), arguments, train_dataset=samples, optimizers=(sgd(model), None)).train()
check("Trainer", model)
"""

TWICE_DISTRIBUTED = """
import sys
assert "roundel" not in sys.modules
import roundel.torch as hvd
hvd.init()
refused(lambda: accelerator.prepare(hvd.DistributedOptimizer(sgd(Model()))))
"""


@pytest.fixture
def on_two_ranks(run, cluster):
    def run_script(script):
        launcher = cluster.on("a", ROUNDEL, "run", "-np", 2)
        env = {"PYTHONPATH": ":".join([str(PACKAGE.parent), *sys.path]), "HF_HUB_OFFLINE": "1"}
        return run(python_with("torch"), "-c", PROBLEM + script, launcher=launcher, env=env)[
            0
        ].decode()

    return run_script


def test_hugging_face_with_default_arguments_trains_one_model(on_two_ranks):
    out = on_two_ranks(ACCELERATE + TRAINER + TWICE_DISTRIBUTED)
    assert out.count("Accelerate is right") == out.count("Trainer is right") == 2
    assert out.count("give it a plain optimizer in place of DistributedOptimizer") == 2


def test_accelerate_under_mpirun_needs_a_process_group(cluster):
    script = f"""{PROBLEM}
import roundel.torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
refused(lambda: Accelerator().prepare(sgd(Model())))
AcceleratorState._reset_state(reset_partial_state=True)
torch.distributed.init_process_group("roundel")
{ACCELERATE}"""
    mpirun = cluster.mpirun("mpich", {"a": 2}, library_of("mpich"))
    result = run_under(mpirun, script, timeout=240, framework="torch")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("would train a separate model on each of the 2 ranks") == 2
    assert result.stdout.count("Accelerate is right") == 2


@pytest.mark.long
@pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")
def test_lightning_trains_one_model_or_says_how(on_two_ranks):
    out = on_two_ranks("""
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()
    def training_step(self, batch):
        return self.model(**batch)
    def configure_optimizers(self):
        return sgd(self)

def fit(**options):
    trainer = lightning.Trainer(max_epochs=2, barebones=True, **options)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(samples, batch_size=4))
    check("Lightning", module)

refused(fit)
refused(lambda: lightning.Fabric().setup(model := Model(), sgd(model)))
fit(strategy="ddp", devices=2, num_nodes=1)
""")
    assert out.count("Lightning is set up for 1 of the job's 2 ranks") == 4
    assert out.count("Lightning is right") == 2


def test_the_users_own_sitecustomize_still_runs(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'user'")
    script = "import sys; print(sys.modules['sitecustomize'].OWNER, 'numpy' in sys.modules)"
    out, err = run("-np", 1, sys.executable, "-c", script, env={"PYTHONPATH": str(tmp_path)})
    assert (lines_of(0, out), err) == (["user False"], b"")


KERAS_2_REMEDY = "`pip install tf-keras` and set TF_USE_LEGACY_KERAS=1"
MISTAKES = """
import tensorflow as tf, keras
import roundel.keras as hvd
from roundel._core.keras_2_errors import is_one

def in_graph(function):
    return tf.function(function)()

def call_variables():
    optimizer.variables()

def use_private_method():
    optimizer._decayed_lr(tf.float32)

def judge(*mistakes):
    for mistake in mistakes:
        try:
            mistake()
        except Exception as error:
            print(is_one(error), end=" ")
    print()

hvd.init()
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam())
judge(
    call_variables,
    lambda: in_graph(call_variables),
    use_private_method,
    lambda: in_graph(use_private_method),
    lambda: tf.keras.optimizers.legacy.Adam(),
    lambda: tf.keras.optimizers.Adam(lr=0.1),
    lambda: tf.keras.experimental.CosineDecay,
    lambda: keras.callbacks.ModelCheckpoint("checkpoint-{epoch}"),
    lambda: model.save("folder"),
    lambda: model.fit(workers=2),
    lambda: tf.reduce_sum(keras.Input([1])),
)
judge(
    lambda: {}["label"],
    lambda: list()(),
    lambda: judge(unknown=1),
    lambda: None.shape,
    lambda: model(tf.ones([1, 5])),
    lambda: __import__("no_such_module"),
)
model.compile(optimizer, "mse", experimental_run_tf_function=False)
"""


def test_a_keras_2_script_is_told_of_tf_keras(tmp_path):
    (tmp_path / "train.py").write_text(MISTAKES)
    result = launch(
        1, "--no-prefix", python_with("tensorflow"), "train.py", cwd=tmp_path, timeout=240
    )
    assert result.stdout.splitlines() == ["True " * 11, "False " * 6], result.stderr
    assert "'experimental_run_tf_function'. This is Keras 3" in result.stderr.splitlines()[-1]
    assert result.stderr.splitlines()[-1].endswith(KERAS_2_REMEDY)


def test_so_is_one_that_fails_before_it_imports_roundel():
    result = launch(
        1, python_with("tensorflow"), "-c", "from keras.engine import base_layer", timeout=240
    )
    assert "No module named 'keras.engine'. This is Keras 3" in result.stderr.splitlines()[-1]
