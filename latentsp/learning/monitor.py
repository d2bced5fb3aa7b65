"""Drive training from the host, for the progress bar, validation, callbacks and Ctrl-C.

None of those can act inside a compiled loop, so the loop is run in *segments* of a few steps.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from latentsp.core.status import Status
from latentsp.learning import loop
from latentsp.learning.evaluation.sources import Source
from latentsp.learning.fit import Fit
from latentsp.learning.loop import Progress
from latentsp.learning.optimizers.stepper import Stepper
from latentsp.learning.validation import EarlyStopping

# Short segments answer Ctrl-C sooner, but each return to the host copies the state.
SEGMENT_FRACTION = 0.1  # a segment should last this fraction of the run's time so far
SEGMENT_SECONDS = (0.5, 5.0)  # but no less and no more than this
MAX_SEGMENT_STEPS = 1024  # the length of the compiled loop's buffer of objective values


class _ProgressBar:
    """A tqdm bar that does nothing unless `is_shown`, so that tqdm stays optional."""

    def __init__(self, steps: int | None, is_shown: bool) -> None:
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


def _next_segment_steps(steps: int, segment_seconds: float, run_seconds: float) -> int:
    """Double the steps of a segment that was quicker than wanted, and otherwise halve them."""
    is_quick = segment_seconds < np.clip(SEGMENT_FRACTION * run_seconds, *SEGMENT_SECONDS)
    return min(2 * steps, MAX_SEGMENT_STEPS) if is_quick else max(1, steps // 2)


def supervise(
    stepper: Stepper,
    source: Source,
    progress: Progress,
    make_fit: Callable[[Progress, np.ndarray, Sequence[float]], Fit],
    max_steps: int,
    trims: bool,
    stopping: EarlyStopping | None,
    callback: Callable[[Fit], bool | None] | None,
    check_every: int,
    shows_progress: bool,
) -> tuple[Fit, Progress, bool]:
    """Train in segments, whose lengths do not affect the result.

    Every `check_every` steps there is a *check*, at which early stopping or the callback may end
    the run. `make_fit` takes the progress, the objective's values and the validation losses. With
    `trims`, the values are only those of the steps taken, and are not padded to `max_steps`.

    `stepper` is the optimizer with its step rule, `source` evaluates the objective, and `progress`
    is the loop's carry. Returns the fit, the last carry, and whether a check or Ctrl-C ended it.
    """
    first_step = int(progress.first_step)
    # `advance(progress, goal)` runs up to step `goal`, and returns the carry and the new values.
    advance = loop.make_advance(stepper, source, progress, MAX_SEGMENT_STEPS)
    values = np.zeros(max_steps + 1, progress.value.dtype)
    done = -1  # the steps taken in this call; -1 until the starting point has its value
    stop_status = None  # set when a check or Ctrl-C ends the run
    segment_steps, run_began = 1, time.perf_counter()

    def store_values(latest: Progress, new_values: ArrayLike) -> int:
        """Copy a segment's objective values into `values`, and return the steps now taken."""
        reached = int(latest.step) - first_step
        values[done + 1 : reached + 1] = np.asarray(new_values)[: reached - done]
        return reached

    def fit_so_far() -> Fit:
        latest = progress
        if stop_status is not None:
            latest = progress._replace(status=np.int32(stop_status))
        objective = values[: max(done, 0) + 1] if trims else values
        return make_fit(latest, objective, stopping.history if stopping else ())

    # The latest segment's result is kept, since Ctrl-C may come before its values are stored.
    segment: tuple[Progress, ArrayLike] = progress, []
    bar = _ProgressBar(None if trims else max_steps, shows_progress)
    try:
        while done < max_steps and not progress.is_finished and stop_status is None:
            goal = min(done + segment_steps, max_steps)
            if stopping or callback:
                next_check = (done // check_every + 1) * check_every
                goal = min(goal, next_check)
            began = time.perf_counter()
            segment = advance(progress, np.int32(first_step + goal))
            progress, done = segment[0], store_values(*segment)
            now = time.perf_counter()
            segment_steps = _next_segment_steps(segment_steps, now - began, now - run_began)
            bar.show(done, float(progress.value))

            is_check = done % check_every == 0 or done == max_steps or progress.is_finished
            if is_check and int(progress.status) < Status.INFEASIBLE:  # the run has not failed
                # While the temperature is still being lowered, early stopping waits.
                is_cooling = stepper.rule.is_cooling(progress.search.rule_state)
                stops_early = stopping and stopping.should_stop(progress, is_cooling)
                if callback and done > 0 and callback(fit_so_far()):
                    stop_status = Status(int(progress.status))
                if stops_early:
                    stop_status = Status.OK
    except KeyboardInterrupt:
        progress, done, stop_status = segment[0], store_values(*segment), Status.INTERRUPTED
        if callback and done > 0:
            callback(fit_so_far())  # so that a callback which saves checkpoints gets the last step
    finally:
        bar.close()
    fit = fit_so_far()
    if stopping is not None and stopping.best is not None:
        # The weights and the state are those that did best on the validation data.
        best = make_fit(stopping.best, values[:1], ())  # its objective's values are not used
        fit = replace(fit, params=best.params, state=best.state)
    return fit, progress, stop_status is not None
