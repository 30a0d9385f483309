"""Opens tar shards without an index of the training samples, and those that lie at a URL."""

import math
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from twinstep import terminal
from twinstep.contracts.data import Batch, Data
from twinstep.contracts.draws import Draws, stable_hash
from twinstep.data.images.captioned.copies import copied
from twinstep.data.images.captioned.fields import Fields
from twinstep.data.images.captioned.places import Sizes, find_shards, relative_names, splits_of
from twinstep.data.images.captioned.shards import drawn_from, has_no_samples
from twinstep.data.images.captioned.windows import NO_PICTURE, Sample, TarShards
from twinstep.data.images.decoding import Damaged
from twinstep.data.images.settings import with_test
from twinstep.data.images.source import SKIP_ADVICE, ImageSource, Split, Store
from twinstep.data.images.transforms import Preprocessing
from twinstep.data.index import evenly_spaced
from twinstep.data.lanes import Lanes, report_damage
from twinstep.data.shuffling import shuffled
from twinstep.data.skipped import Skipped
from twinstep.data.split_names import report_splits, split_named
from twinstep.errors import UsageError

if TYPE_CHECKING:
    from twinstep.data.images.captioned.dataset import Captioned

MAX_HELD_OUT_BYTES = 64 * 2**30
_HELD_OUT_BY_DEFAULT = 4
_SAMPLED_SHARDS, _SAMPLED_IN_EACH = 4, 32
_MOST_EXPLAINED = 20
_explained: set[str] = set()
_NOT_COMPARED = (
    "The test split is not compared with the whole stream, so a picture that is in both is "
    "trained on."
)
_APART = "next to it (a stream needs a sample's members side by side, as tar --sort=name puts them)"


@dataclass(frozen=True)
class _InMemory(Store):
    samples: Sequence[Sample]
    fields: Fields

    def __len__(self) -> int:
        return len(self.samples)

    def name(self, row: int) -> str:
        return self.samples[row].name

    def image(self, row: int, target: Preprocessing) -> Image.Image:
        if (content := self.samples[row].picture) is None:
            raise Damaged(f"has no picture {_APART}")
        return target.decode(content)

    def caption(self, row: int) -> str:
        return self.drawn_caption(row, np.zeros(2))

    def drawn_caption(self, row: int, drawn: np.ndarray) -> str:
        if (sample := self.samples[row]).caption is None:
            raise Damaged(f"has no caption {_APART}")
        return drawn_from(self.fields.captions(sample.caption, sample.in_json), drawn)


@dataclass(frozen=True, kw_only=True)
class StreamedImages(ImageSource):
    """Reads the samples that a stream hands it. By index it has only a few, to show their form."""

    def __post_init__(self) -> None:
        if len(self.sizes) > 1:
            raise UsageError(
                f"The model sorts pictures into {len(self.sizes)} buckets by aspect ratio, which "
                "needs an index of all shards. Add dataset.stream=false, or give the model one "
                "ratio, as model.ratios=[1] does for Infinity."
            )

    def read(self, indices: np.ndarray, draws: Draws) -> Batch:
        if indices.dtype != object:
            return super().read(indices, draws)
        if not all(isinstance(each, Sample) for each in indices):
            raise UsageError(
                "The model picks further examples by index, which a stream does not allow. Add "
                "dataset.stream=false to index the shards."
            )
        store = self.split.store
        assert isinstance(store, _InMemory)
        split = Split(_InMemory(indices.tolist(), store.fields), self.split.digest)
        target = self._target(np.arange(1))
        given = replace(self, split=split, target=target, buckets=None, sizes=())
        batch = given.read(np.arange(len(indices)), draws)
        for row in np.flatnonzero(batch.get("damaged", ())):
            given.explain(np.array([row]), draws)
        return batch

    def explain(self, row: np.ndarray, draws: Draws) -> None:
        """Says why a sample is skipped. Web data has too many such for all to be named."""
        name = self.split.store.name(int(row[0]))
        if len(_explained) >= _MOST_EXPLAINED or name in _explained:
            return
        _explained.add(name)
        own = replace(draws, positions=draws.positions[row])
        try:
            replace(self, skip_damaged=False).read(row, own)
        except UsageError as error:
            reason = str(error).removesuffix(SKIP_ADVICE)
            warnings.warn(f"{reason}It is skipped, and counted in train/damaged.", stacklevel=1)


def open_without_index(settings: "Captioned") -> Data:
    """Streams the training shards or, with `stream=false`, copies them like the held-out ones."""
    train, val, test, on_test = _splits(settings)
    has_own = bool(val)
    if settings.streams and not val:
        val = _held_out(train, settings)
        train = {location: size for location, size in train.items() if location not in val}
    if (size := sum(val.values())) > MAX_HELD_OUT_BYTES:
        raise UsageError(
            f"The {len(val):,} held-out shards have {size / 2**30:,.0f} GiB, and at most "
            f"{MAX_HELD_OUT_BYTES // 2**30} GiB are copied to the cache. Name fewer with "
            "dataset.val_root=…, or lower dataset.val_fraction."
        )

    def copy(shards: Sizes) -> tuple[Split, frozenset[int]]:
        split, index = copied(_reader(shards, settings), settings.cache, settings.skip_damaged)
        missing = Sample("", None, None, False).picture_hash
        return split, frozenset(index.columns["pictures"].array.tolist()) - {missing}

    held_out, pictures = copy(val) if val else (None, frozenset[int]())
    if settings.streams:
        reader = replace(_reader(train, settings), held_out=pictures)
        data = _streamed(settings, reader, held_out, has_own)
    else:
        data = settings.from_files(copy(train)[0], held_out, (), settings.caption_bytes)

    def test_split() -> Split:
        if settings.streams:
            terminal.warn(_NOT_COMPARED)
        return copy(test)[0]

    if test and settings.streams:
        terminal.say(_NOT_COMPARED)
    return with_test(data, test_split if test else None, on_test)


