"""Trains a `LightningModule` on JAX, in the order of the Lightning backend's step."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.data import Batch, Place
from twinstep.contracts.draws import stable_hash
from twinstep.contracts.optimization import OptimizationPlan, Stage, Update
from twinstep.contracts.optimizer_config import MAIN, RuleConfig
from twinstep.contracts.outputs import Knobs, Totals
from twinstep.contracts.seeding import seed_global_generators
from twinstep.contracts.step import StepPlan
from twinstep.contracts.tensors import Lazy, Tensors, strip_prefix
from twinstep.contracts.trainer import Pending, Saving
from twinstep.errors import Unsupported
from twinstep.training.grad_scaling import GradScaling, unscale_and_clip
from twinstep.training.totals import NO_GRADIENT, count_flags
from twinstep_bridge import dtypes
from twinstep_bridge.lightning_module.descent import move_updates_to_devices
from twinstep_bridge.lightning_module.mirror import Mirror
from twinstep_bridge.lightning_module.step import TracedStep
from twinstep_bridge.twin import BridgedTwin
from twinstep_jax import state as states
from twinstep_jax import tuning
from twinstep_jax.layout import Layout
from twinstep_jax.step import State, Step
from twinstep_jax.trainer import JaxTrainer
from twinstep_jax.twin import Arrays
from twinstep_lightning.lightning_module.course import Course
from twinstep_lightning.sharding import fill
from twinstep_lightning.trainer import as_tensor


class ModuleTrainer(JaxTrainer):
    """Has the real module on the host. A `Mirror` holds its tensors' values on the devices."""

    def __init__(self, spec: TrainerSpec, layout: Layout) -> None:
        _refuse_settings(spec)
        super().__init__(spec, layout)
        self._adapter: Any = self._torch.adapter
        self._mirror = Mirror(layout)
        self._step = TracedStep(self._torch, spec.backend, layout, self._gathering, self._mirror)
        course: Any = self._adapter.hooks
        self.hooks = _MirroredHooks(course, self._mirror, self._weights)
        self._parameters: dict[str, nn.Parameter] = dict(self._torch.model.named_parameters())
        self._own: Any = None
        self._stage: Stage | None = None

    def _make_twin(self) -> Any:
        spec = self._spec
        build = functools.partial(spec.definition.torch, spec.facts)
        twin = BridgedTwin(build, spec.backend, spec.build_seed, empty=False)
        self._torch = twin.torch
        return twin

    def _weights(self) -> dict[str, Tensor]:
        """Looks the buffers up anew on each call, because a hook may replace one."""
        model = self._torch.model
        buffers = {name: model.get_buffer(name) for name in self.module_spec.statistics}
        return _named("model", self._parameters | buffers)

    def _arrays(self, kind: str, tensors: Mapping[str, Any]) -> Arrays:
        return _unnamed(self._mirror.arrays(_named(kind, tensors)))

    def load(self, optimization: OptimizationPlan, state: Tensors) -> None:
        for name, tensor in (weights := self._weights()).items():
            if name in state:
                fill(tensor, state[name])
        if update := optimization.updates.get(MAIN):
            self._own = self._adapter.optimizer(update, self._parameters)
        if self._own:
            self._own.load(strip_prefix("optimizer", state))
            own, settings = self._own.native, self._spec.backend
            move_updates_to_devices(own, self._parameters, self._mirror, settings)
            # Its moments are in the mirror, so to the JAX backend this update has no parameters.
            idle = Update(MAIN, "", RuleConfig(clip=optimization.updates[MAIN].rule.clip), ())
            optimization = replace(optimization, updates={MAIN: idle})
        values = {name: Lazy.of(dtypes.as_array(each)) for name, each in weights.items()}
        super().load(optimization, state | values)
        self._state = self._state._replace(model={})
        self._rules = _Rules(self._spec, self._twin, optimization, self._gathering)
        self._adapter.start(self._torch, torch.device("cpu"), state, trains=bool(update))

    def optimized(self) -> Collection[str] | None:
        return list(self._adapter.learning(())) if self._own else None

    def step(self, batch: Batch, plan: StepPlan) -> Pending:
        stage, adapter = self._optimization.stages[plan.phase.name], self._adapter
        self._torch.set_mode(stage.frozen)
        tensors, scalers = self._on_host(batch, plan), self._state.scaler
        scaler = dtypes.as_tensor(scalers[MAIN]) if scalers else None
        gain = (1.0 if scaler is None else float(scaler[0])) / self._spec.batch_size
        parts = adapter.microbatches(tensors, self._spec.backend.microbatches)
        before: Arrays = {}
        loss, count = 0.0, 0.0
        for number, part in enumerate(parts):
            with self._mirror:
                adapter.before_forward(part)
            self._torch.hold_frozen_layers()
            trained, size = self._let_learn(stage), float(part["weight"].sum())
            moment = np.array([self._spec.seed, plan.step, number], np.uint32)
            value, replaced = self._both_passes(trained, stage, gain * size, moment)
            before = replaced | before
            loss, count = (loss, count) if value is None else (loss + value * size, count + size)
            with self._mirror:
                adapter.after_backward(gain, last=part is parts[-1])
                if part is not parts[-1]:
                    adapter.after_batch()
        totals = self._update(trained, (loss, count), gain, scaler, plan)
        if totals[f"_skipped/{MAIN}"][0]:
            self._mirror.update(self._weights(), _named("model", before))
        with self._mirror:
            adapter.after_batch()
        self._torch.model.zero_grad()
        self._mirror.bring_back(_named("gradient", self._parameters))
        self._average()
        return _known(totals | count_flags(tensors))

    def _on_host(self, batch: Batch, plan: StepPlan) -> Batch:
        """Seeds the hooks as the Lightning backend does, and gives them tensors and lists."""
        seed_global_generators(stable_hash(self._spec.seed, plan.step, 0))
        arrays = {name: each for name, each in batch.items() if isinstance(each, np.ndarray)}
        return batch | {
            name: each.tolist() if each.dtype.kind == "U" else as_tensor(each)
            for name, each in arrays.items()
        }

    def _let_learn(self, stage: Stage) -> dict[str, nn.Parameter]:
        if self._own:
            return dict(self._adapter.learning(stage.frozen))
        names = self._optimization.trained(MAIN, stage)
        if stage != self._stage:
            self._stage, learning = stage, set(names)
            for name, each in self._parameters.items():
                each.requires_grad_(name in learning)
        return {name: self._parameters[name] for name in names}

    def _both_passes(
        self, trained: Mapping[str, Tensor], stage: Stage, gain: float, moment: np.ndarray
    ) -> tuple[float | None, Arrays]:
        """Returns a micro-batch's loss, and the earlier values of the buffers that it moves."""
        weights = self._weights()
        arrays, earlier = _unnamed(self._mirror.arrays(weights)), self._gradient_arrays(trained)
        replay, buffers, gradients = self._step(arrays, tuple(trained), earlier, gain, moment)
        moved = {name: each for name, each in buffers.items() if name not in stage.frozen}
        self._mirror.update(weights, _named("model", moved))
        self._set_gradients({name: gradients.pop(name) for name in earlier})
        with self._mirror:
            self._adapter.accept(output := replay())
            if output is not None:
                self._adapter.before_backward()
        self._set_gradients(gradients)
        return output and float(output["loss"]), {name: arrays[name] for name in moved}

    def _gradient_arrays(self, trained: Mapping[str, Tensor]) -> Arrays:
        found = {name: each.grad for name, each in trained.items() if each.grad is not None}
        return self._arrays("gradient", found)

    def _set_gradients(self, gradients: Arrays) -> None:
        """Gives the parameters gradients whose values reach the host only if a hook reads them."""
        learning = {name: self._parameters[name] for name in gradients}
        for each in learning.values():
            each.grad = torch.empty_like(each) if each.grad is None else each.grad
        tensors = {name: each.grad for name, each in learning.items()}
        self._mirror.update(_named("gradient", tensors), _named("gradient", gradients))

    def _update(
        self, trained: Any, loss: tuple[float, float], gain: float, scaler: Any, plan: StepPlan
    ) -> Totals:
        gradients, knobs = self._gradient_arrays(trained), plan.knobs
        squares = dtypes.as_tensor(_squares(list(gradients.values())))
        totals: Any = {"loss": tuple(torch.tensor(loss))}
        clip = knobs["clip"] if self._optimization.updates[MAIN].rule.clip else None
        scaling = unscale_and_clip(torch, MAIN, totals, squares.sum(), gain, clip, scaler)
        if self._spec.check_gradients:
            sizes = dict.fromkeys(trained, 0.0) | dict(zip(gradients, squares, strict=True))
            scaling.totals.update({NO_GRADIENT + name: (s, s) for name, s in sizes.items()})
        if scaler is not None:
            placed = jax.device_put(scaling.scaler.numpy(), self._layout.replicated)
            self._state = self._state._replace(scaler={MAIN: placed})
        if scaling.finite and scaling.factor != 1:
            self._set_gradients(gradients := _scaled(gradients, scaling.factor.numpy()))
        if self._own:
            with self._mirror:
                self._own.step(knobs, scaling, {})
        elif scaling.finite:
            self._descend(trained, gradients, knobs)
        return scaling.totals

    def _descend(self, trained: Any, gradients: Arrays, knobs: Mapping[str, float]) -> None:
        """Makes the update of one of Twinstep's own optimizers."""
        slots = {key: each for key, each in self._state.optimizer.items() if key[0] in trained}
        state = State(self._arrays("model", trained), slots, {}, {})
        if (key := tuple(trained)) not in self._programs:
            shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
            self._programs[key] = jax.jit(
                self._rules.descended,
                donate_argnums=0,
                out_shardings=shardings,
                compiler_options=tuning.compiler_options(self._spec.backend),
            )
        state = self._programs[key](state, gradients, {n: np.float32(v) for n, v in knobs.items()})
        self._mirror.update(_named("model", trained), _named("model", state.model))
        self._state = self._state._replace(optimizer=self._state.optimizer | state.optimizer)

    def _average(self) -> None:
        if not (ema := self._state.ema):
            return
        if "ema" not in self._programs:
            shardings = {name: each.sharding for name, each in ema.items()}
            self._programs["ema"] = jax.jit(
                self._rules.averaged, donate_argnums=0, out_shardings=shardings
            )
        averaged = self._programs["ema"](ema, self._arrays("model", self._parameters))
        self._state = self._state._replace(ema=averaged)

    @torch.no_grad()
    def evaluate(self, batch: Batch, plan: StepPlan) -> Pending:
        """Runs a step of validation, testing or prediction on the host, in eager torch."""
        tensors = self._on_host(batch, plan)
        self._adapter.before_forward(tensors)
        self._torch.set_mode(None)
        totals, _ = self._torch("__call__", tensors, {}, plan.phase.active)
        self._adapter.after_batch()
        return _known(totals | count_flags(tensors))

    def predict(self, method: str, batch: Batch, plan: StepPlan) -> Batch:
        raise Unsupported("Calling a LightningModule's method with (batch, knobs)")

    @contextlib.contextmanager
    def using_ema(self) -> Iterator[None]:
        tensors = _named("model", {name: self._parameters[name] for name in self._state.ema})
        own = self._mirror.arrays(tensors)
        self._mirror.update(tensors, _named("model", self._state.ema))
        self._mirror.bring_back(tensors)
        try:
            yield
        finally:
            self._mirror.update(tensors, own)

    def _present_state(self) -> tuple[Arrays, dict[str, Any]]:
        state = self._state._replace(model=_unnamed(self._mirror.arrays(self._weights())))
        arrays, layout = states.flatten(state, self._twin, self._optimization)
        moments = _named("optimizer", self._own.state()) if self._own else {}
        return arrays | self._mirror.arrays(moments), layout

    def save(self, folder: Path) -> Saving:
        with self._mirror:
            host = {name: each.numpy() for name, each in self._adapter.host_state().items()}
        arrays, layout = self._present_state()
        return self._writer.save(
            folder, arrays | jax.device_put(host, self._layout.replicated), layout
        )

    def compilations(self) -> int:
        return 0 if self._spec.backend.compile is False else self._step.compilations


