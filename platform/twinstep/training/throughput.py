"""Measures how fast the steps go, and warns when the loader or recompilation slows them."""

import math
import resource
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.data import Batch
from twinstep.contracts.step import StepPlan
from twinstep.errors import listing

_STARVED_SHARE, _WINDOW_SECONDS, _WINDOW_STEPS = 0.25, 10.0, 10
_SPARE_COMPILATIONS = 4


class Timing(NamedTuple):
    step: float
    data: float
    ideal: float
    """Holds the time that the devices would take at their peak rate, or NaN."""
    examples: int


class Throughput:
    def __init__(
        self,
        config: Config,
        programs: int,
        compilations: Callable[[], int],
        device_memory: Callable[[], int | None],
        ideal: Callable[[StepPlan, Batch], float] | None = None,
    ) -> None:
        """Takes as `programs` the number of compilations to expect: stages times buckets."""
        self._config, self._programs, self._ideal = config, programs, ideal
        self._compilations, self._device_memory = compilations, device_memory
        self._clock = time.perf_counter()
        self._compiled = self._compiling_steps = 0
        self._compiled_for: Mapping[str, object] = {}
        self._window: list[float] | None = [0, 0.0, 0.0]
        """Sums recent steps, their seconds and their wait for data. It is None after a warning."""

    def stepped(self, plan: StepPlan, batch: Batch, waited: float, examples: int) -> Timing:
        seconds = time.perf_counter() - self._clock
        ideal = self._ideal(plan, batch) if self._ideal else math.nan
        self._clock = time.perf_counter()
        if (compiled := self._compilations()) > self._compiled:
            self._compiled = compiled
            self._check_recompiling(plan, batch)
        else:
            self._check_loader(seconds, waited)
        return Timing(seconds, waited, ideal, examples)

    def discount(self, seconds: float) -> None:
        """Keeps time spent on something else out of `time/step`."""
        self._clock += seconds

    def metrics(self, timings: list[Timing]) -> dict[str, float]:
        step, data, ideal, examples = np.mean(timings, axis=0).tolist()
        resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "time/step": step,
            "time/data": data,
            "time/compute": step - data,
            "time/examples_per_second": examples / step,
            "time/peak_memory": self._device_memory() or resident,
            **({} if math.isnan(ideal) else {"time/mfu": ideal / step}),
        }

    def _check_loader(self, seconds: float, waited: float) -> None:
        if self._window is None:
            return
        before = self._window
        steps, seconds, waited = before[0] + 1, before[1] + seconds, before[2] + waited
        if steps < _WINDOW_STEPS or seconds < _WINDOW_SECONDS:
            self._window = [steps, seconds, waited]
        elif waited < _STARVED_SHARE * seconds:
            self._window = [0, 0.0, 0.0]
        else:
            self._window, workers = None, self._config.dataset.workers
            terminal.warn(
                f"The loader holds training back: {waited / seconds:.0%} of the last {steps:.0f} "
                "steps' time went on waiting for data. If there are cores to spare, raise "
                f"dataset.workers from {'num_workers' if workers is None else workers}."
            )

    def _check_recompiling(self, plan: StepPlan, batch: Batch) -> None:
        kinds = {n: (a.shape, a.dtype) for n, a in batch.items() if isinstance(a, np.ndarray)}
        changed = [name for name, each in kinds.items() if self._compiled_for.get(name) != each]
        self._compiled_for, self._compiling_steps = kinds, self._compiling_steps + 1
        if self._compiling_steps == self._programs + _SPARE_COMPILATIONS + 1:
            cause = (
                f"The batch's {listing(changed)} changed in shape or type: pad to a few sizes."
                if changed
                else "TORCH_LOGS=recompiles or JAX_EXPLAIN_CACHE_MISSES=1 writes why to logs/."
            )
            terminal.warn(
                f"The step keeps recompiling: {self._compiling_steps} times by step "
                f"{plan.step + 1}. {cause}"
            )
