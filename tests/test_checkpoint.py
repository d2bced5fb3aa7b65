import json
import os
import signal
import zipfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import chain_data, grid_data, run_script, segmenter, tagger, zeros

import latentsp as lsp

pytestmark = pytest.mark.filterwarnings("ignore:train. did not converge")


class Layer(NamedTuple):
    weights: np.ndarray
    bias: float


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.asarray(a).dtype == np.asarray(b).dtype
        np.testing.assert_array_equal(a, b)


def test_values_come_back_whole(tmp_path):
    value = {
        "transposed": np.arange(6.0).reshape(2, 3).T,
        "half": jnp.array([1.5, -np.inf], jnp.bfloat16),
        "nested": [
            (np.float32(2), None, "text", b"\xff", float("inf")),
            {3: np.zeros((0, 2), bool)},
        ],
        "labels": np.array(["a", "bc"]),
        "potts": lsp.TruncatedLinear(np.ones(2), cutoff=3),
    }
    lsp.save(tmp_path / "file", (value, jax.random.key(7)))
    loaded, key = lsp.load(tmp_path / "file")
    assert_identical(loaded, value)
    assert key == jax.random.key(7)


def test_classes_of_your_own_need_a_template_and_functions_are_refused(tmp_path):
    params = {"first": Layer(np.ones((2, 2)), 0.5)}
    lsp.save(tmp_path / "file", params)
    assert_identical(
        lsp.load(tmp_path / "file", like={"first": Layer(np.zeros((2, 2)), 0.0)}), params
    )
    with pytest.raises(ValueError, match="holds the class Layer, so pass `like=`"):
        lsp.load(tmp_path / "file")
    with pytest.raises(TypeError, match=r"cannot save value\['f'\]"):
        lsp.save(tmp_path / "file", {"f": print})


@pytest.mark.parametrize(
    "options",
    [{"sweeps_per_step": 2}, {"sweeps_per_step": 1, "batch_size": 4}],
    ids=["default", "minibatch"],
)
@pytest.mark.slow
def test_ten_steps_and_ten_more_in_a_new_process_equal_twenty(tmp_path, options):
    data = grid_data(hidden=0)
    lsp.save(
        tmp_path / "ten",
        lsp.train(segmenter, zeros(), data, max_steps=10, key=jax.random.key(3), **options),
    )
    script = f"""
fit = lsp.load({str(tmp_path / "ten")!r})
data = grid_data(hidden=0)
more = lsp.train(segmenter, fit.params, data, max_steps=10, state=fit.state, **{options})
lsp.save({str(tmp_path / "more")!r}, more)
"""
    assert run_script(script).wait(300) == 0
    more, twenty = (
        lsp.load(tmp_path / "more"),
        lsp.train(segmenter, zeros(), data, max_steps=20, key=jax.random.key(3), **options),
    )
    assert more.state.step > 10
    assert_identical(
        (more.params, more.state, more.objective),
        (twenty.params, twenty.state, twenty.objective[10:]),
    )


def test_ctrl_c_keeps_the_last_finished_step_and_checkpoints_it(tmp_path):
    def checkpoint(fit):
        lsp.save(tmp_path / "run", fit)
        if fit.status != lsp.Status.INTERRUPTED:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.warns(lsp.StatusWarning, match="interrupted"):
        fit = lsp.train(tagger, zeros(), chain_data(), callback=checkpoint, check_every=3)
    signal.signal(signal.SIGINT, previous)
    assert fit.steps == 3 and fit.status == lsp.Status.INTERRUPTED
    assert_identical(
        lsp.load(tmp_path / "run").params,
        lsp.train(tagger, zeros(), chain_data(), max_steps=3).params,
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_a_writer_killed_twenty_times_always_leaves_a_file_that_opens(tmp_path):
    # Each writer is forked before JAX starts its threads, which spares twenty start-ups.
    script = f"""
import os, random, signal, time
path = {str(tmp_path / "run")!r}
lsp.save(path, np.zeros(500_000))
random.seed(0)
for _ in range(20):
    if (child := os.fork()) == 0:
        while True:
            lsp.save(path, lsp.load(path) + 1)
    time.sleep(random.uniform(0.02, 0.15))
    os.kill(child, signal.SIGKILL)
    os.wait()
    assert len(np.unique(lsp.load(path))) == 1
"""
    assert run_script(script).wait(300) == 0
    assert lsp.load(tmp_path / "run")[0] > 5


def test_a_failed_write_leaves_the_previous_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    lsp.save(tmp_path / "file", 1)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        lsp.save(tmp_path / "file", 2)
    assert lsp.load(tmp_path / "file") == 1 and os.listdir(tmp_path) == ["file"]


def test_damaged_foreign_and_newer_files_are_named(tmp_path):
    path, value = tmp_path / "file", {"w": np.arange(20.0)}
    lsp.save(path, value)
    whole = path.read_bytes()
    for place in range(len(whole)):
        for broken in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :],
        ):
            path.write_bytes(broken)
            try:
                assert_identical(lsp.load(path), value)
            except ValueError as error:
                assert "damaged" in str(error)
    np.savez(tmp_path / "foreign.npz", w=np.ones(2))
    with pytest.raises(ValueError, match="not a latentsp file"):
        lsp.load(tmp_path / "foreign.npz")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": "latentsp", "version": 2}))
    with pytest.raises(ValueError, match="a newer latentsp wrote it"):
        lsp.load(path)
