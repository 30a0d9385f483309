"""Computes how long a step's matrix products would take at the devices' peak rate."""

import functools
import re
from dataclasses import replace

import numpy as np

from twinstep import terminal
from twinstep.config.schema import Config
from twinstep.contracts.backend import make_cost_model
from twinstep.contracts.cost_model import CostModel
from twinstep.contracts.data import Batch, Facts
from twinstep.contracts.model import Definition
from twinstep.contracts.optimization import OptimizationPlan, Stage
from twinstep.contracts.step import StepPlan

_TERAFLOPS = {
    # These are dense rates in fp32, tf32 and 16 bits. An H200 has an H100's processor.
    r"H100.*(HBM3|SXM)|H200(?! NVL)": (66.9, 494.7, 989.4),
    r"H100.*PCIe": (51.2, 378, 756),
    r"A100": (19.5, 156, 312),
    r"L4\b": (30.3, 60, 121),
    r"V100-SXM": (15.7, 15.7, 125),
    r"T4\b": (8.1, 8.1, 65),
    r"TPU v4": (None, None, 275),
    r"TPU v5 ?(lite|e)": (None, None, 197),
}


def peak_flops(device_name: str, precision: str) -> float | None:
    for pattern, rates in _TERAFLOPS.items():
        if re.search(pattern, device_name):
            rate = rates[{"fp32": 0, "tf32": 1}.get(precision, 2)]
            return rate and rate * 1e12
    return None


class IdealTime:
    """Counts FLOPs as `plan` does, once for each stage and shape, leaving out recomputation."""

    def __init__(
        self,
        config: Config,
        definition: Definition,
        facts: Facts,
        optimization: OptimizationPlan,
        peak: float,
    ) -> None:
        self._config, self._definition, self._facts = config, definition, facts
        self._optimization, self._peak = optimization, peak
        self._known: dict[object, float] = {}
        self._countable = True

    def __call__(self, plan: StepPlan, batch: Batch) -> float:
        """Returns the step's ideal seconds, or NaN if the model cannot be traced without values."""
        stage = self._optimization.stages[plan.phase.name]
        case = stage, *(column.shape for column in batch.values())
        if self._countable and case not in self._known:
            try:
                self._known[case] = self._flops(stage, plan, batch) / self._peak
            except Exception as error:  # a figure for the log must never end a run
                self._countable = False
                terminal.warn(
                    f"time/mfu is not logged: counting FLOPs raised {type(error).__name__}."
                )
        return self._known.get(case, np.nan)

    def _flops(self, stage: Stage, plan: StepPlan, batch: Batch) -> float:
        """Returns one device's FLOPs in a step."""
        settings = self._config.backend
        rows = self._config.schedule.batch_size // settings.microbatches
        columns = {name: ((rows, *each.shape[1:]), each.dtype) for name, each in batch.items()}
        cost = self._cost_model.trace_cost(self._optimization, stage, columns, plan.knobs)
        return cost.flops * settings.microbatches / settings.total_devices

    @functools.cached_property
    def _cost_model(self) -> CostModel:
        settings = replace(self._config.backend, activation_checkpointing=False, accelerator="auto")
        return make_cost_model(settings, self._definition, self._facts)
