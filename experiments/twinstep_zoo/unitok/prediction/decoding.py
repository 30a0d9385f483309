"""Writes the reconstructions of pictures, and the pictures that stored codes stand for."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from twinstep import Predictor, UsageError, terminal
from twinstep.errors import listing
from twinstep.images import is_image, save_picture
from twinstep_zoo.sheets import to_bytes
from twinstep_zoo.unitok.prediction.codes import Codes
from twinstep_zoo.unitok.prediction.pictures import read_pictures
from twinstep_zoo.unitok.settings import Settings


def write_pictures(
    settings: Settings,
    predictor: Predictor,
    paths: Sequence[Path],
    stored: Sequence[Codes],
    output: Path,
) -> None:
    names = [name for each in stored for name in each.names] + [str(path) for path in paths]
    targets = _targets(names, output)
    _protect([*paths, *(Path(name) for each in stored for name in each.sources)], targets, output)
    pictures = itertools.chain(
        *(_of_codes(predictor, each) for each in stored), _of_pictures(settings, predictor, paths)
    )
    with _staging(targets) if predictor.writes else contextlib.nullcontext() as scratch:
        for target, pixels in zip(targets, pictures, strict=True):
            if scratch:
                save_picture(scratch, target.stem, pixels)
    terminal.say(f"Wrote {len(names)} picture(s) to {terminal.pasteable(output)}")


def _of_codes(predictor: Predictor, codes: Codes) -> Iterator[np.ndarray]:
    decoded = (pixels for batch in codes for pixels in _decoded(predictor, batch))
    for pixels, (height, width) in zip(decoded, codes.sizes, strict=True):
        yield pixels[:height, :width]


def _of_pictures(
    settings: Settings, predictor: Predictor, paths: Sequence[Path]
) -> Iterator[np.ndarray]:
    for images in read_pictures(paths, settings.prediction, predictor.facts):
        codes = predictor.call("encode", {"image": images})["indices"].astype(np.int32)
        # The last row and column of tokens may reach beyond the picture.
        again = _decoded(predictor, codes)[:, : images.shape[1], : images.shape[2]]
        yield from np.concatenate([images, again], 2) if settings.prediction.beside else again


def _decoded(predictor: Predictor, codes: np.ndarray) -> np.ndarray:
    return to_bytes(predictor.call("decode", {"indices": codes})["image"])


@contextlib.contextmanager
def _staging(targets: Sequence[Path]) -> Iterator[Path]:
    """Gives a folder to save in, whose pictures become `targets` only once all are there."""
    folder = targets[0].parent
    nearest = folder if folder.is_dir() else folder.parent
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=nearest) as scratch:
        yield Path(scratch)
        folder.mkdir(exist_ok=True)
        for target in targets:
            Path(scratch, target.name).replace(target)


def _targets(names: Sequence[str], output: Path) -> list[Path]:
    if is_image(output.name):
        if len(names) > 1 or output.suffix != ".png":
            raise UsageError(f"-o {output.name}: give a .png for one picture, or else a folder.")
        return [output]
    if output.is_file():
        raise UsageError(f"-o {output} is a file. Give a folder, a .png or a .npz.")
    stems = [Path(name).stem for name in names]
    unique = len(set(stems)) == len(stems)
    return [output / f"{s if unique else f'{n}-{s}'}.png" for n, s in enumerate(stems)]


def _protect(originals: Sequence[Path], targets: Sequence[Path], output: Path) -> None:
    """Refuses to replace a picture that is an input, or that an input's codes were made from."""
    taken = {each.resolve() for each in targets if each.exists()}
    if taken and (lost := taken & {each.resolve() for each in originals}):
        raise UsageError(
            f"-o {output} would overwrite the input {listing(sorted(lost))} with its "
            "reconstruction. Choose another place."
        )
