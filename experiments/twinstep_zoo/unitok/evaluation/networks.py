"""Keeps a released name for what is now in `twinstep_zoo.fid`."""

from twinstep_zoo.fid.networks import Network, load


def open_network(location: str) -> tuple[str, Network]:
    """Returns the suffix of its metrics' names, and the network."""
    network = load(location, "model.scoring.features", "rfid")
    return network.label, network
