"""Watch a run between its compiled stretches: progress, validation, callbacks and Ctrl-C."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from latentsp.core.status import Status
from latentsp.learning import loop
from latentsp.learning.fit import Fit
from latentsp.learning.loop import Progress, Source
from latentsp.learning.stepper import Stepper

# Outside jit, the loop returns to the host to notice Ctrl-C and show progress. Each return copies
# the state and allocates anew, so stretches grow to this share of the run, within these seconds.
STRETCH_SHARE, STRETCH_SECONDS, MAX_STRETCH = 0.1, (0.5, 5.0), 1024


@dataclass
class EarlyStopping:
    loss: Callable[[Any], float]
    patience: int
    history: list[float] = field(default_factory=list)
    best_params: Any = None
    best: float = math.inf
    misses: int = 0

    def should_stop(self, params: Any, is_warm: bool) -> bool:
        """Weights that suit a warmer temperature say little about those to come."""
        self.history.append(self.loss(params))
        self.misses += not is_warm
        if self.history[-1] < self.best:
            self.best, self.best_params, self.misses = self.history[-1], params, 0
        return self.misses >= self.patience


class _ProgressBar:
    def __init__(self, steps: int, is_shown: bool) -> None:
        self.bar = None
        if is_shown:
            try:
                from tqdm.auto import tqdm
            except ImportError:
                raise ImportError(
                    'progress=True needs tqdm: install the "progress" extra'
                ) from None
            self.bar = tqdm(total=steps, desc="training", unit="step")

    def show(self, steps: int, objective: float) -> None:
        if self.bar is not None:
            self.bar.set_postfix(objective=f"{objective:.6g}", refresh=False)
            self.bar.update(steps - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def supervise(
    stepper: Stepper,
    source: Source,
    progress: Progress,
    make_fit: Callable[[Progress, Any, Any], Fit],
    max_steps: int,
    stopping: EarlyStopping | None,
    callback: Callable[[Fit], bool | None] | None,
    check_every: int,
    shows_progress: bool,
) -> Fit:
    """Run in stretches, with the checks between them. Their lengths do not affect the result."""
    start = int(progress.first_step)
    advance = loop.stretches(stepper, source, progress, MAX_STRETCH)
    values = np.zeros(max_steps + 1, progress.value.dtype)
    done, stretch, status, first = -1, 1, None, time.perf_counter()

    def absorb(latest: Progress, new: Any) -> int:
        reached = int(latest.step) - start
        values[done + 1 : reached + 1] = np.asarray(new)[: reached - done]
        return reached

    def fit() -> Fit:
        latest = progress if status is None else progress._replace(status=np.int32(status))
        return make_fit(latest, values, stopping.history if stopping else ())

    pending: tuple[Progress, Any] = progress, []
    bar = _ProgressBar(max_steps, shows_progress)
    try:
        while done < max_steps and not progress.is_finished and status is None:
            goal = min(done + stretch, max_steps)
            if stopping or callback:
                goal = min(goal, (done // check_every + 1) * check_every)
            began = time.perf_counter()
            pending = advance(progress, np.int32(start + goal))
            progress, done = pending[0], absorb(*pending)
            now = time.perf_counter()
            is_quick = now - began < np.clip(STRETCH_SHARE * (now - first), *STRETCH_SECONDS)
            stretch = min(2 * stretch, MAX_STRETCH) if is_quick else max(1, stretch // 2)
            bar.show(done, float(progress.value))
            is_check = done % check_every == 0 or done == max_steps or progress.is_finished
            if is_check and int(progress.status) < Status.INFEASIBLE:
                params, is_warm = (
                    progress.search.variables,
                    stepper.guard.is_warm(progress.search.watch),
                )
                is_stale = stopping and stopping.should_stop(params, is_warm)
                if callback and done > 0 and callback(fit()):
                    status = Status(int(progress.status))
                status = Status.OK if is_stale else status
    except KeyboardInterrupt:
        progress, done, status = pending[0], absorb(*pending), Status.INTERRUPTED
        if callback and done > 0:
            callback(fit())
    finally:
        bar.close()
    if stopping is None or stopping.best_params is None:
        return fit()
    return replace(fit(), params=stopping.best_params)
