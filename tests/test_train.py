import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from helpers import chain_data, grid_data, noisy_examples, segmenter, tagger, zeros
from oracles import approx, assert_trees_close
from scipy import optimize

import latentsp as lsp

UNFINISHED = pytest.mark.filterwarnings("ignore:train. did not converge")
SIZES = (4, 6, 4, 6, 6, 4, 6)


def enumerated_objective(flat):
    """Σ of the chains' losses, by enumeration."""
    emit, pair, total = flat[:9].reshape(3, 3), flat[9:].reshape(3, 3), 0.0
    for x, y in zip(*noisy_examples(SIZES), strict=True):
        model = oracles.Model([3] * len(x), {"edges": [(i, i + 1) for i in range(len(x) - 1)]})
        model.potentials = {"unary": x @ emit, "edges": np.tile(pair, (len(x) - 1, 1, 1))}
        total += model.enumerate()[0] - model.enumerate(allowed=y)[0]
    return total


def flatten(params):
    return np.concatenate([np.ravel(params["emit"]), np.ravel(params["pair"])]).astype(float)


@pytest.mark.parametrize("norm", [2, 1.5])
def test_training_reaches_a_generic_optimisers_minimum(norm):
    fit = lsp.train(tagger, zeros(), chain_data(), regularization=0.5, norm=norm)
    best = optimize.minimize(
        lambda w: enumerated_objective(w) + 0.5 / norm * (abs(w) ** norm).sum(),
        np.zeros(18),
        tol=1e-3,
    )
    assert fit.status == lsp.Status.OK and 0 < fit.steps < 100 and fit.objective.shape == (501,)
    assert fit.objective[0] == approx(enumerated_objective(np.zeros(18)), rel=1e-5)
    assert fit.objective[-1] == fit.objective[fit.steps] == approx(best.fun, rel=1e-4)
    np.testing.assert_allclose(flatten(fit.params), best.x, atol=0.02)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.05)])
def test_norm_1_gives_exact_zeros_that_satisfy_the_optimality_conditions(optimizer):
    w = flatten(
        lsp.train(
            tagger, zeros(), chain_data(), regularization=1.5, norm=1, optimizer=optimizer
        ).params
    )
    gradient = optimize.approx_fprime(w, enumerated_objective, 1e-6)
    assert 5 < (w == 0).sum() < 18 and abs(gradient[w == 0]).max() <= 1.51
    np.testing.assert_allclose(gradient[w != 0], -1.5 * np.sign(w[w != 0]), atol=0.02)


def test_blended_and_converged_training_reach_the_same_optimum():
    data, options = grid_data(hidden=0), {"counting": "uniform", "solver": lsp.Solver(1000, 1e-4)}
    converged = lsp.train(segmenter, zeros(), data, sweeps_per_step=None, **options)
    blended = lsp.train(segmenter, zeros(), data, sweeps_per_step=1, **options)
    decaying = optax.adam(optax.cosine_decay_schedule(0.05, 1500))
    minibatch = lsp.train(
        segmenter,
        zeros(),
        data,
        sweeps_per_step=1,
        batch_size=2,
        optimizer=decaying,
        max_steps=1500,
        **options,
    )
    assert blended.objective[-1] == approx(converged.objective[-1], rel=1e-4)
    assert_trees_close(blended.params, converged.params, 0.02)
    assert_trees_close(minibatch.params, converged.params, 0.03)


