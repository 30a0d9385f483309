"""Saves and restores what a module keeps outside its weights: counters, lists, metrics' states."""

import contextlib
import hashlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from twinstep.contracts.seeding import is_generator, set_state, state_of
from twinstep.host import plain_data

Key = tuple[str, str]
"""Holds the path of a submodule, and the name of an attribute."""
Encoded = dict[Key, bytes]

_LIGHTNINGS = {*vars(LightningModule()), "_hparams_initial", "log"} - {"training"}


class Attributes:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._baselines: list[dict[Key, object]] = []

    def mark(self) -> None:
        """Notes the present values as ones that every attempt reaches without a checkpoint."""
        self._baselines.append({key: _outline(v, _encoded(v)) for key, v in self._values()})

    def changed(self) -> Encoded:
        found = {}
        for key, value in self._values():
            outline = _outline(value, content := _encoded(value))
            if all(each.get(key) == outline for each in self._baselines):
                continue
            if content is not None:
                found[key] = content
            elif outline:
                warnings.warn(
                    f"self.{'.'.join(key).lstrip('.')} changes in training and is not plain data, "
                    "so no checkpoint holds it. A resumed run starts without its contents.",
                    stacklevel=1,
                )
        return found

    def restore(self, saved: Encoded, device: torch.device) -> None:
        layers = dict(self._module.named_modules())
        for (path, name), content in saved.items():
            if path not in layers:  # A hook creates it, as it may a metric for each evaluation.
                continue
            value, present = plain_data.decoded(content, device), getattr(layers[path], name, None)
            if is_generator(present):
                set_state(present, value)
            elif isinstance(present, dict) and type(present) is not type(value):  # `hparams`
                present.update(value)
            else:
                setattr(layers[path], name, value)

    @contextlib.contextmanager
    def forgetting(
        self, device: torch.device, only: Callable[[nn.Module, Any], bool] = lambda *_: True
    ) -> Iterator[None]:
        """Undoes what is done meanwhile to the attributes that `only` accepts with their layer."""

        def present() -> Encoded:
            layer = self._module.get_submodule
            chosen = ((key, v) for key, v in self._values() if only(layer(key[0]), v))
            return {key: content for key, v in chosen if (content := _encoded(v)) is not None}

        before = present()
        yield
        after = present()
        self.restore({key: v for key, v in before.items() if after.get(key) != v}, device)

    def _values(self) -> Iterator[tuple[Key, Any]]:
        saved = self._module.state_dict(keep_vars=True)
        for path, layer in self._module.named_modules():
            buffers = layer.named_buffers(recurse=False)
            unsaved = {n: t for n, t in buffers if f"{path}.{n}".lstrip(".") not in saved}
            for name, value in (vars(layer) | unsaved).items():
                if name not in _LIGHTNINGS:
                    yield (path, name), value


def _encoded(value: Any) -> bytes | None:
    if is_generator(value):
        value = state_of(value)
    elif type(value).__name__ == "AttributeDict":
        value = {name: each for name, each in value.items() if plain_data.encoded(each)}
    return plain_data.encoded(value)


def _outline(value: Any, content: bytes | None) -> object:
    """Returns something short that changes with a value. Of other objects, only lengths show."""
    if content is not None:
        return hashlib.sha256(content).digest()
    return len(value) if isinstance(value, list | dict) else None
