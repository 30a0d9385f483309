"""Builds one of transformers' networks without values, and gives those one tensor at a time."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from twinstep import Definition, Facts, UsageError, terminal
from twinstep.errors import listing
from twinstep.weights import Lazy, Shape, Tensors, digest_of, name_matches
from twinstep_lightning.modules import with_methods
from twinstep_zoo.huggingface import internals, lora
from twinstep_zoo.huggingface.configuration import as_config
from twinstep_zoo.huggingface.hub import pinned
from twinstep_zoo.huggingface.labels import in_order_of_classes
from twinstep_zoo.huggingface.library import refused_as, transformers
from twinstep_zoo.huggingface.settings import Lora, Settings
from twinstep_zoo.huggingface.stored import KEY, stored_tensors


class Network(Definition):
    """Describes the twin and its weights, once the data has settled the configuration.

    `described` is the fact `network`. The *head* is the layers that a classifier adds, which may
    start from drawn values. Every other tensor of a pretrained model must be among its weights.
    """

    def __init__(
        self, settings: Settings, task: str, methods: Mapping[str, Any], described: Facts
    ) -> None:
        self._settings, self.task, self._methods = settings, task, methods
        self._described = described

    def torch(self, facts: Facts) -> Any:
        return with_methods(self.build(), self._methods)

    def build(self) -> Any:
        network = self._plain()
        if self._settings.lora.rank:
            lora.add_adapters(network, self._settings.lora, self.heads)
        return network

    def _plain(self) -> Any:
        config = as_config(self._described["config"])
        auto = getattr(transformers(), f"AutoModelFor{self.task}")
        if type(config) not in getattr(transformers(), _TABLES[self.task]):
            raise UsageError(f"transformers has no {config.model_type} model for {self.task}.")
        options = {"dtype": torch.float32, "attn_implementation": self._settings.attention}
        with refused_as(f"The {config.model_type} model cannot be built"):
            return auto.from_config(config, trust_remote_code=False, **options)

    @cached_property
    def skeleton(self) -> Any:
        """Returns the network without adapters, on the meta device."""
        with torch.device("meta"), torch.random.fork_rng([]):
            return self._plain()

    @cached_property
    def _adapted_skeleton(self) -> Any:
        if not self._settings.lora.rank:
            return self.skeleton
        with torch.device("meta"), torch.random.fork_rng([]):
            return self.build()

    @cached_property
    def heads(self) -> list[str]:
        network = self.skeleton
        if self.task == "CausalLM":
            return []
        # Pretraining on masked words needs no pooler, so many weights come without one.
        pooler = {
            f"{network.base_model_prefix}.pooler": getattr(network.base_model, "pooler", None)
        }
        return [
            name
            for name, each in (dict(network.named_children()) | pooler).items()
            if isinstance(each, nn.Module) and each is not network.base_model and each.state_dict()
        ]

    def _in_head(self, name: str) -> bool:
        return any(name_matches(name, each) for each in self.heads)

    def initial(self, name: str, shape: Shape, rng: np.random.Generator) -> np.ndarray:
        """Runs the architecture's own initialiser, with only this parameter in memory."""
        network, (path, _, own) = self._adapted_skeleton, name.rpartition(".")
        layer, drawn = network.get_submodule(path), nn.Parameter(torch.full(shape, torch.nan))
        empty = getattr(layer, own)
        setattr(layer, own, drawn)
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            if lora.is_adapter(name):
                lora.initialise(network, name)
            else:
                internals.initialise(network, path)
        setattr(layer, own, empty)
        if drawn.isnan().any():
            raise UsageError(f"transformers has no initialiser for {name}. Use {KEY}.")
        return drawn.detach().numpy()

    @cached_property
    def fixed(self) -> tuple[str, ...]:  # type: ignore[override]
        names = _tensors_of(self._adapted_skeleton) if self._settings.lora.rank else ()
        return tuple(n for n in names if not (lora.is_adapter(n) or self._in_head(n)))

    def fixed_weights(self) -> Tensors:
        return {name: self._pretrained[lora.without_adapters(name)] for name in self.fixed}

    def initial_weights(self) -> Tensors:
        if not self._settings.pretrained:
            return {}
        own, taken = _tensors_of(self.skeleton), self._pretrained
        fresh = [name for name, _ in self.skeleton.named_parameters() if name not in taken]
        unused = [name for name in self._offered if name not in self.skeleton.state_dict()]
        terminal.say(
            f"Took {len(own) - len(fresh)} tensors from {self._settings.pretrained}."
            + f" New: {listing(fresh, 4)}." * bool(fresh)
            + f" Unused: {listing(unused, 4)}." * bool(unused)
        )
        return {n: each for n, each in taken.items() if not self.fixed or self._in_head(n)}

    def check_origin(self, card: Mapping[str, Any], facts: Facts) -> None:
        then, lora_then = card["facts"].get("network", {}), card["model"].get("lora", {})
        if (rank := self._settings.lora.rank) and lora_then.get("rank"):
            if then.get("digest") != self._described["digest"]:
                raise UsageError(
                    f"The adapters of init_from were trained on {then.get('location')}, and "
                    f"{KEY}={self._settings.pretrained} has other weights."
                )
            if (alpha := Lora(**lora_then).scale) != self._settings.lora.scale:
                raise UsageError(
                    f"The adapters of init_from need model.lora.alpha={alpha * rank:g}."
                )
        names = (each.get("config", {}).get("id2label") for each in (then, self._described))
        if self.heads and next(names) != next(names):
            terminal.warn("init_from has other classes, so any head that it gives is for those.")

    @property
    def location(self) -> str:
        """Says where the pretrained weights are: as in training, unless the setting differs."""
        then, given = self._described, str(self._settings.pretrained)
        return then["location"] if given == then["pretrained"] else pinned(given, KEY)

    @cached_property
    def _offered(self) -> Tensors:
        then, given = self._described, self._settings.pretrained
        stored = stored_tensors(self.location)
        if digest_of(stored) != then["digest"]:
            raise UsageError(
                f"{KEY}={given} has other weights than those that the adapters were trained on, "
                f"which were in {then['location']}. Say where those are now, with {KEY}=…"
            )
        return internals.as_the_model_has_them(stored, self.skeleton)

    @cached_property
    def _pretrained(self) -> Tensors:
        """Returns the offered tensors that fit, by their names in the network without adapters."""
        taken, gaps = {}, []
        for name, tensor in _tensors_of(self.skeleton).items():
            found = self._offered_for(tensor)
            if found and name in self._by_class and len(tensor) == found.shape[0]:
                found = in_order_of_classes(found, self._described)
            if found and found.shape == tensor.shape:
                taken[name] = found
            elif name.endswith(".num_batches_tracked"):
                taken[name] = Lazy.of(np.zeros((), np.int64))
            elif not self._in_head(name):
                there = f"{found.shape} there" if found else "missing there"
                gaps.append(f"{name} is {there} and {tuple(tensor.shape)} here")
        if gaps:
            raise UsageError(
                f"The weights of {KEY}={self._settings.pretrained} do not fit "
                f"{type(self.skeleton).__name__}: {listing(gaps, 3)}."
            )
        return taken

    @cached_property
    def _by_class(self) -> set[str]:
        """Names the head's tensors that have a row for each class."""
        classes = self.skeleton.config.num_labels
        return {
            name
            for path, layer in self.skeleton.named_modules()
            if self._in_head(path) and isinstance(layer, nn.Linear)
            if layer.out_features == classes != layer.in_features
            for name, _ in layer.named_parameters(path)
        }

    def _offered_for(self, tensor: Tensor) -> Lazy | None:
        """Finds a tensor under any of its names, since a tied one has several."""
        names = [name for name in self._names[tensor] if name in self._offered]
        if len({digest_of({"": self._offered[name]}) for name in names[1:] and names}) > 1:
            raise UsageError(
                f"The configuration ties {' and '.join(names)}, but their pretrained values "
                "differ. Add model.config.tie_word_embeddings=false."
            )
        return self._offered[names[0]] if names else None

    @cached_property
    def _names(self) -> dict[Tensor, list[str]]:
        names: dict[Tensor, list[str]] = {}
        for name, tensor in self.skeleton.state_dict(keep_vars=True).items():
            names.setdefault(tensor, []).append(name)
        return names


_TABLES = {
    "CausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "ImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
}


def _tensors_of(network: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and the saved buffers. A tied one has the first of its names."""
    saved = network.state_dict()
    return {n: t for n, t in [*network.named_parameters(), *network.named_buffers()] if n in saved}
