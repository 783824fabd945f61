"""The trainer against a float64 PyTorch model that is written from the published definitions."""

import math
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.python.recommender.support import (
    arrays,
    assert_same,
    make_data,
    progress,
    results,
    run,
    trained,
)


class Reference:
    def __init__(self, weights, multiply=torch.matmul):
        self.weights = {
            name: torch.tensor(values, dtype=torch.float64, requires_grad=True)
            for name, values in weights.items()
            if not name.endswith(("_m", "_v"))
        }
        self.multiply = multiply

    def layers(self, pattern):
        return list(
            takewhile(lambda n: f"{n}_kernel" in self.weights, map(pattern.format, count()))
        )

    def dense(self, name, x):
        return self.multiply(x, self.weights[f"{name}_kernel"]) + self.weights.get(
            f"{name}_bias", 0
        )

    def logits(self, batch):
        def pad(x):
            return functional.pad(x, (0, max(8 - x.shape[1], -x.shape[1] % 8)))

        x = pad(torch.tensor(batch.numerical, dtype=torch.float64))
        for name in self.layers("bottom_{}"):
            x = self.dense(name, x).relu()
        vectors = [x]
        for index, bags in enumerate(batch.bags):
            ids = torch.tensor(np.concatenate(bags))
            starts = torch.tensor(np.cumsum([0, *map(len, bags[:-1])]))
            table = self.weights[f"feature_{index}"]
            vectors.append(functional.embedding_bag(ids, table, starts, mode="sum"))
        if crosses := self.layers("cross_{}_u"):
            x = first = torch.cat(vectors, 1)
            for name in crosses:
                x = first * self.dense(name[:-1] + "v", self.dense(name, x)) + x
        else:
            pairs = [(a * b).sum(1, True) for i, a in enumerate(vectors) for b in vectors[:i]]
            x = torch.cat([x, *pairs], 1)
        *hidden, last = self.layers("top_{}")
        x = pad(x)
        for name in hidden:
            x = self.dense(name, x).relu()
        return self.dense(last, x)[:, 0]

    def differentiate(self, batch):
        labels = torch.tensor(batch.labels, dtype=torch.float64)
        loss = functional.binary_cross_entropy_with_logits(self.logits(batch), labels)
        gradients = torch.autograd.grad(loss, list(self.weights.values()))
        return loss.item(), {n: g.numpy() for n, g in zip(self.weights, gradients, strict=True)}


class RoundedProduct(torch.autograd.Function):
    """Both factors of each of the three products are bfloat16."""

    @staticmethod
    def forward(context, x, kernel):
        context.factors = x, kernel = x.bfloat16().double(), kernel.bfloat16().double()
        return x @ kernel

    @staticmethod
    def backward(context, gradient):
        (x, kernel), gradient = context.factors, gradient.bfloat16().double()
        return gradient @ kernel.T, x.T @ gradient


def first_step(data, network, **flags):
    """The initial weights, and the loss and gradients that one step of SGD reveals."""
    flags |= {"optimizer": "sgd", "learning_rate": 256}
    before = trained(data, network, max_steps=0, **flags)
    result = run(data, network, max_steps=1, save_checkpoint_path="after", **flags)
    gradients = {name: (before[name] - after) / 256 for name, after in arrays("after").items()}
    return before, progress(result, "loss")[0], gradients


def check_first_step(data, network, **flags):
    weights, loss, gradients = first_step(data, network, **flags)
    batch = data.train[: flags.get("batch_size", 37)]
    expected_loss, expected = Reference(weights).differentiate(batch)
    assert loss == pytest.approx(expected_loss, abs=2e-6)
    assert all(np.any(gradient) for gradient in expected.values())
    assert_same(gradients, expected, 1e-4)


