"""Whichever way a model with shards is saved and loaded, it gets all its tables back or raises."""

import copy
import importlib

import numpy as np
import pytest

import roundel
from tests.python.embedding import kit

PLANS = {"tables": {}, "equal slices": {"row_slice_threshold": 1}}
KEYS = np.array([[70], [50]])


class WithTorch:
    ROUTES = "state_dict", "not strict", "pickle"

    def __init__(self, framework):
        self.torch, self.dmp = framework.torch, framework.dmp

    def model(self, layer, lookup):
        return self.torch.nn.ModuleList([layer, lookup, self.torch.nn.Linear(2, 2)])

    def parts(self, model):
        return model[0], model[1]

    def broadcast(self, model):
        self.dmp.broadcast_variables(model.state_dict())

    def save(self, route, model, path):
        self.torch.save(model if route == "pickle" else model.state_dict(), path)

    def load(self, route, model, path):
        stored = self.torch.load(path, weights_only=False)
        if route != "pickle":
            model.load_state_dict(stored, strict=route == "state_dict")
        return stored if route == "pickle" else copy.deepcopy(model)


class WithKeras:
    ROUTES = "weights.h5", "keras", "checkpoint", "set_weights"

    def __init__(self, framework):
        self.tf, self.keras, self.dmp = framework.tf, framework.keras, framework.dmp

    def model(self, layer, lookup):
        keys = self.keras.Input((1,), dtype="int64")
        joined = self.keras.layers.Add()(layer([lookup(keys)] * 3))
        return self.keras.Model(keys, self.keras.layers.Dense(1)(joined))

    def parts(self, model):
        return model.layers[2], model.layers[1]

    def broadcast(self, model):
        self.dmp.broadcast_variables(model.weights)

    def save(self, route, model, path):
        if route == "checkpoint":
            self.tf.train.Checkpoint(model=model).write(path)
        elif route == "set_weights":
            np.savez(path, *model.get_weights())
        else:
            (model.save if route == "keras" else model.save_weights)(f"{path}.{route}")

    def load(self, route, model, path):
        if route == "checkpoint":
            self.tf.train.Checkpoint(model=model).read(path).expect_partial()
        elif route == "set_weights":
            model.set_weights(list(np.load(f"{path}.npz").values()))
        elif route == "keras":
            return self.keras.models.load_model(f"{path}.keras")
        else:
            model.load_weights(f"{path}.{route}")
        return model


@pytest.fixture(params=["torch", "keras", pytest.param("keras2", marks=pytest.mark.long)])
def run(request, tmp_path):
    """Calls `function(framework, files, build, path)` on three ranks."""
    job, name = request.getfixturevalue(f"{request.param}_job"), request.param.rstrip("2")

    def on_rank(function):
        framework = importlib.import_module(f"tests.python.embedding.with_{name}")
        files = (WithTorch if name == "torch" else WithKeras)(framework)

        def build(seed, **options):
            framework.seed(seed)
            tables = [framework.table(6, 2, "sum") for _ in range(3)]
            layer = framework.dmp.DistributedEmbedding(tables, **options)
            return files.model(layer, framework.dmp.IntegerLookup(5))

        function(framework, files, build, lambda owner: f"{tmp_path}/of_{owner}")

    return lambda function: job.run(on_rank, function)


@pytest.mark.parametrize("plan", PLANS)
def test_one_ranks_file_is_not_enough_and_each_ranks_own_is(run, plan):
    def check(framework, files, build, path):
        rank, ids = roundel.rank(), [np.array([[1]])] * 3
        trained = build(0, **PLANS[plan])
        expected = files.parts(trained)[0].get_weights(all_ranks=True)
        for route in files.ROUTES:
            files.save(route, trained, path(rank))
            roundel.barrier()

            model = build(1, **PLANS[plan])
            framework.call(files.parts(model)[0], ids)
            model = files.load(route, model, path(0)) if rank == 0 else model
            files.broadcast(model)
            layer = files.parts(model)[0]
            with pytest.raises(
                Exception, match="rank 0 has loaded its embedding shards, but rank 1"
            ):
                framework.call(layer, ids)
            with pytest.raises(roundel.MismatchError, match="let each rank save and load its own"):
                layer.get_weights()
            model = files.load(route, model, path(rank)) if rank > 0 else model
            kit.assert_close(framework.call(files.parts(model)[0], ids), [t[1:2] for t in expected])
            kit.assert_close(files.parts(model)[0].get_weights(all_ranks=True), expected)

            model = build(2, **PLANS[plan])
            was_refused = False
            try:
                loaded = files.load(route, model, path(0))
                # A pickle on another rank raises by itself.
                model = loaded if rank == 0 or route != "pickle" else model
            except (ValueError, RuntimeError):
                was_refused = True
            refusals = roundel.allgather_object(was_refused)
            if route == "checkpoint" and any(refusals):
                # Under Keras 2, TensorFlow itself finds that the shapes differ.
                assert (plan, refusals) == ("tables", [False, True, True])
                continue
            assert not refusals[0]
            layer = files.parts(model)[0]
            with pytest.raises(roundel.MismatchError, match=r"has not|the same|lacks its"):
                layer.get_weights()
            layer.set_weights(expected)
            kit.assert_close(layer.get_weights(all_ranks=True), expected)

    run(check)


def test_one_ranks_file_serves_where_it_holds_all_that_has_changed(run):
    def check(framework, files, build, path):
        route, rank = files.ROUTES[0], roundel.rank()

        def look_up(model, keys):
            lookup = files.parts(model)[1]
            return framework.call(lambda each: [lookup(each[0])], [keys])[0].ravel().tolist()

        sharded, trained = build(0), build(0, data_parallel_threshold=99)
        resumed = build(1, data_parallel_threshold=99)
        look_up(trained, KEYS)
        look_up(resumed, KEYS + 1)
        if rank == 0:
            for source, target in ((sharded, sharded), (trained, resumed)):
                files.save(route, source, path(0))
                files.load(route, target, path(0))
        files.parts(sharded)[0].get_weights()
        files.broadcast(resumed)
        assert look_up(resumed, np.array([[50], [rank]])) == [2, 3 + rank]
        kit.assert_close(*(files.parts(each)[0].get_weights() for each in (resumed, trained)))

    run(check)


def test_files_of_different_steps_or_vocabularies_are_refused(run):
    def check(framework, files, build, path):
        route, rank, model = files.ROUTES[0], roundel.rank(), build(0)
        layer, lookup = files.parts(model)
        for step in range(2):
            if step == rank % 2:
                files.save(route, model, path(rank))
            framework.descend(layer, [[[1]]] * 3)
            framework.call(lambda each: [lookup(each[0])], [KEYS + step])
        files.load(route, model, path(rank))
        with pytest.raises(roundel.MismatchError, match="from after 0 and 1 backward passes"):
            layer.get_weights()
        with pytest.raises(Exception, match="IntegerLookup differ on ranks 0 and 1"):
            framework.call(lambda each: [lookup(each[0])], [KEYS])

    run(check)