def test_the_objective_is_the_sum_of_losses_on_ragged_loopy_graphs():
    shapes = [(2, 2), (3, 2), (2, 2), (1, 3)]
    graphs, (inputs, labels) = (
        [lsp.grid(s, 3) for s in shapes],
        noisy_examples([a * b for a, b in shapes]),
    )
    params = lsp.perturb(jax.random.key(0), zeros(), scale=0.5)
    fit = lsp.train(
        segmenter,
        params,
        lsp.dataset(graphs, inputs, labels),
        regularization=0.0,
        optimizer=optax.sgd(0.0),
        max_steps=1,
        counting="trw",
    )
    expected = 0
    for graph, x, y in zip(graphs, inputs, labels, strict=True):
        model = oracles.Model([3] * len(x), {k: v for k, v in graph.scopes.items() if len(v)})
        model.potentials = {
            k: np.broadcast_to(v, graph.shapes[k]) for k, v in segmenter(params, x).items()
        }
        rho = {k: g.rooted.sum(1) / graph.num_forests for k, g in graph.groups.items()}
        rho["unary"] = 1 - sum(
            np.bincount(graph.scopes[k].ravel(), np.repeat(c, 2), len(x)) for k, c in rho.items()
        )
        expected += model.relax(rho)[0] - model.relax(rho, allowed=y)[0]
    assert fit.objective[0] == approx(expected, abs=1e-3)


def test_train_runs_inside_jit_and_under_vmap_over_regularization():
    data, strengths = grid_data(), jnp.array([0.3, 3.0])
    together = jax.jit(
        jax.vmap(
            lambda c: lsp.train(
                segmenter, zeros(), data, counting="trw", regularization=c, max_steps=80
            )
        )
    )(strengths)
    for i, strength in enumerate(strengths):
        alone = lsp.train(segmenter, zeros(), data, counting="trw", regularization=strength)
        assert together.objective[i, -1] == approx(alone.objective[-1], rel=1e-3)


def test_nothing_retraces_when_values_change():
    traces = []

    def model(params, x):
        traces.append(x.shape)
        return tagger(params, x)

    first = lsp.train(model, zeros(), chain_data())
    count = len(traces)
    lsp.train(
        model,
        first.params,
        chain_data(seed=1),
        temperature=0.5,
        regularization=2.0,
        state=first.state,
        max_steps=99,
    )
    assert len(traces) == count and set(traces) == {(4, 3), (6, 3)}  # inputs are never padded


def test_padded_inputs_and_weights_change_nothing():
    plain = lsp.train(tagger, zeros(), chain_data())
    assert_trees_close(
        lsp.train(tagger, zeros(), chain_data(pad_inputs=True)).params, plain.params, 5e-3
    )
    doubled = lsp.train(tagger, zeros(), chain_data(weights=np.full(7, 2.0)), regularization=2.0)
    assert_trees_close(doubled.params, plain.params, 5e-3)


@UNFINISHED
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.1)], ids=["default", "adam"])
def test_the_single_step_matches_train(optimizer):
    data, trainer = chain_data(), lsp.Trainer(tagger, optimizer=optimizer)
    params, state, update = zeros(), trainer.init(zeros(), data), jax.jit(trainer.update)
    for _ in range(5):
        params, state, info = update(params, state, data)
    fit = lsp.train(tagger, zeros(), data, optimizer=optimizer, max_steps=5)
    assert state.step == 5 and info.objective == approx(fit.objective[-1], rel=1e-5)
    assert info.objective < 0.8 * fit.objective[0]
    assert_trees_close(params, fit.params, 1e-4)


def test_a_batch_of_every_example_is_no_minibatch_but_resumes_an_adam_run():
    data = chain_data()
    assert (
        lsp.train(tagger, zeros(), data, batch_size=7).steps
        == lsp.train(tagger, zeros(), data).steps
    )
    state = lsp.Trainer(tagger, batch_size=2).init(zeros(), data)
    assert lsp.train(tagger, zeros(), data, batch_size=7, state=state, max_steps=2).steps == 2


def test_an_epoch_of_minibatches_visits_every_example_once_in_a_new_order():
    sizes = [2] * 16 + [3] * 7 + [1]
    data = lsp.dataset(
        [lsp.chain(n, 2) for n in sizes],
        [np.zeros((n, 2)) for n in sizes],
        [[0] + [-1] * (n - 1) for n in sizes],
        2.0 ** np.arange(24),
    )
    with jax.enable_x64():
        fit = lsp.train(
            lambda w, x: {"unary": w * x.astype(float)}, 0.0, data, batch_size=4, max_steps=11
        )
    chosen = np.round(np.asarray(fit.objective) / (6 * np.log(2))).astype(int).reshape(2, 6)
    assert (chosen.sum(1) == 2**24 - 1).all() and (np.bitwise_count(chosen) == 4).all()
    assert set(chosen[0]) != set(chosen[1])


