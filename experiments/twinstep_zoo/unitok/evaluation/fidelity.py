"""Computes the rFID and the Inception score of reconstructions, unless more training follows."""

import numpy as np

from twinstep import Evaluation
from twinstep_zoo.fid import SPLITS, Moments, frechet_distance, inception_score, open_network
from twinstep_zoo.sheets import to_bytes

__all__ = ["Fidelity", "frechet_distance", "inception_score"]


class Fidelity:
    def __init__(self, location: str) -> None:
        self._network = open_network(location, "model.scoring.features", "rfid")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        if not evaluation.plan.last:
            return {}
        real, fake, logits = Moments(), Moments(), []
        # Rank 0 alone runs the network, a batch at a time, so no rank waits long.
        for batch in evaluation.outputs("describe"):
            if evaluation.world.rank == 0 and (whole := batch["weight"] > 0).any():
                real.add(self._network(to_bytes(batch["image"][whole])).features)
                seen = self._network(to_bytes(batch["reconstruction"][whole]))
                fake.add(seen.features)
                logits.append(seen.logits)
        if real.count < SPLITS:
            return {}
        return {
            f"rfid{self._network.label}": real.distance_to(fake),
            # The score's splits need a random order, which the evaluation's shuffle provides.
            f"inception_score{self._network.label}": inception_score(np.concatenate(logits)),
        }
