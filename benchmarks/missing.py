"""Which peers are missing, and which benchmarks cannot run without them."""

from collections.abc import Collection
from importlib.util import find_spec

from benchmarks.harness import Context

# Each peer's module, and the benchmarks that are skipped without it.
INSTALLED = {
    "CRFsuite": (
        "pycrfsuite",
        {
            "conll",
            "small_jobs",
            "neural_tagger",
            "ocr",
            "deep_ocr",
            "exact_training",
            "entities",
            "crowds",
            "bags",
        },
    ),
    "PyMaxflow": ("maxflow", {"stereo", "grabcut"}),
    "toulbar2": ("pytoulbar2", {"uai_map"}),
}
# Each peer's option, and the benchmarks that leave its cells empty without it.
GIVEN = {
    "PGMax": ("pgmax", {"first_answers", "sweeps", "uai_marginals"}),
    "PyStruct": ("pystruct", {"snakes"}),
    "skweak": ("skweak", {"entities"}),
    "pyAgrum": ("pyagrum", {"bayesian"}),
}


def not_installed(names: Collection[str]) -> list[str]:
    return [
        peer
        for peer, (module, users) in INSTALLED.items()
        if users.intersection(names) and not find_spec(module)
    ]


def skipped_peers(names: Collection[str], context: Context) -> list[str]:
    """The peers of these benchmarks that cannot run, each with the reason."""
    return [f"{peer} (not installed)" for peer in not_installed(names)] + [
        f"{peer} (no --{option})"
        for peer, (option, users) in GIVEN.items()
        if users.intersection(names) and not getattr(context, option)
    ]
