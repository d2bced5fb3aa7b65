"""Devices, processes, chunks, streams, and lowering for accelerators."""

import re
import socket

import jax
import numpy as np
import optax
import pytest
from helpers import (
    chain_data,
    cpu_mesh,
    grid_data,
    noisy_examples,
    run_script,
    segmenter,
    tagger,
    zeros,
)
from oracles import assert_trees_close

import latentsp as lsp
from latentsp.data import microbatches
from latentsp.learning import loop
from latentsp.learning.preparation import prepare

SGD = optax.sgd(0.02)


def test_four_devices_give_one_devices_result_on_ragged_data():
    data = chain_data()
    alone, spread = (lsp.train(tagger, zeros(), data, mesh=m) for m in (None, cpu_mesh(4)))
    assert_trees_close(spread.params, alone.params, 2e-3)
    together = lsp.predict_marginals(tagger, alone.params, data, mesh=cpu_mesh(4))
    np.testing.assert_allclose(
        np.concatenate(together),
        np.concatenate(lsp.predict_marginals(tagger, alone.params, data)),
        atol=1e-5,
    )


def test_minibatches_and_messages_resume_on_another_number_of_devices(tmp_path):
    data, options = (
        grid_data(37, hidden=0),
        {"optimizer": SGD, "batch_size": 9, "sweeps_per_step": 1, "regularization": 5.0},
    )
    options["counting"] = "trw"
    lsp.save(
        tmp_path / "run",
        lsp.train(segmenter, zeros(), data, max_steps=6, mesh=cpu_mesh(4), **options),
    )
    half = lsp.load(tmp_path / "run")
    resumed = lsp.train(
        segmenter, half.params, data, max_steps=6, state=half.state, mesh=cpu_mesh(3), **options
    )
    assert_trees_close(
        resumed.params, lsp.train(segmenter, zeros(), data, max_steps=12, **options).params
    )


def test_the_single_step_takes_a_mesh_under_jit():
    data, trainer = chain_data(), lsp.Trainer(tagger, optimizer=SGD, mesh=cpu_mesh(4))
    params, _, _ = jax.jit(trainer.update)(zeros(), trainer.init(zeros(), data), data)
    assert_trees_close(params, lsp.train(tagger, zeros(), data, optimizer=SGD, max_steps=1).params)


def test_only_the_objective_its_status_and_the_gradient_cross_devices():
    trainer, data = lsp.Trainer(segmenter, counting="trw", mesh=cpu_mesh(4)), grid_data(hidden=0)
    run = prepare(trainer, zeros(), data, None, None, 1)
    prepared = run.stepper, run.source, run.start
    program = jax.jit(loop.run, static_argnums=4).lower(*prepared, 1, 2).compile().as_text()
    assert not re.search("all-gather|all-to-all|collective-permute", program)
    reduced = " ".join(re.findall(r"= (.*?) all-reduce\(", program))
    assert sorted(re.findall(r"\[([\d,]*)\]", reduced)) == ["", "", "3,3", "3,3"]


def launch(folder, steps, die_at=None):
    """Two processes on loopback, which hold different numbers and lengths of examples."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = """
jax.distributed.initialize({address!r}, 2, {rank}, cluster_detection_method="deactivate",
                           coordinator_bind_address={address!r})
import optax
from latentsp.learning.evaluation.sources import NONE_KEPT, Request
from latentsp.learning.preparation import prepare
sizes = (4, 6, 4, 6, 6, 4, 6)
mine = slice(2) if {rank} else slice(2, None)
inputs, labels = noisy_examples(sizes)
data = lsp.dataset([lsp.chain(n, 3) for n in sizes[mine]], inputs[mine], labels[mine])
path = Path({folder!r}) / "process{rank}"
saved, first = lsp.load(path) if path.exists() else None, path.with_name("process0")
params, state = (saved.params, saved.state) if saved else (zeros(), None)

def checkpoint(fit):
    lsp.save(path, fit)
    if {rank} and fit.state.step == {die_at}:
        while not (first.exists() and lsp.load(first).state.step == {die_at}):
            pass
        os.kill(os.getpid(), 9)

mesh = jax.make_mesh((jax.device_count(),), ("data",))
try:
    lsp.train(tagger, jax.tree.map(lambda w: w + {rank}, params), data, mesh=mesh)
    sys.exit("processes that disagree were not refused")
except ValueError as error:
    assert "start from different parameters" in str(error)
lsp.train(tagger, params, data, optimizer=optax.adam(0.1), state=state, max_steps={steps},
          check_every=2, callback=checkpoint, mesh=mesh)

