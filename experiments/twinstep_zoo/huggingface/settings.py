"""Defines the settings that all of transformers' models have."""

from dataclasses import dataclass, field
from typing import Any, Literal

from twinstep.settings import Amount, Count, Fraction, NameOrFolder, SettingError


@dataclass(frozen=True, kw_only=True)
class Lora:
    """Describes low-rank adapters, which are trained in the place of the pretrained weights."""

    rank: Count = 0
    """Sets the adapters' rank. With 0 there are none, and the whole model is trained."""
    alpha: Amount | None = None
    """Scales an adapter's output by `alpha / rank`. The default is twice the rank."""
    dropout: Fraction = 0.0
    """Sets the dropout on an adapter's input."""
    targets: tuple[str, ...] = ()
    """Names the layers by their ends, such as `q_proj`. The default is all below the head.

    Those are the linear layers, or the convolutions of a network that has no linear one.
    """

    def __post_init__(self) -> None:
        given = {"alpha": self.alpha is not None, "dropout": self.dropout, "targets": self.targets}
        for name in (name for name, is_given in given.items() if is_given and not self.rank):
            raise SettingError(f"{name} has no effect without model.lora.rank.")
        if self.alpha == 0:
            raise SettingError("alpha=0 would switch the adapters off.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    pretrained: NameOrFolder | None = None
    """Names a folder, or a hub's `owner/name[@revision]`. Without it, the weights are drawn."""
    config: dict[str, Any] = field(default_factory=dict)
    """Changes the model's configuration, by transformers' own keys.

    Without `pretrained`, `model_type` chooses the architecture, which has its usual defaults.
    """
    dropout: Fraction | None = None
    """Replaces every dropout rate of the configuration."""
    attention: Literal["sdpa", "eager"] | None = None
    """Selects transformers' implementation of attention. The default is `sdpa` where it can be."""
    lora: Lora = Lora()
    """Adds LoRA."""

    def __post_init__(self) -> None:
        if self.lora.rank and not self.pretrained:
            raise SettingError("lora.rank needs model.pretrained, whose weights it adapts.")
        if self.pretrained and "model_type" in self.config:
            raise SettingError("config.model_type is decided by model.pretrained. Leave one out.")
