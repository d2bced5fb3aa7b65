"""Scaling of training.

Chains of 20 with 10 states and 200 random features, half the labels hidden. Times are the best of
two runs of ten Adam steps, after compilation. Each row runs in new processes. Working memory is
the peak less what the process held after training on four examples, which is JAX and its compiler.
Two processes each hold half of 20,000 examples and are pinned to one core, like the single process
that they are compared with.
"""

import os
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax

import latentsp as lsp
from benchmarks.harness import Context, in_new_process, peak_memory, table, timed

STATES, FEATURES, STEPS = 10, 200, 10
START = {"unary": np.zeros((FEATURES, STATES)), "edges": np.zeros((STATES, STATES))}
ADAM = optax.adam(0.01)


class Generated(Sequence):
    """Examples that exist only while they are read."""

    def __init__(self, count: int, length: int) -> None:
        self.count, self.length = count, length

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict:
        rng = np.random.default_rng(range(self.count)[index])
        return {"unary": rng.random((self.length, FEATURES), np.float32)}


def examples(count: int, length: int) -> tuple:
    labels = np.random.default_rng(0).integers(-STATES, STATES, (count, length), np.int8).clip(-1)
    return lsp.chain(length, STATES), Generated(count, length), labels


def fit(data: object, steps: int, **options: object) -> float:
    return timed(lsp.train, lsp.linear, START, data, optimizer=ADAM, max_steps=steps, **options)[1]


def step_time(data: object, **options: object) -> float:
    fit(data, 1, **options)
    return min(fit(data, STEPS, **options) for _ in range(2)) / (STEPS + 1)


def baseline_memory() -> int:
    fit(lsp.dataset(*examples(4, 20)), 1)
    return peak_memory()


def in_memory(count: int, length: int) -> list[str]:
    before, data = baseline_memory(), lsp.dataset(*examples(count, length))
    step, memory = step_time(data), peak_memory() - before
    times = f"{1e3 * step:.0f}", f"{1e6 * step / (count * length):.2f}"
    return [f"{count:,} × {length}", *times, f"{memory / 1e6:.0f}"]


def streamed(budget: int) -> str:
    before, count = baseline_memory(), 10 * budget // (20 * FEATURES * 4)
    fit(lsp.chunked(*examples(count, 20), max_bytes=budget), 1)
    return (
        f"With `max_bytes` at {budget / 1e6:.0f} MB, training on {10 * budget / 1e9:.0f} GB of "
        f"features takes {(peak_memory() - before) / 1e6:.0f} MB of working memory, "
        "compilation included."
    )


def one_process(rank: int, processes: int, port: int) -> float:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    data = lsp.dataset(*examples(20_000 // processes, 20))
    mesh = jax.make_mesh((processes,), ("data",))
    seconds = step_time(data, mesh=mesh)
    jax.distributed.shutdown()
    return seconds


def across(processes: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ThreadPoolExecutor(processes) as pool:
        ranks = range(processes)
        return max(pool.map(lambda rank: in_new_process(one_process, rank, processes, port), ranks))


def run(context: Context) -> Iterator[str]:
    sizes = (2_000, 20), (5_000, 20), (20_000, 20), (50_000, 20), (2_000, 200), (5_000, 200)
    header = "examples × variables", "a step (ms)", "for each variable (µs)", "working memory (MB)"
    yield table(header, [in_new_process(in_memory, *size) for size in sizes])
    yield in_new_process(streamed, 200_000_000)
    one, two = across(1), across(2)
    yield table(
        ["processes", "a step (ms)", "speed-up"],
        [[1, f"{1e3 * one:.0f}", "1.00×"], [2, f"{1e3 * two:.0f}", f"{one / two:.2f}×"]],
    )
    payload = 4 * (sum(w.size for w in START.values()) + 2 + len(lsp.Status))
    estimate = one / 64 + 2 * 63 * 50e-6 + 2 * payload / 1.25e9
    yield (
        f"Each process adds {payload:,} bytes to one all-reduce a step. **An estimate, not a "
        "measurement:** 64 such devices in a ring, "
        f"at 10 Gbit/s and 50 µs a hop, would take {1e3 * estimate:.0f} ms a step, "
        f"{one / estimate:.0f}× faster than one."
    )
