"""Watch a run between its compiled stretches: progress, validation and callbacks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class EarlyStopping:
    loss: Callable[[Any], float]
    patience: int
    history: list[float] = field(default_factory=list)
    best_params: Any = None
    best: float = math.inf
    misses: int = 0

    def should_stop(self, params: Any) -> bool:
        self.history.append(self.loss(params))
        self.misses += 1
        if self.history[-1] < self.best:
            self.best, self.best_params, self.misses = self.history[-1], params, 0
        return self.misses >= self.patience


class ProgressBar:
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
