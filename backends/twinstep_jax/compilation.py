"""Compiles the trainer's own step from abstract arrays, for virtual devices on the CPU."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.backend import clear_backends

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.cost_model import Columns, Compiled
from twinstep.contracts.optimization import OptimizationPlan, Stage
from twinstep_jax import state as states
from twinstep_jax import tuning
from twinstep_jax.layout import Layout
from twinstep_jax.traffic import bytes_sent
from twinstep_jax.trainer import JaxTrainer


class AbstractTrainer(JaxTrainer):
    """Has the shapes and shardings of a trainer's state, and none of its values."""

    def __init__(self, spec: TrainerSpec, optimization: OptimizationPlan) -> None:
        super().__init__(spec, Layout(_virtual(spec.backend.total_devices), spec.backend.mesh))
        self._optimization = optimization
        self._state, self._fixed = states.abstract(spec, self._twin, optimization, self._layout)

    def traced(self, stage: Stage, columns: Columns, knobs: Mapping[str, float]) -> Any:
        """Returns the step as `jax.jit` has traced it, which can be lowered for any platform."""
        count = self._spec.backend.microbatches
        batch = {
            name: jax.ShapeDtypeStruct(
                shape if count == 1 else (count, *shape),
                jax.dtypes.canonicalize_dtype(dtype),
                sharding=self._layout.of_batch(count),
            )
            for name, (shape, dtype) in columns.items()
        }
        inputs = np.zeros(len(knobs), np.float32), np.zeros(2, np.uint32)
        step: Any = self._compile_step(stage, tuple(knobs))
        with tuning.for_cpu(self._spec.backend.accelerator == "cpu"):
            return step.trace(self._state, self._fixed, batch, *inputs)

    def compiled(self, stage: Stage, columns: Columns, knobs: Mapping[str, float]) -> Compiled:
        program = self.traced(stage, columns, knobs).lower().compile()
        sizes = program.memory_analysis()
        return Compiled(
            arguments=sizes.argument_size_in_bytes,
            temporaries=sizes.temp_size_in_bytes,
            sent=dict(bytes_sent(program.as_text(), self._layout.mesh.size)),
        )


def _virtual(count: int) -> list[jax.Device]:
    if jax.device_count("cpu") < count:
        clear_backends()
        jax.config.update("jax_num_cpu_devices", count)
    return jax.devices("cpu")[:count]