class _Rules(Step):
    """Offers the parts of the JAX backend's step that come after the gradients."""

    def descended(self, state: State, gradients: Arrays, knobs: Mapping[str, Any]) -> State:
        update, scaling = self._optimization.updates[MAIN], GradScaling(True, 1.0, None, {})
        gradients = jax.tree.map(jnp.zeros_like, state.model) | gradients
        return self._descend(update, gradients, scaling, state, Knobs(knobs))

    def averaged(self, ema: Arrays, weights: Arrays) -> Arrays:
        return self._averaged(State(weights, {}, ema, {}))


class _MirroredHooks:
    """Implements `Hooks` by a `Course` whose every look at a tensor finds its present values."""

    def __init__(self, course: Course, mirror: Mirror, weights: Any) -> None:
        self._course, self._mirror, self._weights = course, mirror, weights
        self.begin_loader, self.write_predictions = course.begin_loader, course.write_predictions

    def begin_step(self, step: int, place: Place) -> None:
        with self._mirror:
            self._course.begin_step(step, place)

    def end_step(self, last: bool, log: bool) -> dict[str, float]:
        with self._mirror:
            return self._course.end_step(last, log)

    @contextlib.contextmanager
    def evaluating(
        self, lasting: bool, batches: Sequence[int | None]
    ) -> Iterator[list[dict[str, float]]]:
        self._mirror.bring_back(self._weights())  # A scripted layer would not be seen to read them.
        with self._mirror, self._course.evaluating(lasting, batches) as found:
            yield found

    def tear_down(self) -> None:
        with self._mirror:
            self._course.tear_down()

    def card(self) -> dict[str, Any]:
        with self._mirror:
            return self._course.card()


def _refuse_settings(spec: TrainerSpec) -> None:
    if (processes := jax.process_count()) > 1:
        raise Unsupported(
            f"A LightningModule on backend=jax in {processes} processes",
            "Use one process, which drives all the devices of a node, or backend=lightning.",
        )
    if spec.finds_nans:
        raise Unsupported(
            "debug=nan for a LightningModule on backend=jax", "Add backend=lightning."
        )


def _named(kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{kind}/{name}": each for name, each in values.items()}


def _unnamed(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name.partition("/")[2]: each for name, each in values.items()}


def _known(totals: Totals) -> Pending:
    found = {name: (float(total), float(count)) for name, (total, count) in totals.items()}
    return lambda: found


@jax.jit
def _squares(gradients: list[jax.Array]) -> jax.Array:
    return jnp.array([jnp.sum(jnp.square(jnp.abs(each)), dtype=jnp.float32) for each in gradients])


@functools.partial(jax.jit, donate_argnums=0)
def _scaled(gradients: Arrays, factor: jax.Array) -> Arrays:
    return {name: (each * factor).astype(each.dtype) for name, each in gradients.items()}
