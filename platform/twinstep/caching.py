"""Provides indexes and caches, which keep what is slow to learn about data until it changes."""

from twinstep.data.columns import MappedArray, Texts, TextsWriter
from twinstep.data.images.files import indexed_listing
from twinstep.data.index import Index, IndexBuilder, IndexContents, evenly_spaced, indexed
from twinstep.data.parallel import on_all_cores, own_share, usable_cores
from twinstep.host.cache import cache_folder, locked
from twinstep.host.progress import Meter
from twinstep.runs.identity import short_hash

__all__ = [
    "Index",
    "IndexBuilder",
    "IndexContents",
    "MappedArray",
    "Meter",
    "Texts",
    "TextsWriter",
    "cache_folder",
    "evenly_spaced",
    "indexed",
    "indexed_listing",
    "locked",
    "on_all_cores",
    "own_share",
    "short_hash",
    "usable_cores",
]
