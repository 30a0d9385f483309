"""Keeps a released name for what is now in `twinstep_zoo.fid`."""

from twinstep_zoo.fid.inception import Inception

__all__ = ["Inception"]