def test_dropout_keys_frozen_parts_and_bfloat16(standard_promotion):
    frozen = jnp.eye(3, dtype=jnp.bfloat16)

    def model(params, x, key):
        keep = 1 if key is None else jax.random.bernoulli(key, 0.8, x.shape) / 0.8
        return tagger(params, (x * keep).astype(jnp.bfloat16) @ frozen)

    params, data = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), zeros()), chain_data()
    first, again, other = (
        lsp.train(model, params, data, key=jax.random.key(seed), max_steps=80) for seed in (0, 0, 1)
    )
    assert first.params["emit"].dtype == jnp.bfloat16 and first.objective.dtype == jnp.float32
    assert (first.objective == again.objective).all() and (first.objective != other.objective).any()
    assert first.objective[-10:].mean() < 0.85 * first.objective[0]
    assert [len(y) for y in lsp.predict(model, first.params, data)] == list(SIZES)


def test_validation_stops_early_and_returns_the_best_parameters(capsys):
    held_out, seen = chain_data(seed=1), []
    options = {"optimizer": optax.adam(0.3), "regularization": 0.0, "check_every": 2, "patience": 3}
    fit = lsp.train(
        tagger,
        zeros(),
        chain_data(),
        validation=held_out,
        callback=seen.append,
        progress=True,
        **options,
    )
    assert fit.steps < 100 and fit.validation.argmin() == len(fit.validation) - 4
    assert [int(f.steps) for f in seen] == list(
        range(2, fit.steps + 1, 2)
    ) and "objective" in capsys.readouterr().err
    check = lsp.train(tagger, fit.params, held_out, max_steps=0, **options)
    assert check.objective[0] / 7 == approx(fit.validation.min(), rel=1e-5)


def test_training_on_marginals_lowers_the_marginal_loss():
    solver, (inputs, labels) = lsp.Solver(unroll=3), noisy_examples([9] * 6)
    fit = lsp.train(
        segmenter,
        zeros(),
        grid_data(),
        criterion="marginals",
        counting="trw",
        solver=solver,
        regularization={"emit": 0.0, "pair": 1.0},
    )
    losses = [
        lsp.marginal_loss(
            lsp.grid((3, 3), 3), segmenter(fit.params, x), y, counting="trw", solver=solver
        )
        for x, y in zip(inputs, labels, strict=True)
    ]
    assert fit.objective[-1] == approx(sum(losses) + (fit.params["pair"] ** 2).sum() / 2, rel=1e-4)
    assert fit.objective[-1] < 0.7 * fit.objective[0] and fit.solver is solver and not fit.is_exact


def test_prediction_agrees_with_enumeration():
    params, (inputs, labels) = (
        lsp.perturb(jax.random.key(0), zeros(), scale=1.0),
        noisy_examples(SIZES, 0.7),
    )
    data = chain_data()
    likeliest, joint = (
        lsp.predict(tagger, params, data),
        lsp.predict(tagger, params, data, joint=True, evidence=labels),
    )
    for i, marginals in enumerate(lsp.predict_marginals(tagger, params, data)):
        model = oracles.Model([3] * SIZES[i], lsp.chain(SIZES[i], 3).scopes)
        model.potentials = {
            "unary": inputs[i] @ params["emit"],
            "edges": np.tile(params["pair"], (SIZES[i] - 1, 1, 1)),
        }
        np.testing.assert_allclose(marginals, model.enumerate()[1]["unary"], atol=1e-4)
        assert (likeliest[i] == marginals.argmax(1)).all()
        assert (
            model.scores(allowed=labels[i])[tuple(joint[i])]
            == model.scores(allowed=labels[i]).max()
        )


