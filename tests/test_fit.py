"""What a `Fit` and its state remember, and how `validation` bears on them."""

import pickle

import jax
import numpy as np
import optax
import pytest
from helpers import chain_data, grid_data, noisy_examples, segmenter, tagger, zeros
from oracles import approx

import latentsp as lsp
from latentsp.learning import options as training_options
from latentsp.learning import starting
from latentsp.learning.optimizers import descent, lbfgs, preconditioner

pytestmark = pytest.mark.filterwarnings("ignore:train. did not converge")
ADAM = optax.adam(0.3)


@pytest.mark.parametrize("counting", [None, "bethe", {"unary": 1.0, "edges": 0.5}], ids=str)
def test_a_fit_remembers_its_settings_through_files_pickles_and_jit(counting, tmp_path):
    options = {"temperature": 0.5, "counting": counting, "solver": lsp.Solver(7, 0.25)}
    fit = lsp.train(tagger, zeros(), chain_data([4] * 8), optimizer=ADAM, max_steps=0, **options)
    lsp.save(tmp_path / "fit", fit)
    copies = lsp.load(tmp_path / "fit", like=zeros()), pickle.loads(pickle.dumps(fit))
    for own in fit, *copies, jax.jit(lambda fit: fit)(fit):
        assert own.temperature == 0.5 and own.counting == counting
        assert (own.solver.max_sweeps, own.solver.tolerance) == (7, 0.25)
        assert own.allows_exact == (counting is None)
        assert own.is_exact == (not isinstance(counting, dict))


def test_only_training_on_marginals_has_a_default_solver_to_remember():
    for criterion, unroll in ("program", None), ("marginals", 10):
        options = {"criterion": criterion, "optimizer": ADAM, "max_steps": 0}
        fit = lsp.train(tagger, zeros(), chain_data([4] * 8), **options)
        assert (fit.solver and fit.solver.unroll) == unroll and fit.is_exact


def test_a_run_that_began_by_passing_messages_goes_on_passing_them(monkeypatch):
    data, options = grid_data(), {"optimizer": ADAM, "sweeps_per_step": 2}
    whole = lsp.train(segmenter, zeros(), data, counting="trw", max_steps=4, **options)
    half = lsp.train(segmenter, zeros(), data, counting="trw", max_steps=2, **options)
    asked, check = [], training_options.check_program
    monkeypatch.setattr(
        training_options, "check_program", lambda *x: asked.append(x[2]) or check(*x)
    )
    rest = lsp.train(
        segmenter, half.params, data, max_steps=2, state=half.state, validation=data, **options
    )
    np.testing.assert_array_equal(rest.objective, whole.objective[2:])
    assert asked == ["trw", "trw"] and not (rest.allows_exact or rest.is_exact)


def test_a_state_that_was_saved_under_other_constants_resumes(monkeypatch, tmp_path):
    data = chain_data()
    with monkeypatch.context() as patch:
        patch.setattr(lbfgs, "LONGEST_HISTORY", 7)
        patch.setattr(preconditioner, "MAX_ROWS", 5)
        for module in descent, starting:
            patch.setattr(module, "WINDOW", 4)
        half = lsp.train(lambda *x: tagger(*x), zeros(), data, max_steps=4)
    assert half.state.optimizer[".pairs.moves"].shape == (7, 18)
    assert half.state.optimizer[".metric.root"].shape == half.state.stopping[".recent"].shape * 2
    lsp.save(tmp_path / "run", half)
    fit = lsp.train(tagger, half.params, data, state=lsp.load(tmp_path / "run").state)
    assert fit.status == lsp.Status.OK
    assert fit.objective[-1] == approx(lsp.train(tagger, zeros(), data).objective[-1], rel=1e-4)


@pytest.mark.parametrize("optimizer", [None, ADAM], ids=["default", "adam"])
def test_a_fit_that_validation_ended_resumes_from_its_best_step(optimizer):
    data, options = chain_data(), {"optimizer": optimizer, "regularization": 0.3}
    checks = {"validation": chain_data(seed=1), "check_every": 1, "patience": 5}
    fit = lsp.train(tagger, zeros(), data, **checks, **options)
    best = int(fit.validation.argmin())
    assert fit.status == lsp.Status.OK and 0 < best == fit.state.step == fit.steps - 5
    rest = lsp.train(tagger, fit.params, data, state=fit.state, max_steps=5, **options)
    whole = lsp.train(tagger, zeros(), data, max_steps=best + 5, **options)
    jax.tree.map(np.testing.assert_array_equal, rest.params, whole.params)


@pytest.mark.parametrize(("fault", "index"), [("nan", 0), ("inf", 6), ("transition", 3)])
def test_a_bad_validation_example_is_named(fault, index):
    sizes = (4, 6, 4, 6, 6, 4, 6)
    graphs, (x, _) = [lsp.chain(n, 3) for n in sizes], noisy_examples(sizes)
    y = [np.append(np.zeros(n - 1, int), -1) for n in sizes]
    data = lsp.dataset(graphs, x, y)
    if fault == "transition":
        y[index][1] = 1
    else:
        x[index][1, 2] = float(fault)
    with pytest.raises(ValueError, match=f"validation example {index} has no finite loss"):
        lsp.train(constrained, zeros(), data, optimizer=ADAM, validation=lsp.dataset(graphs, x, y))


def constrained(params, x):
    forbidden = np.float32([[0, -np.inf, 0], [0, 0, 0], [0, 0, 0]])
    return tagger(params | {"pair": params["pair"] + forbidden}, x)
