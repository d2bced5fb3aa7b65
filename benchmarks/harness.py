"""What the benchmarks share: their settings, timing, tables and peers."""

import multiprocessing
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

PEERS = Path(__file__).parent / "peers"
NOT_RUN = "not run"


@dataclass(frozen=True)
class Context:
    data: Path | None
    pictures: Path | None
    pgmax: str | None  # the Python of PGMax's environment
    pystruct: str | None
    dino: str | None = None  # the name or folder of the DINOv2 model
    baseline: str | None = None  # the Python of an environment with another version of latentsp
    skweak: str | None = None
    pyagrum: str | None = None

    def load(self, name: str) -> dict[str, np.ndarray]:
        with np.load(self.data / name, allow_pickle=False) as archive:
            return dict(archive)

    def picture(self, figure: Any, name: str) -> str:
        """Save a Matplotlib figure, and return the Markdown that shows it, if pictures are kept."""
        if self.pictures is None:
            return ""
        self.pictures.mkdir(parents=True, exist_ok=True)
        figure.savefig(self.pictures / f"{name}.png", dpi=80)
        return f"![{name}]({self.pictures.name}/{name}.png)"


def timed(function: Callable, *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments, **options))
    return result, time.perf_counter() - start


def fastest(repeats: int, function: Callable, *arguments: Any) -> float:
    return min(timed(function, *arguments)[1] for _ in range(repeats))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def accuracy(predicted: Sequence, truth: Sequence) -> float:
    guesses, answers = (np.concatenate([np.ravel(y) for y in part]) for part in (predicted, truth))
    return float(np.mean(guesses == answers))


def hide(labels: Sequence[np.ndarray], share: float, seed: int = 0) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [np.where(rng.random(y.shape) < share, -1, y.astype(int)) for y in labels]


def run_peer(python: str, script: str, **arrays: Any) -> dict[str, np.ndarray]:
    """Run a script from peers/ in its own environment, passing arrays both ways."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder) / "in.npz", Path(folder) / "out.npz"
        np.savez(source, **arrays)
        subprocess.run(
            [python, PEERS / script, source, target], check=True, stdout=subprocess.DEVNULL
        )
        with np.load(target, allow_pickle=False) as archive:
            return dict(archive)


def pgmax(python: str, graph: Any, potentials: dict, **options: Any) -> dict[str, np.ndarray]:
    """PGMax's times and marginals after each of `sweeps`."""
    arrays = {
        "num_states": graph.num_states,
        "unary": potentials["unary"],
        "temperature": 1,
        "damping": 0,
        "repeats": 3,
    }
    for name, scopes in graph.scopes.items():
        arrays |= {
            f"scopes_{name}": scopes,
            f"tables_{name}": np.broadcast_to(potentials[name], graph.shapes[name]),
        }
    return run_peer(python, "run_pgmax.py", **(arrays | options))


def peak_memory() -> int:
    """The most that this process has held, in bytes. Linux only."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def in_new_process(function: Callable, *arguments: Any) -> Any:
    """Call a module-level function with nothing compiled or allocated yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