@pytest.mark.parametrize("network", ["dlrm", "dcnv2"])
@pytest.mark.parametrize("source", ["one_hot", "ragged"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_loss_and_gradients(request, network, source, ranks):
    check_first_step(request.getfixturevalue(source), network, np=ranks)


@pytest.mark.parametrize("network", ["dlrm", "dcnv2"])
def test_layers_and_batches_larger_than_every_block(tmp_path, network):
    data = make_data(tmp_path / "data", (5000, 9), numerical=13, sizes=(2100, 4))
    shape = {"bottom_mlp_dims": "20,70", "top_mlp_dims": "560,30,1", "embedding_dim": 70}
    check_first_step(data, network, batch_size=2100, intra_op_parallelism=3, **shape)


@pytest.mark.parametrize("network", ["dlrm", "dcnv2"])
@pytest.mark.parametrize(("tables", "numerical"), [((9, 4), 0), ((), 9)])
def test_one_kind_of_feature_is_enough(tmp_path, network, tables, numerical):
    data = make_data(tmp_path / "data", tables, numerical)
    weights, _, gradients = first_step(data, network, embedding_dim=10, np=2)
    assert_same(gradients, Reference(weights).differentiate(data.train[:37])[1], 1e-4)


def has_bfloat16():
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@pytest.mark.parametrize("network", ["dlrm", "dcnv2"])
@pytest.mark.parametrize("flag", ["emulate_bf16", "amp"])
def test_bfloat16_rounds_the_factors_of_every_product(ragged, network, flag):
    if flag == "amp" and not has_bfloat16():
        pytest.skip("this CPU has no bf16 instructions")
    weights, loss, gradients = first_step(ragged, network, **{flag: True})
    batch = ragged.train[:37]
    expected_loss, expected = Reference(weights, RoundedProduct.apply).differentiate(batch)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_same(gradients, expected, 5e-4)
    with pytest.raises(AssertionError):
        assert_same(gradients, Reference(weights).differentiate(batch)[1], 5e-4)


def test_amp_says_so_where_the_cpu_lacks_it(one_hot):
    limit = {"DNNL_MAX_CPU_ISA": "AVX2"}
    result = run(one_hot, amp=True, env=limit, save_checkpoint_path="amp")
    assert "--amp has no effect: this CPU has no bf16" in result.stderr
    assert_same(arrays("amp"), trained(one_hot))


@pytest.mark.parametrize("network", ["dlrm", "dcnv2"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_three_epochs_follow_the_schedule_and_the_optimizer(ragged, network, optimizer):
    flags = {"optimizer": optimizer, "learning_rate": 0.02, "beta1": 0.8, "beta2": 0.95}
    flags |= {"warmup_steps": 2, "decay_start_step": 3, "decay_steps": 4, "epochs": 3}
    reference = Reference(trained(ragged, network, max_steps=0, **flags))
    result = run(ragged, network, save_checkpoint_path="out", **flags)

    # The rate does not rise again after its decay.
    rates = 0.02 * np.array([0, 1 / 2, 1, 1, 9 / 16, 4 / 16, 1 / 16, 0, 0])
    assert progress(result, "learning_rate") == pytest.approx(rates)
    assert "the learning rate is 0 after step 7 of 9" in result.stderr
    state = {name: weight.detach().numpy() for name, weight in reference.weights.items()}
    if optimizer == "adam":
        state |= {f"{name}_{m}": np.zeros_like(w) for name, w in state.items() for m in "mv"}
    losses = []
    for step, rate in enumerate(rates):
        batch = ragged.train[step % 3 * 37 : (step % 3 + 1) * 37]
        loss, gradients = reference.differentiate(batch)
        losses.append(loss)
        for name, gradient in gradients.items():
            if optimizer == "sgd":
                state[name] -= rate * gradient
                continue
            rows = slice(None)
            if name.startswith("feature_"):
                rows = np.unique(np.concatenate(batch.bags[int(name[8:])]))
            m, v = state[f"{name}_m"], state[f"{name}_v"]
            m[rows] = 0.8 * m[rows] + 0.2 * gradient[rows]
            v[rows] = 0.95 * v[rows] + 0.05 * gradient[rows] ** 2
            corrected = rate * math.sqrt(1 - 0.95 ** (step + 1)) / (1 - 0.8 ** (step + 1))
            state[name][rows] -= corrected * m[rows] / (np.sqrt(v[rows]) + 1e-7)
    assert progress(result, "loss") == pytest.approx(losses, abs=1e-5)
    assert_same(arrays("out"), state, 2e-4)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("mode", ["train", "eval", "inference"])
def test_every_test_row_is_scored_in_order(ragged, mode, ranks):
    reference = Reference(trained(ragged))
    restore = None if mode == "train" else "out"
    flags = {"restore_checkpoint_path": restore, "predictions": "scores", "auc_thresholds": 500}
    run(ragged, mode=mode, np=ranks, **flags)

    # The last batch has two rows, so one of three ranks has none.
    expected, labels = reference.logits(ragged.test).sigmoid().detach().numpy(), ragged.test.labels
    np.testing.assert_allclose(np.loadtxt("scores"), expected, atol=1e-6)
    called = expected > np.array([-1e-7, *np.arange(1, 499) / 499, 1 + 1e-7])[:, None]
    true, false = called[:, labels].mean(1), called[:, ~labels].mean(1)
    assert results()["auc"] == pytest.approx(np.sum(-np.diff(false) * (true[1:] + true[:-1]) / 2))
    if mode != "inference":
        loss = -np.log(np.where(labels, expected, 1 - expected)).mean()
        assert results()["test_loss" if restore else "validation_loss"] == pytest.approx(loss, 1e-5)


def test_initial_distributions(tmp_path):
    data = make_data(tmp_path / "data", (4000, 4000), sizes=(4, 4))
    shape = {"bottom_mlp_dims": "2000,32", "embedding_dim": 32, "cross_layer_projection_dim": 96}
    weights = trained(data, "dcnv2", max_steps=0, np=2, row_slice_threshold=1, **shape)

    glorot = math.sqrt(2 / (8 + 2000))
    assert weights["bottom_0_kernel"].std() == pytest.approx(glorot, 0.03)
    assert np.abs(weights["bottom_0_kernel"]).max() == pytest.approx(2 * glorot / 0.8796, 0.01)
    assert weights["bottom_0_bias"].std() == pytest.approx(2000**-0.5, 0.06)
    assert np.abs(weights["bottom_0_bias"]).max() > 2.5 * 2000**-0.5
    assert weights["cross_0_u_kernel"].std() == pytest.approx(0.05 * 0.8796, 0.03)
    assert not weights["cross_0_v_bias"].any()
    # The bound comes from the whole table's rows, not from a slice's.
    table = weights["feature_0"] * math.sqrt(4000)
    quantiles = np.linspace(0, 1, 9)
    np.testing.assert_allclose(np.quantile(table, quantiles), 2 * quantiles - 1, atol=0.01)
    for a, b in [
        (weights["cross_0_u_kernel"], weights["cross_0_v_kernel"]),
        (weights["feature_0"], weights["feature_1"]),
        (table[1:], table[:-1]),
        (table[:, 1:], table[:, :-1]),
    ]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.04
