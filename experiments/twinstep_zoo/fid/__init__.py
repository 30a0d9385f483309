"""Computes the Fréchet Inception distance (FID) and the Inception score of sets of pictures.

    network = open_network(location, "model.scoring.features", "fid")
    real, fake = Moments(), Moments()
    real.add(network(pictures).features)  # Once for each batch, and likewise for `fake`.
    metrics = {f"fid{network.label}": real.distance_to(fake)}

Heusel, Ramsauer, Unterthiner, Nessler and Hochreiter, *GANs Trained by a Two Time-Scale Update
Rule Converge to a Local Nash Equilibrium*, arXiv:1706.08500.
"""

from typing import TYPE_CHECKING

from twinstep_zoo.fid.statistics import SPLITS, Moments, frechet_distance, inception_score

if TYPE_CHECKING:
    from twinstep_zoo.fid.networks import Network

__all__ = ["SPLITS", "Moments", "frechet_distance", "inception_score", "open_network"]


def open_network(location: str, key: str, metric: str) -> "Network":
    """Loads the standard Inception's weights, or an image classifier in transformers' format.

    `key` names the setting that holds `location`, and `metric` the result, both for messages.
    """
    from twinstep_zoo.fid import networks  # It imports torch, which takes seconds.

    return networks.load(location, key, metric)
