"""Defines the splice models' settings and initial weights, which both twins share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from twinstep import (
    Batch,
    Converted,
    Definition,
    Draws,
    Evaluator,
    Facts,
    Predictor,
    UsageError,
    terminal,
)
from twinstep.settings import OPERATIONAL, Count, Fraction, Positive, SettingError, fields_of
from twinstep.weights import lecun_normal
from twinstep_zoo.splice.metrics import ranking
from twinstep_zoo.splice.pictures import along_a_gene
from twinstep_zoo.splice.prediction import Scan
from twinstep_zoo.splice.variants.annotate import Annotator, is_for_variants
from twinstep_zoo.splice.variants.batching import Engine, Patches, Windows
from twinstep_zoo.splice.variants.settings import VariantSettings

Units = list[tuple[int, int]]
"""Lists the kernel size and the dilation of each residual unit."""

GROUP = 4
"""Sets how many residual units lie between two skip connections."""
LN_EPS = 1e-6
BN_EPS = {"paper": 1e-3, "port": 1e-5}
_GROUPS = [(11, 1), (11, 4), (21, 10), (41, 25)]


def reach(units: Units) -> int:
    """Returns how many bases of context the units see, counting both sides of a position."""
    return sum(2 * dilation * (size - 1) for size, dilation in units)


PUBLISHED: dict[int, Units] = {
    reach(units): units
    for units in ([each for each in _GROUPS[:n] for _ in range(GROUP)] for n in (1, 2, 3, 4))
}


@dataclass(frozen=True, kw_only=True)
class SpliceModel(VariantSettings, Definition):
    ensemble_methods: ClassVar[tuple[str, ...]] = ("classify", "compare")
    streams: ClassVar[bool] = True
    released_files: ClassVar[tuple[str, ...]] = ("checkpoint_*", "checkpoints/checkpoint_*")

    context: Count
    """Sets how many bases the model sees around a window, half of them on each side."""
    kernel_sizes: tuple[Positive, ...] = ()
    """Sets each residual unit's kernel size, which must be odd."""
    dilations: tuple[Positive, ...] = ()
    """Sets each residual unit's dilation."""
    threshold: Annotated[Fraction, OPERATIONAL] = 0.1
    """`predict` writes the sites that are at least this probable."""
    strand: Annotated[Literal["both", "forward", "reverse"], OPERATIONAL] = "both"
    """Chooses the strands that `predict` reads."""
    site: Annotated[Literal["both", "acceptor", "donor"], OPERATIONAL] = "both"
    """Chooses the kinds of site that `predict` writes."""

    def __post_init__(self) -> None:
        if self.context % 2:
            raise SettingError(f"context={self.context} should be even: each side gets half.")
        if len(self.kernel_sizes) != len(self.dilations):
            raise SettingError(
                f"kernel_sizes has {len(self.kernel_sizes)} entries and model.dilations has "
                f"{len(self.dilations)}. Each unit needs one of each."
            )
        if not all(size % 2 for size in self.kernel_sizes):
            raise SettingError(f"kernel_sizes={list(self.kernel_sizes)} should all be odd.")

    @property
    def units(self) -> Units:
        return list(zip(self.kernel_sizes, self.dilations, strict=True))

    def check(self, facts: Facts) -> None:
        if not {"window", "max_context"} <= facts.keys():
            raise UsageError("A splice model needs dataset=genome, genome_fly or genome_hdf5.")
        if self.context > facts["max_context"]:
            raise UsageError(
                f"model.context={self.context} exceeds the {facts['max_context']} bases of context "
                "that the data's windows have. Lower it, or raise dataset.max_context."
            )

    def prepare(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        """Drops the context that this model does not use."""
        given, wanted = batch["sequence"].shape[1], batch["labels"].shape[1] + self.context
        first = (given - wanted) // 2
        return batch | {"sequence": batch["sequence"][:, first : first + wanted].copy()}

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        shapes = {"sequence": (facts["window"] + self.context, 4), "labels": (facts["window"], 3)}
        return facts, {name: np.zeros((1, *shape), np.int8) for name, shape in shapes.items()}

    def evaluators(self) -> list[Evaluator]:
        return [ranking, along_a_gene]

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        """Scores the variants of a VCF, or finds the sites in FASTA files."""
        if is_for_variants(inputs, output, self):
            self._warn_of_idle(["threshold", "strand", "site"], "variants")
            Annotator(self.engine(predictor), self, self.context, predictor.writes).run(
                inputs, output
            )
        else:
            self._warn_of_idle(list(fields_of(VariantSettings)), "FASTA files")
            Scan(predictor, self.context, self.threshold, self.strand, self.site).run(
                inputs, output
            )

    def engine(self, predictor: Predictor) -> Engine:
        """Returns the way in which this kind of model predicts the effects of alleles."""
        return Windows(predictor, self.context, self.distance, self.alleles_per_call)

    def _warn_of_idle(self, keys: list[str], job: str) -> None:
        if idle := [f"model.{k}" for k in keys if getattr(self, k) != getattr(SpliceModel, k)]:
            terminal.warn(f"These have no effect on {job}: {', '.join(idle)}.")

    @classmethod
    def convert(cls, file: Path) -> Converted:
        return cls.convert_given(file, {})

    @classmethod
    def convert_given(cls, file: Path, settings: Mapping[str, Any]) -> Converted:
        """Reads any of the splice models, since the file tells its kind."""
        from twinstep_zoo.splice.conversion import convert

        return convert(file, settings)


@dataclass(frozen=True, kw_only=True)
class SpliceCnn(SpliceModel):
    """Defines SpliceAI's dilated CNN.

    Without `kernel_sizes`, it has the residual units that were published for its `context`.
    """

    variant: Literal["paper", "port"] = "paper"
    """Chooses the paper's network or its JAX port's.

    The port ends each unit's branch with a ReLU, and starts its skip path from the input.
    """
    width: Positive = 32
    """Sets the number of channels in the convolutions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.kernel_sizes and self.context not in PUBLISHED:
            raise SettingError(
                f"context={self.context} is none of {list(PUBLISHED)}. For another, also give "
                "model.kernel_sizes and model.dilations."
            )
        if self.context != reach(self.units):
            raise SettingError(
                f"context={self.context} differs from what the units reach. "
                f"Use model.context={reach(self.units)}."
            )

    @property
    def units(self) -> Units:
        return super().units or PUBLISHED[self.context]

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.splice.flax_twin import Cnn

        return Cnn(self, rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.splice.torch_twin import Cnn

        return Cnn(self)

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        if len(shape) == 1 or self.variant == "port":
            return _usual(name, shape, rng)
        limit = math.sqrt(6 / ((shape[0] + shape[1]) * shape[2]))  # Glorot uniform
        return rng.uniform(-limit, limit, shape)

    def engine(self, predictor: Predictor) -> Engine:
        return Patches(predictor, self.context, self.distance, self.alleles_per_call)


@dataclass(frozen=True, kw_only=True)
class SpliceTransformer(SpliceModel):
    """Defines the port's transformer, perceiver and hybrid.

    With `kernel_sizes` it is the hybrid, in which the port's residual units precede the blocks.
    """

    width: Positive = 64
    """Sets the number of channels at each position."""
    heads: Positive = 2
    """Sets the number of attention heads."""
    blocks: Positive = 1
    """Sets the number of post-norm transformer blocks."""
    perceiver: bool = False
    """Uses only the window's positions as the first block's queries. Later blocks see only them."""
    dropout: Fraction = 0.1
    """Sets the dropout rate on the embeddings, the attention weights and each MLP's output."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise SettingError(f"heads={self.heads} does not divide model.width={self.width}.")

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.splice.flax_twin import Transformer

        return Transformer(self, facts["window"], rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.splice.torch_twin import Transformer

        return Transformer(self, facts["window"])

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        deviations = {
            "pos_embedding": 1 / math.sqrt(self.width),
            "token_emb.weight": 0.02,
            "mlp_in.weight": 0.02,
            "mlp_out.weight": 0.02 / math.sqrt(2 * self.blocks),
            "head.weight": 0.02,
        }
        if deviation := deviations.get(".".join(name.split(".")[-2:])):
            return rng.normal(0, deviation, shape)
        return _usual(name, shape, rng)


def _usual(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if len(shape) > 1:
        return lecun_normal(rng, shape)
    return np.zeros(shape) if name.endswith(".bias") else np.ones(shape)
