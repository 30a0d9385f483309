"""Provides parts for a dataset: examples in memory, buckets, captions, hashes and shuffles."""

from twinstep.contracts.draws import stable_hash
from twinstep.data.buckets import Buckets, buckets_of
from twinstep.data.captions import decode_captions, encode_captions
from twinstep.data.images.settings import check_encoding, check_present
from twinstep.data.in_memory import Arrays, fingerprint
from twinstep.data.loaders.splits import Splits
from twinstep.data.released import in_format_1
from twinstep.data.shuffling import shuffled
from twinstep.data.skipped import Skipped
from twinstep.data.split_names import (
    report_splits,
    split_named,
    splits_among,
    splits_among_classes,
)

__all__ = [
    "Arrays",
    "Buckets",
    "Skipped",
    "Splits",
    "buckets_of",
    "check_encoding",
    "check_present",
    "decode_captions",
    "encode_captions",
    "fingerprint",
    "in_format_1",
    "report_splits",
    "shuffled",
    "split_named",
    "splits_among",
    "splits_among_classes",
    "stable_hash",
]
