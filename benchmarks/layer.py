"""The sequence layer against a hand-written scan.

A batch of 32 sequences of 16 to 128 positions, with a traced mask, start and end scores and one
table, under `jit`. The loss comes with its gradient in all four. *BIO* forbids the transitions into
an I tag from another chunk: with `-inf` for us, and with -1e4 for the scan, whose gradient would
otherwise be NaN. The scan is the quickest of three: `logsumexp` with the batch first or last, and a
product of matrices, which is not safe from underflow and so is shown apart. Times are the best of
30 calls, taken in turn; compilation, tracing included, is the best of two new processes.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import latentsp as lsp
from benchmarks.harness import Context, in_new_process, table, timed

BATCH, LENGTH = 32, 128


def problem(tags: int, never: float | None) -> tuple[dict, np.ndarray, np.ndarray]:
    """Scores, masks and labels. Odd tags begin a chunk, and the next tag continues it."""
    rng = np.random.default_rng(0)
    shapes = {"unary": (BATCH, LENGTH, tags), "edges": (tags, tags), "start": tags, "end": tags}
    scores = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    before, after = np.indices((tags, tags))
    if never is not None:
        is_inside = (after > 0) & (after % 2 == 0)
        scores["edges"][is_inside & (before != after) & (before != after - 1)] = never
    mask = np.arange(LENGTH) < rng.integers(16, LENGTH + 1, (BATCH, 1))
    labels = 1 + 2 * rng.integers(tags // 2, size=(BATCH, LENGTH), dtype=np.int32)
    return jax.device_put((scores, mask, labels))


def _each(function: Callable, scores: dict, mask: jax.Array, *rest: jax.Array) -> jax.Array:
    def one(unary: jax.Array, mask: jax.Array, *rest: jax.Array) -> jax.Array:
        return function(lsp.sequence(mask, unary.shape[1]), scores | {"unary": unary}, *rest)

    return jax.vmap(one)(scores["unary"], mask, *rest)


def our_loss(scores: dict, mask: jax.Array, labels: jax.Array) -> jax.Array:
    return _each(lsp.loss, scores, mask, labels).sum()


def our_decoder(scores: dict, mask: jax.Array, _: jax.Array) -> jax.Array:
    return _each(lsp.decode, scores, mask).labels


def _batch_first(alpha: jax.Array, table: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(alpha[:, :, None] + table[None], 1)


def _batch_last(alpha: jax.Array, table: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(alpha.T[:, None] + table[:, :, None], 0).T


def _by_product(alpha: jax.Array, table: jax.Array) -> jax.Array:
    top = lax.stop_gradient(alpha.max(1, keepdims=True))
    return jnp.log(jnp.exp(alpha - top) @ jnp.exp(table)) + top


def scan_loss(through: Callable, scores: dict, mask: jax.Array, labels: jax.Array) -> jax.Array:
    def step(alpha: jax.Array, row: tuple) -> tuple[jax.Array, None]:
        return jnp.where(row[1][:, None], through(alpha, scores["edges"]) + row[0], alpha), None

    unary = scores["unary"]
    rows = unary.swapaxes(0, 1)[1:], mask.T[1:]
    alpha, _ = lax.scan(step, unary[:, 0] + scores["start"][None], rows)
    last = jnp.take_along_axis(labels, mask.sum(1, keepdims=True) - 1, 1)
    gold = jnp.where(mask, jnp.take_along_axis(unary, labels[..., None], 2)[..., 0], 0).sum()
    gold += jnp.where(mask[:, 1:], scores["edges"][labels[:, :-1], labels[:, 1:]], 0).sum()
    gold += scores["start"][labels[:, 0]].sum() + scores["end"][last].sum()
    return jax.nn.logsumexp(alpha + scores["end"][None], 1).sum() - gold


def viterbi(scores: dict, mask: jax.Array, _: jax.Array) -> jax.Array:
    """It keeps the scores and finds each predecessor on the way back, which is the quicker way."""

    def step(best: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
        new = (best[:, :, None] + scores["edges"][None]).max(1) + row[0]
        return jnp.where(row[1][:, None], new, best), best

    def back(state: jax.Array, row: tuple) -> tuple[jax.Array, jax.Array]:
        return jnp.where(row[1], (row[0] + scores["edges"].T[state]).argmax(1), state), state

    unary, present = scores["unary"].swapaxes(0, 1), mask.T[1:]
    best, earlier = lax.scan(step, unary[0] + scores["start"][None], (unary[1:], present))
    last = (best + scores["end"][None]).argmax(1)
    first, rest = lax.scan(back, last, (earlier, present), reverse=True)
    return jnp.where(mask, jnp.concatenate([first[None], rest]).T, -1)


LOSSES = {"ours": our_loss} | {
    way.__name__: functools.partial(scan_loss, way)
    for way in (_batch_first, _batch_last, _by_product)
}
PROGRAMS = {name: jax.value_and_grad(loss) for name, loss in LOSSES.items()}
PROGRAMS |= {"our decoder": our_decoder, "viterbi": viterbi}


def compilation(name: str, tags: int) -> float:
    arguments = problem(tags, None)
    jax.jit(jnp.sin)(arguments[0]["start"])  # XLA's own start-up is not counted
    return timed(lambda: jax.jit(PROGRAMS[name]).lower(*arguments).compile())[1]


def steady(tags: int, is_bio: bool, programs: dict[str, Callable]) -> dict[str, float]:
    """Milliseconds, after checking that the programs agree."""
    given = {
        n: problem(tags, (-np.inf if "our" in n else -1e4) if is_bio else None) for n in programs
    }
    results = {name: program(*given[name]) for name, program in programs.items()}
    np.testing.assert_array_equal(results["our decoder"], results["viterbi"])
    for ours, theirs in zip(
        *(jax.tree.leaves(results[n]) for n in ("ours", "_batch_first")), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)
    rounds = [[timed(f, *given[name])[1] for name, f in programs.items()] for _ in range(30)]
    return dict(zip(programs, 1e3 * np.min(rounds, 0), strict=True))


def run(context: Context) -> Iterator[str]:
    rows, programs = [], {name: jax.jit(program) for name, program in PROGRAMS.items()}
    for tags in 9, 17, 64:
        for is_bio in False, True:
            ms = steady(tags, is_bio, programs)
            scan = min(ms["_batch_first"], ms["_batch_last"])
            losses = (
                f"{ms['ours']:.2f}",
                f"{scan:.2f}",
                f"{scan / ms['ours']:.1f}×",
                f"{ms['_by_product']:.2f}",
            )
            rows.append(
                [tags, "BIO" * is_bio, *losses, f"{ms['our decoder']:.2f}", f"{ms['viterbi']:.2f}"]
            )
    losses = "our loss (ms)", "scan (ms)", "speed-up", "unsafe scan (ms)"
    yield table(["tags", "forbidden", *losses, "our `decode` (ms)", "Viterbi (ms)"], rows)
    names = "ours", "_batch_first", "our decoder", "viterbi"
    seconds = np.min([[in_new_process(compilation, n, 17) for n in names] for _ in range(2)], 0)
    yield table(
        ["compilation, 17 tags (s)", "ours", "by hand"],
        [
            [name, *(f"{x:.2f}" for x in pair)]
            for name, pair in zip(("loss", "decoder"), seconds.reshape(2, 2), strict=True)
        ],
    )
