"""Estimates of the true marginals.

`estimate` gets 20 s for each UAI model with published marginals. Cells give the mean over a family
of the marginals' mean total-variation error. With `max_bytes=0` no cluster exceeds 2¹⁶ entries,
which still holds the narrowest models whole. `mini_buckets` and `infer` have their defaults.

The parity code has 204 bits, each in 3 checks of 6, and each frame has 5% of its bits flipped. A
frame is wrong if the likelier value of any bit is. There `estimate` has its defaults.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import jax
import numpy as np

import latentsp as lsp
from benchmarks.harness import Context, table, timed
from benchmarks.uai_marginals import error
from benchmarks.uai_models import instances

SECONDS, BITS, FRAMES, FLIPS = 20, 204, 40, 0.05


def on_uai(context: Context) -> Iterator[str]:
    results, methods, longest = defaultdict(list), defaultdict(Counter), 0.0
    for instance in instances(context.data):
        if instance.log_partition is None:
            continue
        model = instance.read()
        if (truth := instance.marginals(model[0])) is None:
            continue
        narrow, seconds = timed(lsp.estimate, *model, SECONDS, max_bytes=0)
        allowed, other = timed(lsp.estimate, *model, SECONDS)
        singles = [lsp.infer(*model, counting=name) for name in ("trw", "bethe")]
        found = allowed, narrow, *singles, lsp.mini_buckets(*model)
        errors = [error(own.marginals["unary"], truth) for own in found]
        results[instance.family].append(
            [*errors, abs(narrow.log_partition - instance.log_partition)]
        )
        methods[instance.family][narrow.method] += 1
        longest = max(longest, seconds, other)
        jax.clear_caches()
    header = ["family", "`estimate`", "`max_bytes=0`", '"trw"', '"bethe"', "`mini_buckets`"]
    yield table(
        [*header, "error in ln Z, `max_bytes=0`", "its methods"],
        (
            [
                family,
                *(f"{x:.3f}" for x in np.mean(own, 0)),
                ", ".join(f"{name} ({count})" for name, count in methods[family].most_common()),
            ]
            for family, own in results.items()
        ),
    )
    yield f"The longest call took {longest:.1f} s."


def parity_code(rng: np.random.Generator) -> tuple[lsp.Graph, np.ndarray]:
    """Gallager's construction: each of three shuffles of the bits is cut into checks."""
    checks = np.concatenate([rng.permutation(BITS).reshape(-1, 6) for _ in range(3)])
    is_odd = np.indices([2] * 6).sum(0) % 2
    return lsp.factor_graph([2] * BITS, {"checks": checks}), np.where(is_odd, -np.inf, 0)


def on_parity_code() -> str:
    graph, checks = parity_code(rng := np.random.default_rng(0))
    methods = {
        "`estimate`": lsp.estimate,
        '"bethe"': lambda *model: lsp.infer(*model, counting="bethe"),
        '"trw"': lambda *model: lsp.infer(*model, counting="trw"),
    }
    runs = defaultdict(list)
    for received in rng.random((FRAMES, BITS)) < FLIPS:  # the word that was sent is all zeros
        unary = np.log(np.where(received[:, None] == [False, True], 1 - FLIPS, FLIPS))
        for name, method in methods.items():
            found, seconds = timed(method, graph, {"unary": unary, "checks": checks})
            runs[name].append((np.argmax(found.marginals["unary"], 1).any(), seconds / FRAMES))
    totals = {name: np.sum(own, 0) for name, own in runs.items()}
    return table(
        ["parity code", f"frames wrong, of {FRAMES}", "seconds a frame"],
        ([name, int(wrong), f"{seconds:.2f}"] for name, (wrong, seconds) in totals.items()),
    )


def run(context: Context) -> Iterator[str]:
    yield from on_uai(context)
    yield on_parity_code()
