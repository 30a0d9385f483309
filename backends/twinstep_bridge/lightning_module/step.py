"""Runs a `training_step` as a compiled program, and then does on the host what it did in Python."""

import copy
import functools
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from twinstep import terminal
from twinstep.contracts.backend_config import BackendConfig
from twinstep_bridge import dtypes, eager_check
from twinstep_bridge.lightning_module.deferred import MOST_NUMBERS, Later, Script
from twinstep_bridge.lightning_module.mirror import Mirror
from twinstep_bridge.lightning_module.recording import Recording, Surroundings, TraceAgain
from twinstep_bridge.lightning_module.skeleton import Skeleton
from twinstep_bridge.tracing import Call, Results, trace
from twinstep_jax import tuning
from twinstep_jax.gathering import Gathering
from twinstep_jax.layout import Layout, refuse_wide_integers
from twinstep_jax.twin import Arrays
from twinstep_lightning.lightning_module import ModuleAdapter

_NUMBERS = {"numbers/whole": torch.int64, "numbers/fractions": torch.float32}
_MOST_TRACES, _TRACES_TO_WARN = 64, 8
_OF_TEXTS = "the batch's texts or NumPy arrays", "Make tensors of them in the loader's collate_fn."


@dataclass(frozen=True)
class _FollowedCall(Call):
    recording: Recording = field(kw_only=True)

    def backward(self, *arguments: Any) -> Any:
        with self.recording.following():
            return super().backward(*arguments)


class _Trace:
    """Holds one way through the step, which is right for as long as `outdated` says nothing."""

    def __init__(self, step: "TracedStep", learning: Collection[str], autocast: Any) -> None:
        self._step, self._autocast, self._batch = step, autocast, step.batch
        self._recording = Recording(step.surroundings)
        self._scripts: list[tuple[Script, Any]] = []
        module = step.adapter.module
        self.call = _FollowedCall(module, self._results, learning, recording=self._recording)
        kinds = {name: torch.empty(MOST_NUMBERS, dtype=each) for name, each in _NUMBERS.items()}
        self.lowered = trace(self.call, step.tensors() | kinds)
        self.script, self.output = self._scripts[0]
        self._relied_on = self._recording.relied_on()

    def outdated(self) -> str | None:
        """Names something that has changed since the step was traced."""
        if (now := self._recording.relied_on()) != self._relied_on:
            key = next(k for k in now | self._relied_on if now.get(k) != self._relied_on.get(k))
            return f"the attribute {key[1]}" if isinstance(key, tuple) else key
        return (where := self.script.broken_assumption()) and f"a number that Python needs {where}"

    def inputs(self) -> dict[str, np.ndarray]:
        found = {name: dtypes.as_array(each) for name, each in self._step.tensors().items()}
        refuse_wide_integers(found)
        return found | dict(zip(_NUMBERS, self.script.numbers(), strict=True))

    def _results(self, inputs: Mapping[str, Tensor]) -> Results:
        step, script = self._step, Script(*(inputs[name] for name in _NUMBERS))
        leaves = [
            inputs.get(f"batch/{n}", Later(script, functools.partial(step.leaf, n), *_OF_TEXTS))
            for n in range(len(self._batch.leaves))
        ]
        batch, number = self._batch.filled(leaves), script.followed(lambda: step.adapter.number)
        autocast = torch.autocast("cpu", self._autocast, enabled=self._autocast is not None)
        with self._recording.forward(script, inputs), autocast:
            output = step.adapter.step(batch, number)
        if isinstance(loss := output.get("loss") if isinstance(output, dict) else output, Later):
            loss.refuse()
        loss, output = step.adapter.loss_and_rest(output)
        if not step.wants_output:
            output = output and {"loss": output["loss"]}
        self._scripts.append((script, script.call(lambda: copy.copy, output)))
        self._recording.defer_assignments()
        return loss, {"loss": loss, "number": script.outputs}


