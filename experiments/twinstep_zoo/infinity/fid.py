"""Defines an evaluator for `eval.evaluators`: the FID of samples against the held-out pictures."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from twinstep import Evaluation, UsageError
from twinstep.settings import DataPath, Within
from twinstep_zoo.fid import Moments, open_network
from twinstep_zoo.infinity.sampling import SAMPLED
from twinstep_zoo.sheets import to_bytes

if TYPE_CHECKING:
    from twinstep_zoo.fid.networks import Network


@dataclass(frozen=True, kw_only=True)
class Fid:
    """Samples a picture for each held-out caption, in the bucket of that caption's own picture."""

    features: DataPath
    """Names the standard Inception's weights file, or a classifier in transformers' format."""
    samples: Annotated[int, Within(2)] | None = None
    """Limits the number of pictures further than `eval.samples` does."""

    def __post_init__(self) -> None:
        if "://" not in self.features and not Path(self.features).exists():
            raise UsageError(f"The FID's features={self.features} does not exist.")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        network, real, sampled = _network(self.features), Moments(), Moments()
        for batch in evaluation.outputs("sample_beside", self.samples, SAMPLED):
            # Every rank has the whole batch, so one of them is enough to look at it.
            if not evaluation.world.rank and (kept := batch["weight"] > 0).any():
                real.add(network(batch["real"][kept]).features)
                sampled.add(network(to_bytes(batch["image"][kept])).features)
        found = real.distance_to(sampled) if real.count > 1 else None
        distance, count = evaluation.gather([found, real.count])[0]
        if distance is None:
            raise UsageError(f"FID needs two or more held-out pictures, and there are {count}.")
        return {f"fid{network.label}": distance, "fid_pictures": count}


@functools.cache
def _network(location: str) -> "Network":
    return open_network(location, "The FID's features", "fid")
