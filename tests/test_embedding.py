"""Inside other JAX programs: networks with state, meshes, padding and export."""

import collections

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from flax.core import FrozenDict
from helpers import chain_data, cpu_mesh, graph_of, noisy_examples, padded_potentials, tagger, zeros
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import approx

import latentsp as lsp
from latentsp.algorithms import adjoints

pytestmark = pytest.mark.usefixtures("standard_promotion")


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, is_training):
        x = nn.BatchNorm(not is_training, momentum=0.8, axis_name="batch")(x)
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=not is_training)(x))


def with_linen():
    def model(variables, x, key):
        rngs, is_training = {} if key is None else {"dropout": key}, key is not None
        unary, state = Linen().apply(variables, x, is_training, rngs=rngs, mutable="batch_stats")
        return {"unary": unary}, state

    variables = Linen().init(jax.random.key(0), jnp.zeros((5, 3)), False)
    return model, variables, lambda v: v["batch_stats"]["BatchNorm_0"]["var"]


def import_nnx():
    """Flax 0.12.12 cannot import it on JAX 0.12."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def with_nnx():
    nnx = import_nnx()

    class Nnx(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(3, momentum=0.8, axis_name="batch", rngs=rngs)
            self.drop, self.out = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)

    structure, variables = nnx.split(Nnx(nnx.Rngs(0)))

    def model(variables, x, key):
        net = nnx.merge(structure, variables, copy=True)
        x = net.drop(net.norm(x, key is None), deterministic=key is None, rngs=key)
        return {"unary": net.out(x)}, nnx.state(net)

    return model, variables, lambda v: v["norm"]["var"][...]


def with_equinox():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", momentum=0.8, mode="batch")
    layers = norm, eqx.nn.Dropout(0.1), eqx.nn.Linear(3, 3, key=jax.random.key(0))
    arrays, rest = eqx.partition(layers, eqx.is_array)

    def model(variables, x, key):
        norm, drop, out = eqx.combine(variables[0], rest)
        x, state = norm(x.T, variables[1], inference=key is None)
        return {"unary": jax.vmap(out)(drop(x.T, key=key, inference=key is None))}, state

    return model, (arrays, state), lambda v: v[1].get(norm.batch_state_index)[1]


@pytest.mark.parametrize("network", [with_linen, with_nnx, with_equinox])
def test_running_statistics_are_carried_and_never_trained(network, tmp_path):
    (model, variables, variance), (x, y) = network(), noisy_examples([5] * 40, hidden=0)
    x = 3 * np.array(x) + 10
    data, options = lsp.dataset(lsp.chain(5, 3), x, y), {"optimizer": optax.adam(0.05)}
    fit = lsp.train(model, variables, data, max_steps=40, **options)
    np.testing.assert_allclose(variance(fit.params), x.var((0, 1)), rtol=0.02)
    assert np.mean(np.equal(lsp.predict(model, fit.params, data), y)) > 0.65

    lsp.save(tmp_path / "half", lsp.train(model, variables, data, max_steps=5, **options))
    half = lsp.load(tmp_path / "half", like=variables)
    resumed = lsp.train(model, half.params, data, max_steps=35, state=half.state, **options)
    np.testing.assert_array_equal(variance(resumed.params), variance(fit.params))


class WithConstants(nn.Module):
    @nn.compact
    def __call__(self, x):
        scale = self.variable("constants", "scale", lambda: jnp.full(3, 2.0)).value
        self.variable("tables", "ids", lambda: jnp.array([2**24 + 1]))
        return nn.Dense(3, name="cache")(x * scale) + nn.Dense(3, name="batch_stats")(x)


def test_linens_collections_are_frozen_and_its_layers_trained_whatever_their_names():
    def model(variables, x):
        own = {name: variables[name] for name in ("params", "constants", "tables")}
        return {"unary": WithConstants().apply(own, x), "edges": variables["cache"]}

    def by_hand(weights, x):
        return model(variables | weights, x)

    data = chain_data([4] * 6)
    variables = WithConstants().init(jax.random.key(0), jnp.zeros((4, 3))) | {"cache": np.eye(3)}
    weights = {name: variables[name] for name in ("params", "cache")}
    fit = lsp.train(model, variables, data, optimizer=optax.sgd(0.1), max_steps=1)

    def objective(weights):
        x, y = map(np.array, noisy_examples([4] * 6))
        losses = jax.vmap(lambda x, y: lsp.loss(lsp.chain(4, 3), by_hand(weights, x), y))(x, y)
        return losses.sum() + optax.tree.norm(weights, squared=True) / 2

    expected = optax.tree.add_scale(weights, -0.1, jax.jit(jax.grad(objective))(weights))
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), fit.params, variables | expected
    )
    assert fit.params["tables"]["ids"] == 2**24 + 1


def test_a_state_with_nowhere_to_go_is_refused():
    with pytest.raises(ValueError, match="no running statistics"):
        lsp.train(lambda w, x: (tagger(w, x), {"mean": x}), zeros(), chain_data(), batch_size=2)


def nnx_state(values):
    return import_nnx().State(values)


@pytest.mark.parametrize("kind", [FrozenDict, collections.OrderedDict, nnx_state])
def test_saved_trees_are_matched_by_name(kind, tmp_path):
    lsp.save(tmp_path / "w", kind({"a": np.zeros(2), "b": np.ones(2)}))
    loaded = lsp.load(tmp_path / "w", like=kind({"b": np.empty(2), "a": np.empty(2)}))
    assert loaded["a"].tolist() == [0, 0] and loaded["b"].tolist() == [1, 1]
    with pytest.raises(ValueError, match="names.*'b'.*'c'"):
        lsp.load(tmp_path / "w", like=kind({"a": np.empty(2), "c": np.empty(2)}))


def batch_loss(table, unaries, labels, masks):
    def one(unary, labels, mask):
        chain = lsp.loss(lsp.sequence(mask, 2), {"unary": unary, "edges": table}, labels)
        potentials = {"unary": unary, "vertical": table}
        return chain + lsp.loss(lsp.grid((2, 2), 2), potentials, labels, counting="trw")

    return jax.vmap(one)(unaries, labels, masks).sum()


def test_losses_run_on_explicit_meshes_and_inside_shard_map():
    rng, mesh = np.random.default_rng(0), cpu_mesh(4)
    batch = rng.normal(size=(4, 4, 2)), rng.integers(-1, 2, (4, 4)), rng.random((4, 4)) < 0.8
    table, sharded = np.eye(2), jax.device_put(batch, NamedSharding(mesh, P("data")))
    by_hand = jax.shard_map(
        lambda *own: jax.lax.psum(batch_loss(*own), "data"),
        mesh=mesh,
        in_specs=(P(), *[P("data")] * 3),
        out_specs=P(),
    )
    explicit, manual = (jax.jit(jax.grad(f))(table, *sharded) for f in (batch_loss, by_hand))
    np.testing.assert_allclose(explicit, manual, atol=1e-3)
    np.testing.assert_allclose(explicit, jax.jit(jax.grad(batch_loss))(table, *batch), atol=1e-3)


def test_training_takes_its_mesh_under_set_mesh():
    mesh, options = cpu_mesh(4), {"optimizer": optax.sgd(0.1), "max_steps": 2}
    data = chain_data([4] * 6)
    plain = lsp.train(tagger, zeros(), data, **options)
    with jax.set_mesh(mesh):
        spread = lsp.train(tagger, zeros(), data, mesh=mesh, **options)
    np.testing.assert_allclose(spread.objective, plain.objective, rtol=1e-5)


def test_padded_graphs_take_each_examples_own_arrays():
    sizes = 4, 6, 4
    graphs, (x, y) = [lsp.chain(n, 3) for n in sizes], noisy_examples(sizes)
    options = {"optimizer": optax.sgd(0.1), "max_steps": 2}
    plain, padded = (lsp.dataset(own, x, y) for own in (graphs, lsp.pad_graphs(graphs)))
    expected, fit = (lsp.train(tagger, zeros(), data, **options) for data in (plain, padded))
    np.testing.assert_allclose(fit.objective, expected.objective, rtol=1e-5)
    for guess, labels in zip(lsp.predict(tagger, fit.params, padded, evidence=y), y, strict=True):
        np.testing.assert_array_equal(np.where(labels < 0, -1, guess), labels)
    with pytest.raises(ValueError, match="example 1"):
        lsp.dataset(lsp.pad_graphs(graphs), x, [y[0]] * 3)


def ring(size, seed=0):
    return oracles.Model([2] * size, {"edges": [(i, (i + 1) % size) for i in range(size)]}, seed)


@pytest.mark.parametrize("prepare", [lambda graph: graph, lsp.junction_tree])
def test_new_graphs_are_padded_like_old_ones(prepare):
    old = lsp.pad_graphs(prepare(graph_of(ring(size))) for size in (7, 8))
    solve = jax.jit(lambda *given: lsp.infer(*given, counting="trw").log_partition)
    solve(old[0], padded_potentials(old[0], ring(7).potentials))
    for model in ring(5, 1), ring(6, 2), oracles.Model([2] * 4, {"edges": [(0, 1), (2, 1)]}):
        (new,) = lsp.pad_graphs([alone := prepare(graph_of(model))], like=old)
        expected = lsp.infer(alone, model.potentials, counting="trw").log_partition
        assert solve(new, padded_potentials(new, model.potentials)) == approx(expected, abs=1e-3)
    assert solve._cache_size() == 1
    with pytest.raises(ValueError, match=r"graph 1 is too large: its 'unary' has shape \(9, 2\)"):
        lsp.pad_graphs([prepare(graph_of(ring(size))) for size in (5, 9)], like=old)
    with pytest.raises(ValueError, match="has a loop"):
        lsp.pad_graphs([graph_of(ring(3))], like=lsp.pad_graphs([lsp.chain(n, 2) for n in (4, 5)]))


def reloaded(function, *arguments):
    exported = jax.export.export(jax.jit(function))(*arguments)
    return jax.export.deserialize(exported.serialize()).call(*arguments)


def test_a_training_step_and_a_decoder_survive_export():
    data = chain_data([4] * 3)
    trainer, params = lsp.Trainer(tagger, optimizer=optax.sgd(0.1)), jax.device_put(zeros())
    _, state, info = reloaded(trainer.update, params, trainer.init(params, data), data)
    assert state.step == 1 and 0 < info.objective < 12 * np.log(3)
    model = oracles.path()
    best = reloaded(lsp.decode, graph_of(model), model.potentials)
    assert isinstance(best, lsp.Decoding) and best.score == approx(model.scores().max(), rel=1e-5)


def test_a_failed_implicit_gradient_is_nan_and_can_be_exported(monkeypatch):
    def belief(unary):
        potentials = {"unary": unary, "vertical": np.eye(3), "horizontal": np.eye(3)}
        return lsp.infer(lsp.grid((2, 2), 3), potentials, counting="trw").marginals["unary"][0, 0]

    monkeypatch.setattr(adjoints, "gmres", lambda apply, b, **_: (0 * b, None))
    assert np.isnan(reloaded(jax.grad(belief), np.zeros((4, 3), np.float32))).all()