class TracedStep:
    def __init__(
        self,
        twin: Any,
        settings: BackendConfig,
        layout: Layout,
        gathering: Gathering,
        mirror: Mirror,
    ) -> None:
        """Takes the torch twin, before any hook of the run has changed its module."""
        self.adapter: ModuleAdapter = twin.adapter
        self.surroundings = Surroundings(twin.model)
        self.wants_output = self.adapter.hooks.call.has("on_train_batch_end")
        self._autocast, self._settings = twin.autocast_dtype, settings
        self._layout, self._gathering, self._mirror = layout, gathering, mirror
        self._traces: list[tuple[Any, _Trace, Any]] = []
        self._checked: set[Any] = set()
        self._causes: Counter[str] = Counter()
        self.compilations = 0

    def leaf(self, number: int) -> Any:
        return self.batch.leaves[number]

    def tensors(self) -> dict[str, Tensor]:
        leaves = enumerate(self.batch.leaves)
        batch = {f"batch/{n}": each for n, each in leaves if isinstance(each, Tensor)}
        return batch | self.surroundings.tensors()

    def __call__(
        self, weights: Arrays, learning: tuple[str, ...], earlier: Arrays, gain: float, moment: Any
    ) -> tuple[Any, Arrays, Arrays]:
        """Returns what ends the step on the host, the moved buffers, and the summed gradients.

        The gradients of `gain` × the loss are added to the `earlier` ones, which are used up.
        """
        self.batch = Skeleton(self.adapter.batch, _is_data)
        found, program = self._trace_for(learning, weights)
        with self._mirror:  # An attribute may be a view of a weight.
            inputs = found.inputs()
        inputs = {name: self._placed(name, each) for name, each in inputs.items()}
        outputs, buffers, gradients = program(earlier, weights, inputs, np.float32(gain), moment)

        def replay() -> Any:
            found.script.replay([dtypes.as_tensor(each) for each in jax.device_get(outputs)])
            return found.output()

        return replay, buffers, gradients

    def _placed(self, name: str, values: np.ndarray) -> Any:
        """Splits a tensor of the batch among the devices, if they divide its first axis."""
        if name.startswith("batch/") and values.ndim and len(values) % self._layout.mesh.size == 0:
            return self._layout.batch({name: values})[name]
        return values

    def _key(self, learning: tuple[str, ...]) -> Any:
        kinds = {name: (each.shape, each.dtype) for name, each in self.tensors().items()}
        return learning, self.batch.key, kinds

    def _trace_for(self, learning: tuple[str, ...], weights: Arrays) -> tuple[_Trace, Any]:
        key, cause = self._key(learning), "the batch's shapes, or numbers in it that are no tensors"
        for own, found, program in self._traces:
            if own == key and not (cause := found.outdated() or ""):
                return found, program
        self._note_cause(cause)
        found = self._traced(learning, self._autocast)
        if self._settings.check_bridge and learning not in self._checked:
            self._checked.add(learning)
            self._check(self._traced(learning, None) if self._autocast else found, weights)
        program = jax.jit(
            functools.partial(self._both_passes, found.lowered),
            donate_argnums=0,
            compiler_options=tuning.compiler_options(self._settings),
        )
        self._traces = [*self._traces[1 - _MOST_TRACES :], (self._key(learning), found, program)]
        return found, program

    def _traced(self, learning: tuple[str, ...], autocast: Any) -> _Trace:
        try:
            return _Trace(self, learning, autocast)
        except TraceAgain:
            pass
        return self._traced(learning, autocast)

    def _check(self, found: _Trace, weights: Arrays) -> None:
        sizes = sum(each.nbytes for each in weights.values()), found.lowered.nbytes
        limits = eager_check.MOST_WEIGHT_BYTES, eager_check.MOST_ACTIVATION_BYTES
        if sizes[0] > limits[0] or sizes[1] > limits[1]:
            terminal.warn(
                f"training_step is not checked against eager torch: it has {sizes[0] / 2**30:.1f} "
                f"GiB of weights and {sizes[1] / 2**30:.1f} of activations, and the limits are "
                f"{limits[0] >> 30} and {limits[1] >> 30}. Try it smaller first."
            )
            return
        kinds = {name: each.dtype for name, each in self.tensors().items()}
        arrays = jax.device_get(weights) | found.inputs()
        eager_check.check_call("training_step", found.call, found.lowered, arrays, kinds)

    def _note_cause(self, cause: str) -> None:
        self._causes[cause] += 1
        if self._causes[cause] == _TRACES_TO_WARN:
            warnings.warn(
                f"training_step has been traced {_TRACES_TO_WARN} times, which is slow, because "
                f"this keeps changing: {cause}\nPad batches to few shapes. Compute with a changing "
                "number as it is, without float() or math, or do that in on_train_batch_start and "
                "store the result on the module. See docs/lightning.md.",
                stacklevel=1,
            )

    def _both_passes(
        self, lowered: Any, earlier: Arrays, weights: Arrays, inputs: Any, gain: Any, moment: Any
    ) -> Any:
        self.compilations += 1
        key = jax.random.fold_in(jax.random.wrap_key_data(moment[:2]), moment[2])

        def objective(arrays: Arrays) -> Any:
            loss, *rest = lowered(arrays | inputs, key)
            return jnp.zeros(()) if loss is None else loss * gain, rest

        gradients, (outputs, buffers) = self._gathering.grad(
            objective, weights, lowered.differentiated
        )
        sums = {name: each + earlier[name] for name, each in gradients.items() if name in earlier}
        buffers = {
            name: jax.lax.with_sharding_constraint(each, self._layout.of_parameter(each.shape))
            for name, each in buffers.items()
        }
        return outputs["number"], buffers, earlier | gradients | sums


def _is_data(part: Any) -> bool:
    """Accepts the parts of a batch whose contents must not select a trace."""
    is_texts = type(part) in (list, tuple) and part and all(map(_is_text, part))
    return isinstance(part, Tensor | np.ndarray) or bool(is_texts)


def _is_text(item: Any) -> bool:
    # transformers' batches keep the tokenizer's account of each text.
    return isinstance(item, str | bytes | PurePath) or type(item).__module__ == "tokenizers"