def _splits(settings: "Captioned") -> tuple[Sizes, Sizes, Sizes, bool]:
    """Returns the shards for training, validation and testing, and whether the second are tests."""
    skipped = Skipped()
    shards = find_shards("root", settings.root, skipped)
    splits, on_test = splits_of(shards), False
    if settings.val_root:
        others = find_shards("val_root", settings.val_root, skipped)
        named = splits_of(others)
        val = [n for n in others if named[n] == "val"] or [n for n in others if named[n] == "train"]
        splits = {name: None if split == "val" else split for name, split in splits.items()}
        splits, shards = splits | dict.fromkeys(val, "val"), shards | others
        on_test = any(_is_test(each, next(iter(shards))) for each in val)
    skipped.report(settings.root)
    names = dict(zip(shards, relative_names(shards), strict=True))
    report_splits({names[location]: split for location, split in splits.items()})
    train, held_out, test = (
        {name: shards[name] for name in splits if splits[name] == split}
        for split in ("train", "val", "test")
    )
    if not train:
        raise UsageError("dataset.val_root names all the shards of dataset.root. Leave some over.")
    return train, held_out, test, on_test


def _is_test(location: str, train: str) -> bool:
    path, home = PurePosixPath(location), PurePosixPath(train).parent
    return "test" in (split_named(path.name), path.parent != home and split_named(path.parent.name))


def _held_out(shards: Sizes, settings: "Captioned") -> Sizes:
    """Chooses whole shards, since evaluation could not find single samples without an index."""
    if not settings.val_fraction:
        return {}
    if len(shards) == 1:
        raise UsageError(
            f"dataset.root={settings.root} is one shard, and a stream holds out whole shards. Add "
            "dataset.val_root=…, dataset.val_fraction=0, or dataset.stream=false."
        )
    count = min(math.ceil(round(len(shards) * settings.val_fraction, 6)) or 1, len(shards) - 1)
    if count > _HELD_OUT_BY_DEFAULT and not settings.changed("val_fraction"):
        terminal.say(
            f"Holding out {_HELD_OUT_BY_DEFAULT} shards, not {count:,}, since "
            f"dataset.val_fraction is at its default. Any value but {settings.val_fraction} is "
            "taken as it is."
        )
        count = _HELD_OUT_BY_DEFAULT
    chosen = np.sort(shuffled(np.arange(count), len(shards), "held out", settings.split_seed))
    locations, names = list(shards), relative_names(shards)
    report_splits({names[each]: "val" for each in chosen})
    return {locations[each]: shards[locations[each]] for each in chosen}


def _reader(shards: Sizes, settings: "Captioned") -> TarShards:
    window = settings.shuffle_mb * 2**20
    return TarShards(list(shards), list(shards.values()), settings.fields, window, settings.retries)


def _streamed(settings: "Captioned", reader: TarShards, val: Split | None, has_own: bool) -> Data:
    samples = _first_samples(reader, settings.skip_damaged)
    shards = dict(zip(reader.locations, reader.sizes, strict=True))
    content = [(each.picture_hash, each.caption) for each in samples]
    digest = f"{stable_hash(ascii(relative_names(shards)), reader.sizes, content):016x}"
    if not has_own:  # These keys have had their effect, and must not divide the samples again.
        defaults = type(settings)
        fraction = defaults.val_fraction if val else 0
        settings = replace(settings, val_fraction=fraction, split_seed=defaults.split_seed)
    split = Split(_InMemory(samples, reader.fields), digest)
    data = settings.from_files(split, val, (), settings.caption_bytes)
    train = StreamedImages(**vars(data.train))
    train.read(first := np.arange(1), Draws(0, "eval", 0, first))
    places = f"{stable_hash(digest, val and val.digest, reader.window_bytes):016x}"
    lanes = Lanes(reader, places, settings.lanes, settings.skip_damaged)
    terminal.say(f"Streaming {len(reader):,} shard(s) of {sum(reader.sizes) / 2**20:,.0f} MiB")
    return replace(data, train=train, stream=lanes)


def _first_samples(reader: TarShards, skip_damaged: bool) -> list[Sample]:
    """Reads the first whole samples of a few shards, so that a wrong layout shows at once."""
    found: list[Sample] = []
    left_out, skipped = 0, Skipped()
    for shard in evenly_spaced(len(reader), _SAMPLED_SHARDS):
        window = next(reader.windows(shard, 0, threading.Event()))
        if window.damage and not skip_damaged:
            report_damage(window.damage, skip=False)
        found += [each for each in window.samples if each.picture and each.caption][
            :_SAMPLED_IN_EACH
        ]
        left_out += window.left_out
        for key in window.no_picture:
            skipped.add(NO_PICTURE, key)
    skipped.report("the stream's first windows")
    if left_out and not found:
        raise UsageError(
            f"The first pictures of {reader.locations[0]} and of the other shards that were tried "
            "are all held out too. Name other held-out shards with dataset.val_root=…"
        )
    if not found:
        raise has_no_samples(reader.locations[0])
    return found
