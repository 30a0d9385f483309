"""Implements the training step as one pure function."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from twinstep.contracts.backend import TrainerSpec
from twinstep.contracts.optimization import OptimizationPlan, ParamOptions, Stage, Update
from twinstep.contracts.optimizer_config import GROUP_KNOBS, RuleConfig, prefixed
from twinstep.contracts.outputs import Knobs, Totals, reduce
from twinstep.training.grad_scaling import GradScaling, unscale_and_clip
from twinstep.training.totals import NO_GRADIENT, count_flags
from twinstep_jax.bundles import Bundle, joined, split
from twinstep_jax.gathering import Gathering
from twinstep_jax.optimizers import transformation
from twinstep_jax.twin import Arrays, Twin


class State(NamedTuple):
    model: Arrays
    """Holds the parameters and the statistics."""
    optimizer: dict[Bundle, Any]
    ema: Arrays
    scaler: Arrays


class Step:
    def __init__(
        self, spec: TrainerSpec, twin: Twin, optimization: OptimizationPlan, gathering: Gathering
    ) -> None:
        self._spec, self._twin, self._gathering = spec, twin, gathering
        self._optimization = optimization
        # Under a jit of its own, the rule is traced once for each shape and not for each parameter.
        self._descents: dict[str, Any] = {}
        for group in optimization.groups:
            descent = jax.jit(functools.partial(_descended, group.rule), static_argnums=0)
            self._descents |= dict.fromkeys(group.parameters, descent)

    def __call__(
        self, stage: Stage, state: State, fixed: Arrays, batch: Arrays, knobs: Knobs, key: jax.Array
    ) -> tuple[State, Totals]:
        totals = count_flags(batch)
        for number, name in enumerate(stage.active):
            update, own_key = self._optimization.updates[name], jax.random.fold_in(key, number)
            state, measured, carried = self._update(
                update, stage, state, fixed, batch, knobs, own_key
            )
            totals, batch = totals | measured, batch | carried
        return state._replace(ema=self._averaged(state)), totals

    def _update(
        self,
        update: Update,
        stage: Stage,
        state: State,
        fixed: Arrays,
        batch: Arrays,
        knobs: Knobs,
        key: jax.Array,
    ) -> tuple[State, Totals, Arrays]:
        scaler = state.scaler.get(update.name)
        gain = (1.0 if scaler is None else scaler[0]) / self._spec.batch_size
        trained = {
            name: state.model[name] for name in self._optimization.trained(update.name, stage)
        }

        def gradients_of(statistics: Arrays, part: Arrays, key: jax.Array) -> Any:
            def objective(arrays: Arrays) -> Any:
                given = arrays, key, stage.frozen, part, knobs
                outputs, moved = self._twin.call(update.method, *given)
                totals, carried = reduce(outputs, part["weight"])
                return totals["loss"][0] * gain, (moved, totals, carried)

            arrays = fixed | state.model | statistics
            gradients, rest = self._gathering.grad(objective, arrays, trained)
            return gradients, *rest

        statistics = {
            n: state.model[n] for n in self._twin.module_spec.statistics if n not in stage.frozen
        }
        gradients, statistics, totals, carried = self._accumulate(
            gradients_of, trained, statistics, batch, key
        )

        squares = {name: jnp.sum(jnp.square(each)) for name, each in gradients.items()}
        clip = knobs[prefixed(update.name, "clip")] if update.rule.clip else None
        scaling = unscale_and_clip(
            jnp, update.name, totals, sum(squares.values(), jnp.zeros(())), gain, clip, scaler
        )
        statistics = _if(scaling.finite, statistics, {n: state.model[n] for n in statistics})
        state = self._descend(update, gradients, scaling, state, knobs)
        scalers = state.scaler | ({} if scaler is None else {update.name: scaling.scaler})
        state = state._replace(model=state.model | statistics, scaler=scalers)
        if self._spec.check_gradients:
            scaling.totals.update({NO_GRADIENT + name: (s, s) for name, s in squares.items()})
        return state, scaling.totals, carried

    def _accumulate(
        self, gradients_of: Any, trained: Arrays, statistics: Arrays, batch: Arrays, key: jax.Array
    ) -> tuple[Arrays, Arrays, Totals, Arrays]:
        if (microbatches := self._spec.backend.microbatches) == 1:
            return tuple(gradients_of(statistics, batch, key))

        def add(so_far: tuple[Arrays, Arrays], inputs: tuple[Arrays, jax.Array]) -> Any:
            gradients, moved, totals, carried = gradients_of(so_far[1], *inputs)
            return (jax.tree.map(jnp.add, so_far[0], gradients), moved), (totals, carried)

        start = jax.tree.map(jnp.zeros_like, trained), statistics
        inputs = batch, jax.random.split(key, microbatches)
        (gradients, statistics), (totals, carried) = jax.lax.scan(add, start, inputs)
        return gradients, statistics, jax.tree.map(jnp.sum, totals), carried

    def _descend(
        self, update: Update, gradients: Arrays, scaling: GradScaling, state: State, knobs: Knobs
    ) -> State:
        model, optimizer = dict(state.model), dict(state.optimizer)
        for bundle, slots in state.optimizer.items():
            if (first := bundle[0]) not in gradients:
                continue
            group, weights = update.parameters[first], [model[name] for name in bundle]
            if (options := group.parameters[first]).matrix:
                matrix = options.matrix.renumbered(self._twin.canonical[first].axes)
                options = replace(options, matrix=matrix)
            new, optimizer[bundle] = self._descents[first](
                (options, tuple(self._optimization.limits.get(first, ()))),
                joined(jnp, weights),
                slots,
                joined(jnp, [gradients[name] for name in bundle]),
                *(knobs[group.knob(knob)] for knob in GROUP_KNOBS),
                scaling.factor,
                scaling.finite,
            )
            model.update(zip(bundle, split(new, weights), strict=True))
        return state._replace(model=model, optimizer=optimizer)

    def _averaged(self, state: State) -> Arrays:
        if (decay := self._optimization.ema) is None:
            return {}
        ema = state.ema
        if self._spec.backend.ema_on_cpu:
            ema = jax.device_put(ema, jax.memory.Space.Device)
        # In this form, the average of a weight that never moved stays bit-identical to it.
        return {name: old + (1 - decay) * (state.model[name] - old) for name, old in ema.items()}


def _descended(
    rule: RuleConfig,
    way: tuple[ParamOptions, tuple[float, ...]],
    weight: jax.Array,
    slots: Any,
    gradient: jax.Array,
    lr: jax.Array,
    decay: jax.Array,
    factor: jax.Array,
    finite: jax.Array,
) -> Any:
    """Returns one bundle and its optimizer state after the update, or unchanged if skipped."""
    options, limits = way
    optimizer = transformation(rule, lr * options.rate, decay * options.decays, options.matrix)
    change, new_slots = optimizer.update(gradient * factor, slots, weight)
    new = optax.apply_updates(weight, change)
    return _if(finite, (jnp.clip(new, *limits) if limits else new, new_slots), (weight, slots))


def _if(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), new, old)
