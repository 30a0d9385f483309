"""Chooses the port at which ranks that torchrun started meet."""

from twinstep.contracts.ranks import World


def spare_port(world: World, patience: float) -> int:
    """Returns the port after torchrun's own. Agreeing on a free one would need torch's client."""
    return world.port + 1
