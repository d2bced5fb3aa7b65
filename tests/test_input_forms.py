"""Wide numbers, absent inputs, image-shaped unaries and self-loops: the right value or an error."""

import itertools

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from oracles import Model, approx
from scipy import sparse

import latentsp as lsp

PAIR, TIME = lsp.chain(2, 2), 1_700_000_000_000


def stacked(data):
    return data.buckets[0].batches[0]


@pytest.mark.parametrize(
    "inputs",
    [
        np.array([[1, 2], [3, TIME]]),
        np.array([[1, 2], [3, 2**63]], np.uint64),
        [[1, 2], [3, -TIME]],
        [1, TIME],
        [np.ones(2, np.float32), np.array([3, 2**31])],
        [np.ones(2, np.int32), np.array([3, 2**31], np.uint32)],
        {"time": np.array([1, TIME]), "x": np.ones(2)},
        pd.DataFrame({"time": [1, TIME]}),
        [pd.DataFrame({"time": [1, t]}, dtype="Int64") for t in (2, TIME)],
        np.array([[1, np.inf], [np.nan, 1e39]]),
        [sparse.eye_array(2), 1e39 * sparse.eye_array(2)],
    ],
    ids=range(11),
)
def test_an_input_that_would_wrap_or_overflow_is_refused(inputs):
    with pytest.raises(ValueError, match="example 1: the value .* is beyond"):
        lsp.dataset(PAIR, inputs, pad_inputs=True)
    with pytest.raises(ValueError, match="the value .* is beyond"):
        lsp.chunked(PAIR, inputs, [[0, 1]] * 2, max_bytes=10**6).load(np.arange(2), 2)


def test_an_input_that_fits_keeps_its_value():
    for values in np.array([[-(2**31), 2**31 - 1]]), np.array([[0, 2**32 - 1]], np.uint64):
        assert stacked(lsp.dataset(PAIR, values)).inputs.tolist() == values.tolist()
    rows = stacked(lsp.dataset(PAIR, [sparse.csr_array([[TIME], [1]])])).inputs
    assert rows.values.ravel().tolist() == [np.float32(TIME), 1]
    with jax.enable_x64():
        assert stacked(lsp.dataset(PAIR, [[1, TIME]])).inputs.tolist() == [[1, TIME]]
    with pytest.raises(ValueError, match="integers beyond 64 bits"):
        lsp.dataset(PAIR, [[1, 10**30]])
    with pytest.raises(ValueError, match="weights: the value"):
        lsp.dataset(PAIR, weights=[1e300])
    with pytest.raises(ValueError, match=f"the value {TIME}"):
        jax.eval_shape(lambda y: lsp.dataset(PAIR, np.array([TIME]), y), np.array([[0, 1]]))


@pytest.mark.parametrize("value", [2**32 + 1, 2**64 - 1])
def test_a_label_never_wraps_into_range(value):
    labels = np.array([value, 0], np.uint64)
    padded = lsp.pad_graphs([PAIR, lsp.chain(3, 2)])[0]
    forms = labels, np.ma.masked_equal(labels, 0), pd.Series([value, None], dtype="UInt64")
    for graph, given in itertools.product([PAIR, padded], [*forms, lsp.Shares(labels)]):
        with pytest.raises(ValueError, match="variable 0 has the value"):
            lsp.dataset(graph, None, [given])
    traced = jax.jit(lambda x: lsp.dataset(PAIR, x, labels[None]))(np.ones(1))
    assert stacked(traced).labels[0, 0] > 1
    assert jax.jit(lambda g: lsp.infer(g, {}, labels).status)(PAIR) == lsp.Status.BAD_LABELS


def test_examples_without_inputs_are_counted_by_what_they_have():
    assert len(lsp.dataset(PAIR)) == 1 and len(lsp.dataset([PAIR] * 3, None)) == 3
    assert len(lsp.dataset(PAIR, None, lsp.Shares(at_least=np.zeros((4, 2))))) == 4
    assert len(jax.eval_shape(lambda y: lsp.dataset(PAIR, None, y), np.zeros((5, 2), int))) == 5
    with pytest.raises(ValueError, match="3 graphs but 2 labels"):
        lsp.dataset([PAIR] * 3, None, [[0, 1]] * 2)
    with pytest.raises(ValueError, match="at least one example"):
        lsp.dataset(PAIR, None, [])


