"""Turns a torch module into a pure function of arrays, as `twinstep_jax.twin` does a Flax one."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import torch
from torch import nn

from twinstep.contracts.backend_config import BackendConfig
from twinstep.contracts.outputs import Knobs, Ratio
from twinstep.contracts.seeding import seeded
from twinstep.contracts.tensors import Lazy, Tensors
from twinstep.errors import UsageError
from twinstep_bridge import dtypes, python_state
from twinstep_bridge.lowering import Arrays, Lowered
from twinstep_bridge.tracing import Call, Results, trace
from twinstep_jax.naming import Canonical
from twinstep_lightning.adapter import Adapter
from twinstep_lightning.twin import Twin as TorchTwin

_COLUMN, _KNOB = "batch/", "knob/"
_WIDE = {torch.int64: "int64", torch.float64: "float64"}


@dataclass(frozen=True)
class Mode:
    """Holds all that selects a trace, beside the shapes and types of the batch."""

    method: str
    frozen: frozenset[str] | None
    """Names the tensors that training leaves alone. None selects evaluation mode."""
    active: tuple[str, ...]
    autocast: torch.dtype | None


class BridgedTwin:
    """Has the members of `twinstep_jax.twin.Twin` that a trainer uses."""

    constants: tuple[str, ...] = ()
    stacked: frozenset[str] = frozenset()

    def __init__(
        self,
        build: Callable[[], nn.Module | Adapter],
        settings: BackendConfig,
        seed: int,
        empty: bool,
    ) -> None:
        """Builds the module as the Lightning backend would. With `empty`, it has no weights."""
        with seeded(seed):
            self.torch = TorchTwin(build, settings, empty)
        self.module_spec, self._autocast = self.torch.module_spec, self.torch.autocast_dtype
        tensors = self._own_tensors()
        python_state.refuse_aliases(self.torch.model, tensors)
        self.abstract = {name: dtypes.abstract(each) for name, each in tensors.items()}
        self.canonical = {n: Canonical(n, wide=_WIDE.get(t.dtype)) for n, t in tensors.items()}
        self._traces: dict[Any, Lowered] = {}

    def _own_tensors(self) -> dict[str, torch.Tensor]:
        found = self.torch.model.state_dict(keep_vars=True)
        return {name: found[name] for name in self.module_spec.shapes}

    def built_values(self) -> Tensors:
        """Returns what the module's own initialisers have drawn."""
        real = {name: each for name, each in self._own_tensors().items() if not each.is_meta}
        return {name: Lazy.of(dtypes.as_array(each)) for name, each in real.items()}

    def release_weights(self) -> None:
        """Frees the parameters' memory, once the devices hold them. Tracing needs only shapes."""
        for each in self.torch.model.parameters():
            if not each.is_meta:
                each.data = each.new_zeros(()).expand(each.shape)

    def mode(self, method: str, frozen: Collection[str] | None, active: tuple[str, ...]) -> Mode:
        return Mode(method, None if frozen is None else frozenset(frozen), active, self._autocast)

    def call(
        self,
        method: str,
        arrays: Mapping[str, jax.Array],
        key: jax.Array,
        frozen: Collection[str] | None,
        batch: Arrays,
        knobs: Knobs,
    ) -> tuple[Any, Arrays]:
        """Calls a method of the module, and returns its result and the updated statistics."""
        inputs = inputs_of(batch, knobs)
        lowered = self.lowered(self.mode(method, frozen, knobs.active), inputs)
        loss, outputs, buffers = lowered({**arrays, **inputs}, key)
        moved = {n: each for n, each in buffers.items() if frozen is not None and n not in frozen}
        return with_loss(outputs, loss), moved

    def lowered(self, mode: Mode, inputs: Mapping[str, Any]) -> Lowered:
        """Traces the module, unless it has been traced in this mode on such inputs."""
        kinds = {
            name: jax.ShapeDtypeStruct(each.shape, jax.dtypes.canonicalize_dtype(each.dtype))
            for name, each in sorted(inputs.items())
        }
        if (key := (mode, *kinds.items())) not in self._traces:
            self._traces[key] = trace(self.torch_call(mode), kinds)
        return self._traces[key]

    def torch_call(self, mode: Mode, texts: Mapping[str, Any] | None = None) -> Call:
        """Puts the module in a mode, and describes its call. Only eager torch can take `texts`."""
        self.torch.set_mode(mode.frozen)
        self.torch.autocast_dtype = mode.autocast
        parameters = self.module_spec.parameters
        learning = [] if mode.frozen is None else [n for n in parameters if n not in mode.frozen]
        return Call(self.torch.model, functools.partial(self._results, mode, texts or {}), learning)

    def _results(self, mode: Mode, texts: Mapping[str, Any], inputs: Mapping[str, Any]) -> Results:
        batch, knobs = (
            {
                name.removeprefix(kind): each
                for name, each in inputs.items()
                if name.startswith(kind)
            }
            for kind in (_COLUMN, _KNOB)
        )
        outputs = self.torch(mode.method, {**batch, **texts}, knobs, mode.active, summed=False)
        if not isinstance(outputs, Mapping):
            return None, outputs
        for name, each in outputs.items():
            if isinstance(each, str):
                raise UsageError(f"The model's output {name!r} is text. Return numbers or tensors.")
        loss = None if mode.frozen is None else outputs.get("loss")
        loss = loss.total if isinstance(loss, Ratio) else loss
        return loss if isinstance(loss, torch.Tensor) else None, dict(outputs)


def inputs_of(batch: Mapping[str, Any], knobs: Mapping[str, Any]) -> dict[str, Any]:
    columns = {_COLUMN + name: each for name, each in batch.items()}
    return columns | {_KNOB + name: each for name, each in knobs.items()}


def with_loss(outputs: Any, loss: jax.Array | None) -> Any:
    """Puts the array that has a gradient in the loss's place."""
    if loss is None:
        return outputs
    written = outputs["loss"]
    return outputs | {"loss": written._replace(total=loss) if isinstance(written, Ratio) else loss}