def noise(params, x, key):
    return dict(unary=x * params + jax.random.normal(key, x.shape))

# Both processes have the same example. With the same keys, their values would be equal too.
pieces = lsp.chunked(lsp.factor_graph([3] * 4), inputs[:1], labels[:1], max_bytes=10**7)
run = prepare(lsp.Trainer(noise, mesh=mesh), 0.0, pieces, None, None, 0)
own, both = (
    source.evaluate(Request(np.float32(0), np.float32(1)), NONE_KEPT, np.int32(0))[0].value
    for source in (run.source.local, run.source)
)
assert abs(both - 2 * own) > 1e-3
lsp.save(path.with_suffix(".default"), lsp.train(tagger, zeros(), data, mesh=mesh))
lsp.save(path.with_suffix(".noisy"), lsp.train(tagger, zeros(), data, mesh=mesh, batch_size=1,
                                               max_steps=120))
"""
    options = {"address": address, "folder": str(folder), "steps": steps, "die_at": die_at}
    return [run_script(script.format(rank=rank, **options), devices=1) for rank in range(2)]


def test_two_processes_survive_a_kill_and_give_one_devices_result(tmp_path):
    processes = launch(tmp_path, 10, die_at=4)
    try:
        assert processes[1].wait(200) == -9
        processes[0].kill()
        processes += launch(tmp_path, 6)
        assert [process.wait(200) for process in processes[2:]] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    alone = lsp.train(tagger, zeros(), chain_data(), optimizer=optax.adam(0.1), max_steps=10)
    for rank in range(2):
        assert_trees_close(lsp.load(tmp_path / f"process{rank}").params, alone.params)
    default = lsp.load(tmp_path / "process1.default")
    assert default.status == lsp.Status.OK
    assert_trees_close(default.params, lsp.train(tagger, zeros(), chain_data()).params, 5e-3)
    # Their epochs differ in length, and both must still take the same steps.
    first, second = (lsp.load(tmp_path / f"process{rank}.noisy") for rank in range(2))
    jax.tree.map(np.testing.assert_array_equal, first.state.stopping, second.state.stopping)
    assert_trees_close(first.params, default.params, 0.3)


def test_microbatches_add_up_to_the_whole_batch(monkeypatch):
    data = lsp.dataset(lsp.chain(5, 3), *noisy_examples([5] * 11), np.arange(11.0))
    whole = lsp.train(tagger, zeros(), data, optimizer=SGD, max_steps=2)
    monkeypatch.setattr(microbatches, "SCORES_PER_MICROBATCH", 50)
    assert microbatches.count(data.buckets[0], zeros()) == 3
    in_microbatches = lsp.train(lambda *x: tagger(*x), zeros(), data, optimizer=SGD, max_steps=2)
    np.testing.assert_allclose(in_microbatches.objective, whole.objective, rtol=1e-5)


def test_chunks_from_a_memory_map_give_the_full_batch_result(tmp_path):
    inputs, labels = noisy_examples([5] * 60)
    np.save(tmp_path / "x.npy", inputs)
    shapes, whole = [], lsp.train(tagger, zeros(), lsp.dataset(lsp.chain(5, 3), inputs, labels))

    class Counting(type(lsp.chunked(lsp.chain(5, 3), inputs, labels, max_bytes=1))):
        def load(self, ids, size):
            shapes.append(size)
            return super().load(ids, size)

    pieces = lsp.chunked(
        lsp.chain(5, 3), np.load(tmp_path / "x.npy", mmap_mode="r"), labels, max_bytes=60_000
    )
    assert_trees_close(
        lsp.train(tagger, zeros(), Counting(**vars(pieces))).params, whole.params, 5e-3
    )
    assert max(shapes) <= 30
    with pytest.raises(ValueError, match="alone needs"):
        lsp.train(tagger, zeros(), lsp.chunked(lsp.chain(5, 3), inputs, labels, max_bytes=100))


@pytest.mark.parametrize(
    "make",
    [lambda: (tagger, chain_data()), lambda: (segmenter, grid_data())],
    ids=["chain", "grid"],
)
def test_the_step_lowers_for_cuda_and_tpu_at_full_precision_without_the_host(make):
    model, data = make()

    def precise(params, x):
        with jax.default_matmul_precision("highest"):
            return model(params, x)

    step = jax.jit(
        lambda params: lsp.train(precise, params, data, counting="trw", max_steps=1).params
    )
    program = jax.export.export(step, platforms=["cuda", "tpu"])(zeros()).mlir_module()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(infeed|outfeed|send|recv)", program)
