"""Small datasets of pictures, and ways to read them without a framework."""

import io
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from project.toy import FEATURES, TARGETS, Toy
from twinstep import Draws
from twinstep.config.composer import Composer
from twinstep.config.overrides import normalised
from twinstep.data.captions import decode_captions
from twinstep.data.plain import as_dataset


@dataclass(frozen=True, kw_only=True)
class PictureToy(Toy):
    """The toy model on a few pixels, which compiles in a fraction of a ResNet's time."""

    def prepare(self, batch, draws, mode):
        pixels = batch.pop("image").reshape(len(draws.positions), -1) / 127.5 - 1
        columns = {"x": pixels[:, :FEATURES], "y": pixels[:, -TARGETS:], "index": draws.positions}
        return super().prepare(batch | columns, draws, mode)


def noise(seed, height=20, width=24):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def plain(shade, size=(8, 8)):
    """A picture that can be recognised after any crop."""
    return Image.new("RGB", size, (shade, shade, shade))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, kind, **options)
    return file.getvalue()


def write(root, files):
    """Each value is bytes, text, or a picture, which is stored as a PNG."""
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_as_bytes(content))
    return Path(root)


def tar(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in members.items():
            if isinstance(content, tarfile.TarInfo):
                content.name = name
                archive.addfile(content)
            else:
                info, content = tarfile.TarInfo(name), _as_bytes(content)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def _as_bytes(content):
    if isinstance(content, str):
        return content.encode()
    return content if isinstance(content, bytes) else encoded(content)


def noise_folder(root, train=16, val=5):
    """So many pictures in each of two classes."""
    places = [
        f"{split}/{name}/{n}.png"
        for split, count in (("train", train), ("val", val))
        for name in ("cat", "dog")
        for n in range(count)
    ]
    return write(root, {place: noise(n, 20 + n % 7, 30 - n % 5) for n, place in enumerate(places)})


def configured(group, *overrides):
    """The dataset that these words on a command line choose."""
    lines = ["+experiment=mae_resnet", f"dataset={group}", *(f"dataset.{o}" for o in overrides)]
    return as_dataset(Composer().config([normalised(line) for line in lines]).dataset)


def read_all(source, stream="eval", seed=0):
    indices = np.arange(len(source))
    return source.read(indices, Draws(seed, stream, 0, indices))


def shades(source):
    return read_all(source)["image"][:, 0, 0, 0].tolist()


def pairs(source):
    """The shade and the caption of each example."""
    return list(zip(shades(source), decode_captions(read_all(source)["caption"]), strict=True))