@pytest.mark.usefixtures("standard_promotion")
def test_a_model_without_inputs_learns_the_frequencies():
    def model(params, inputs):
        assert inputs is None
        return params

    labels, start = np.array([[0, 0]] * 4 + [[0, 1]] * 2 + [[1, 0], [1, 1]]), np.zeros((2, 2))
    options = {"regularization": 0.0, "optimizer": optax.sgd(1.0), "max_steps": 1}
    for data in lsp.dataset(PAIR, None, labels), lsp.chunked(PAIR, None, labels, max_bytes=10**7):
        fit = lsp.train(model, {"edges": start}, data, **options)
        np.testing.assert_allclose(fit.params["edges"], [[2, 0], [-1, -1]], atol=1e-5)
    (marginals,) = lsp.predict_marginals(
        model, {"edges": np.log([[4, 2], [1, 1]])}, lsp.dataset(PAIR)
    )
    np.testing.assert_allclose(marginals[:, 0], [6 / 8, 5 / 8], atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 3), (1, 4), (4, 1), (1, 1), (2, 1, 3), (1, 3, 2), (2, 2, 2)])
@pytest.mark.parametrize("neighbours", [4, 8])
def test_unaries_may_have_the_shape_of_their_grid_and_no_other(shape, neighbours):
    graph = lsp.grid(shape, 3, neighbours=neighbours)
    unary = np.random.default_rng(0).normal(size=(*shape, 3))
    assert lsp.exact(graph, {"unary": unary}).labels.tolist() == unary.argmax(-1).ravel().tolist()
    for other in set(itertools.permutations(unary.shape)) - {unary.shape}:
        with pytest.raises(ValueError, match="Is it transposed"):
            lsp.infer(graph, {"unary": np.zeros(other)})


def test_unaries_in_the_shape_of_a_grid_in_losses_and_from_a_model():
    graph, labels = lsp.grid((1, 3), 2), np.array([1, 0, -1])
    model = Model(graph.num_states, {"horizontal": graph.scopes["horizontal"]})
    flat = model.potentials
    shaped = flat | {"unary": flat["unary"].reshape(1, 3, 2)}
    allowed = (labels[:, None] == np.arange(2)) | (labels[:, None] < 0)
    (total, free), (part, clamped) = model.enumerate(), model.enumerate(allowed=allowed)
    value, gradient = jax.value_and_grad(lsp.loss, 1)(graph, shaped, labels)
    assert value == approx(total - part, abs=1e-5)
    np.testing.assert_allclose(gradient["unary"][0], free["unary"] - clamped["unary"], atol=1e-5)
    (found,) = lsp.predict_marginals(lambda p, _: p, shaped, lsp.dataset(graph))
    np.testing.assert_allclose(found, free["unary"], atol=1e-5)


def test_padding_never_moves_an_images_pixels():
    graphs = [lsp.grid((2, 2), 2), lsp.grid((2, 3), 2)]
    images, padded = [np.zeros((2, 2, 2)), np.zeros((2, 3, 2))], lsp.pad_graphs(graphs)
    with pytest.raises(ValueError, match="a graph from pad_graphs"):
        lsp.infer(padded[0], {"unary": images[1]})
    with pytest.raises(ValueError, match="a graph from pad_graphs"):
        lsp.predict(lambda _, x: {"unary": x}, {}, lsp.dataset(padded, [images[1]] * 2))
    with pytest.raises(ValueError, match="images of different widths"):
        lsp.dataset(graphs, images, pad_inputs=True)
    assert len(lsp.dataset(graphs, [x.reshape(-1, 2) for x in images], pad_inputs=True)) == 2


def test_a_self_loop_is_called_one():
    edges = np.array([(0, 1), (1, 1), (1, 2)])
    matrix = sparse.csr_array((np.ones(3), edges.T), (3, 3))
    for given in edges, matrix, matrix + matrix.T:
        with pytest.raises(ValueError, match="self-loop"):
            lsp.factor_graph([2] * 3, {"edges": given})
    matrix.setdiag(0)
    assert lsp.factor_graph([2] * 3, {"e": matrix}).scopes["e"].tolist() == [[0, 1], [1, 2]]


def test_a_linear_model_without_inputs_on_padded_graphs():
    data = lsp.dataset(lsp.pad_graphs([PAIR, lsp.chain(3, 2)]))
    found = lsp.predict(lsp.linear, {"edges": np.diag([0.0, 1])}, data)
    assert [labels.tolist() for labels in found] == [[1, 1, -1], [1, 1, 1]]


def test_integer_jax_arrays_are_scores_in_float64_too(float64):
    result = lsp.infer(lsp.chain(2, 2), {"unary": jax.numpy.array([[0, 1], [2, 0]])})
    assert result.log_partition == approx(np.log((1 + np.e) * (1 + np.e**2)), rel=1e-12)
