"""Provides parts for a dataset in many large files, which may be streamed from an object store."""

from twinstep.config.validation import is_url
from twinstep.data.images.captioned.places import find_shards, relative_names, splits_of
from twinstep.data.lanes import Lanes, ShardReader, Window, report_damage
from twinstep.data.remote import check_url, opened, stamps

__all__ = [
    "Lanes",
    "ShardReader",
    "Window",
    "check_url",
    "find_shards",
    "is_url",
    "opened",
    "relative_names",
    "report_damage",
    "splits_of",
    "stamps",
]
