"""Reads COCO's captions, whose `annotations` refer to its `images` by their ids."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from twinstep.data.skipped import Skipped
from twinstep.data.split_names import split_named
from twinstep.errors import UsageError, listing


def is_coco(document: Any) -> bool:
    return isinstance(document, Mapping) and all(
        isinstance(document.get(key), list) for key in ("images", "annotations")
    )


def caption_files(root: Path) -> list[Path]:
    """Finds files such as `captions_train2017.json`, in `root` or in its folder `annotations`."""
    named = (sorted(each.glob("captions*.json")) for each in (root / "annotations", root))
    files: list[Path] = next(filter(None, named), [])
    if len({year for path in files for year in re.findall(r"20\d\d$", path.stem)}) > 1:
        raise UsageError(
            f"{files[0].parent} has COCO's captions of several years, which split the same "
            f"pictures differently: {listing(path.name for path in files)}. Name the files of one "
            "year with dataset.root=… and dataset.val_root=…"
        )
    return files


def picture_folders(path: Path) -> list[str]:
    """Names where the pictures of `captions_train2017.json` may be, such as `../train2017`."""
    name = path.stem.rpartition("_")[2]
    if path.suffix.lower() != ".json" or not split_named(name):
        return []
    above = path.absolute().parent
    return [str(base / sub / name) for base in (above, above.parent) for sub in ("", "images")]


def records(path: Path, document: Mapping[str, Any], skipped: Skipped) -> Iterator[dict[str, Any]]:
    """Yields each annotation, joined with the entry of its picture."""
    try:
        # Programs that convert to this format write an id now as a number, and now as text.
        images = {str(each["id"]): each for each in document["images"]}
        annotations = [(str(each["image_id"]), each) for each in document["annotations"]]
    except (KeyError, TypeError):
        raise UsageError(
            f"{path} is laid out like COCO, in which each of `images` needs an `id`, and each of "
            "`annotations` an `image_id`."
        ) from None
    if len(images) < len(document["images"]):
        raise UsageError(
            f"{path} has {len(document['images']):,} images with only {len(images):,} different "
            "ids, so a COCO caption cannot be matched with its picture. Give each its own id."
        )
    keys = {key for _, each in annotations for key in each}
    if keys & {"bbox", "segmentation", "keypoints"} and "caption" not in keys:
        raise UsageError(
            f"{path} holds COCO's objects, and no captions. Use a file such as "
            "captions_train2017.json."
        )
    for number, each in annotations:
        if number in images:
            yield {**images[number], **each}
        else:
            skipped.add("caption(s) whose image_id is not among the images", number)
    described = {number for number, _ in annotations}
    for number, each in images.items():
        if number not in described:
            skipped.add("picture(s) without a caption", each.get("file_name", number))