def test_linear_models_in_the_papers_form():
    inputs, labels = noisy_examples([4] * 5)
    graph, one_hot = lsp.chain(4, 3), np.eye(18)
    features = [
        {
            "unary": np.einsum("nd,dkr->nkr", x, one_hot[:9].reshape(3, 3, 18)),
            "edges": one_hot[9:].reshape(3, 3, 18),
        }
        for x in inputs
    ]
    flat = lsp.train(lsp.linear, np.zeros(18), lsp.dataset(graph, features, labels))
    keyed = lsp.train(
        lsp.linear,
        {"unary": np.zeros((3, 3)), "edges": np.zeros((3, 3))},
        lsp.dataset(graph, {"unary": np.stack(inputs)}, labels),
    )
    np.testing.assert_allclose(
        flat.params,
        np.concatenate([keyed.params["unary"].ravel(), keyed.params["edges"].ravel()]),
        atol=5e-3,
    )


def test_divergence_keeps_the_last_finite_step():
    with pytest.warns(lsp.StatusWarning, match="not finite"):
        fit = lsp.train(tagger, zeros(), chain_data(), optimizer=optax.sgd(1e6))
    assert (
        fit.status == lsp.Status.NOT_FINITE
        and np.isfinite(flatten(fit.params)).all()
        and np.isfinite(fit.objective).all()
    )


def test_bad_training_arguments_are_named():
    data = chain_data()
    cases = [
        ({"regularization": -1.0}, "regularization must be finite"),
        ({"regularization": {"emit": 1.0}}, "tree like the parameters"),
        ({"l1": np.nan}, "l1 must be finite"),
        ({"norm": 0.5}, "norm must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"task_loss": "hinge"}, "task_loss must be"),
        ({"hidden_temperature": 0.5}, "at least the temperature"),
        (
            {"optimizer": optax.sgd(0.1), "state": lsp.Trainer(tagger).init(zeros(), data)},
            "another optimizer",
        ),
    ]
    for options, message in cases:
        with pytest.raises(ValueError, match=message):
            lsp.train(tagger, zeros(), data, **options)
    with pytest.raises(ValueError, match="NaN or \\+inf"):
        lsp.train(tagger, zeros() | {"pair": np.full((3, 3), np.nan)}, data)
    with pytest.raises(ValueError, match="no labels"):
        lsp.train(tagger, zeros(), lsp.dataset(lsp.chain(2, 3), [np.zeros((2, 3))]))
    with pytest.raises(NotImplementedError):
        jax.jvp(
            lambda c: lsp.train(tagger, zeros(), data, regularization=c).objective, (1.0,), (1.0,)
        )


def test_an_option_may_be_the_only_thing_that_is_traced():
    def last_objective(strength):
        fit = lsp.train(
            tagger, zeros(), data, regularization=strength, optimizer=optax.sgd(0.05), max_steps=2
        )
        return fit.objective[-1]

    data = chain_data(sizes=(4, 4))
    weak, strong = jax.vmap(last_objective)(np.float32([0, 5]))
    assert weak < strong


def test_prediction_can_sum_hidden_variables_out():
    params, (inputs, _) = lsp.perturb(jax.random.key(1), zeros(), scale=1.0), noisy_examples(SIZES)
    hidden = [np.arange(size) >= 2 for size in SIZES]
    predicted = lsp.predict(tagger, params, chain_data(), hidden=hidden)
    for x, mask, labels in zip(inputs, hidden, predicted, strict=True):
        exact = lsp.exact(lsp.chain(len(x), 3), tagger(params, x), hidden=mask)
        assert labels.tolist() == exact.labels.tolist()


def test_a_fit_prints_briefly():
    fit = lsp.train(tagger, zeros(), chain_data())
    assert "status=OK" in repr(fit) and len(repr(fit)) < 600
