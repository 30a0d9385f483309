"""Provides parts for a dataset of pictures, and reads and saves pictures in a prediction."""

from twinstep.data.images.aspects import in_buckets, nearest_ratio
from twinstep.data.images.captioned.listed import Listed, index_tables, report_unused
from twinstep.data.images.captioned.row_splits import parted, warn_of_pooled_splits
from twinstep.data.images.captioned.text import caption_in
from twinstep.data.images.decoding import Damaged, is_image, read_bytes
from twinstep.data.images.folder import ImageFolder
from twinstep.data.images.layout import Layout, layout_of_tables
from twinstep.data.images.prediction import find_images, read_for_prediction
from twinstep.data.images.settings import CaptionBytes, EncodedImages, with_test
from twinstep.data.images.source import ImageSource, Split, Store
from twinstep.data.images.transforms import Augmentation, Preprocessing, Resize
from twinstep.data.twemoji import twemoji_pictures
from twinstep.runs.media import save_picture

__all__ = [
    "Augmentation",
    "CaptionBytes",
    "Damaged",
    "EncodedImages",
    "ImageFolder",
    "ImageSource",
    "Layout",
    "Listed",
    "Preprocessing",
    "Resize",
    "Split",
    "Store",
    "caption_in",
    "find_images",
    "in_buckets",
    "index_tables",
    "is_image",
    "layout_of_tables",
    "nearest_ratio",
    "parted",
    "read_bytes",
    "read_for_prediction",
    "report_unused",
    "save_picture",
    "twemoji_pictures",
    "warn_of_pooled_splits",
    "with_test",
]
