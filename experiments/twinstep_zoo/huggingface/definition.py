"""Defines what the three tasks share: describing the network in the facts, and exporting it."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from twinstep import Data, Definition, Facts, UsageError
from twinstep.settings import to_dict
from twinstep.weights import Tensors, digest_of
from twinstep_zoo.huggingface import configuration
from twinstep_zoo.huggingface.bundle import bundled
from twinstep_zoo.huggingface.hub import located, pinned, settings_in
from twinstep_zoo.huggingface.labels import classes_in
from twinstep_zoo.huggingface.settings import Settings
from twinstep_zoo.huggingface.stored import KEY, stored_tensors

NETWORK = "network"
"""Names the fact from which the network is built, with no need of the pretrained model's files.

It has the whole `config`, and the tokenizer's or processor's `files`. It also says which
`pretrained` was asked for, its lasting `location`, the `digest` of its weights and its
`pretrained_classes`, and holds the `settings` from which all that was made.
"""


@dataclass(frozen=True, kw_only=True)
class Transformer(Settings, Definition):
    """Trains one of transformers' models. A subclass supplies the task."""

    task: ClassVar[str]
    """Completes the name of transformers' class `AutoModelFor…`."""
    small: ClassVar[Mapping[str, Any]]
    """Configures the model that is built if neither `pretrained` nor a `model_type` is given."""
    settled: ClassVar[tuple[str, ...]] = ("config", "dropout")
    """Names the settings that go into the facts, and so cannot change for trained weights."""
    export_formats = ("huggingface", "peft")

    def methods(self, facts: Facts) -> Mapping[str, Any]:
        """Returns the twin's methods. Import them in here."""
        raise NotImplementedError

    def fitted(self, config: configuration.Settings, facts: Facts) -> configuration.Settings:
        """Sets what the data decides of a configuration, and refuses one that does not fit."""
        raise NotImplementedError

    def check_pretrained(self) -> None:
        if self.pretrained:
            configuration.refuse_unsupported(
                settings_in(located(self.pretrained, KEY)) | self.config
            )

    def for_data(self, facts: Facts) -> Any:
        from twinstep_zoo.huggingface.network import Network

        for key, then in facts[NETWORK].get("settings", {}).items():
            if to_dict(getattr(self, key)) != then:
                raise UsageError(f"model.{key} was settled in training, and has no effect now.")
        return Network(self, self.task, self.methods(facts), facts[NETWORK])

    def torch(self, facts: Facts) -> Any:
        return self.for_data(facts).torch(facts)

    def export_as(self, format: str, weights: Tensors, facts: Facts, folder: Path) -> None:
        from twinstep_zoo.huggingface.exporting import write_adapters, write_model

        write = write_adapters if format == "peft" else write_model
        write(self.lora, self.for_data(facts), weights, facts[NETWORK], folder)

    def configured(self, facts: Facts) -> configuration.Settings:
        declared = facts.get("pretrained_config") or {}
        if self.pretrained and declared.get("name_or_path") == self.pretrained:
            start = {key: each for key, each in declared.items() if key != "name_or_path"}
        elif self.pretrained:
            start = settings_in(located(self.pretrained, KEY))
        else:
            start = {} if "model_type" in self.config else dict(self.small)
        config = configuration.completed(configuration.overridden(start, self.config), self.dropout)
        fitted = self.fitted(config, facts)
        for key in (key for key in self.config if fitted.get(key) != config.get(key)):
            raise UsageError(f"model.config.{key} follows from the data. Leave it out.")
        return configuration.completed(fitted, None)

    def outlined(self, facts: Facts) -> Facts:
        """Returns the facts that `plan` needs. It may fetch a configuration, but no weights."""
        return {**facts, NETWORK: {"config": self.configured(facts)}}

    def with_network(self, data: Data, save_files: Callable[[Path], object]) -> Data:
        """Adds the fact `network`, unless the data has it from trained weights."""
        if NETWORK in data.facts:
            return data
        network: dict[str, Any] = {"config": self.configured(data.facts)}
        network["settings"] = {key: to_dict(getattr(self, key)) for key in self.settled}
        with tempfile.TemporaryDirectory() as folder:
            save_files(Path(folder))
            network["files"] = bundled(Path(folder))
        parts = dict(data.parts)
        if self.pretrained:
            location = pinned(self.pretrained, KEY)
            digest = digest_of(stored_tensors(self.pretrained))
            network |= {"pretrained": self.pretrained, "location": location, "digest": digest}
            network["pretrained_classes"] = classes_in(settings_in(located(self.pretrained, KEY)))
            if self.lora.rank:  # Each attempt reads these weights anew.
                parts[f"the weights of {KEY}"] = digest
        return replace(data, facts={**data.facts, NETWORK: network}, parts=parts)
