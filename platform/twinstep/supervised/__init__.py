"""Makes a model of any network and a loss, which is what `model=supervised` selects."""

from twinstep.supervised.definition import Supervised

__all__ = ["Supervised"]
