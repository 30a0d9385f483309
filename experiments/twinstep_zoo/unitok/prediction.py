"""Implements `predict` for UniTok, which encodes pictures, decodes codes, or does both."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from twinstep import Predictor, UsageError, terminal
from twinstep.errors import listing
from twinstep.images import find_images, is_image, read_for_prediction, save_picture
from twinstep_zoo.sheets import to_bytes
from twinstep_zoo.unitok.settings import Settings

MOST_CODE_BYTES, MOST_TOKENS = 4 * 2**30, 128 * 128
_AT_ONCE = 64

Named = tuple[list[str], np.ndarray]
"""Pairs the pictures' names with their codes, of shape (picture, codebook, row, column)."""


def predict(settings: Settings, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
    stored = [Path(each) for each in inputs if each.lower().endswith(".npz")]
    if output.suffix.lower() == ".npz":
        if stored:
            raise UsageError(f"{stored[0]} holds codes already. Give -o a folder for pictures.")
        count = _write_codes(predictor, find_images(inputs), output)
        terminal.say(f"Wrote the codes of {count} picture(s) to {terminal.pasteable(output)}")
        return
    paths = find_images([each for each in inputs if Path(each) not in stored])
    loaded = [read_codes(path, settings) for path in stored]
    names = [name for each, _ in loaded for name in each] + [str(path) for path in paths]
    targets = iter(_targets(names, output, paths))
    for codes in _all_codes(predictor, [codes for _, codes in loaded], paths):
        for pixels in to_bytes(predictor.call("decode", {"indices": codes})["image"]):
            if predictor.writes:
                target = next(targets)
                save_picture(target.parent, target.stem, pixels)
    terminal.say(f"Wrote {len(names)} picture(s) to {terminal.pasteable(output)}")


def _all_codes(
    predictor: Predictor, loaded: Sequence[np.ndarray], paths: Sequence[Path]
) -> Iterator[np.ndarray]:
    for codes in loaded:
        yield from (codes[first : first + _AT_ONCE] for first in range(0, len(codes), _AT_ONCE))
    for first in range(0, len(paths), _AT_ONCE):
        images = read_for_prediction(paths[first : first + _AT_ONCE], predictor.facts)
        yield predictor.call("encode", {"image": images})["indices"].astype(np.int32)


def _write_codes(predictor: Predictor, paths: Sequence[Path], output: Path) -> int:
    parts = []
    for codes in _all_codes(predictor, [], paths):
        if len(paths) * codes[0].nbytes > MOST_CODE_BYTES:
            raise UsageError(
                f"The codes would exceed {MOST_CODE_BYTES >> 30} GiB. Give fewer images."
            )
        parts.append(codes)
    if predictor.writes:
        with output.open("wb") as file:
            np.savez(file, paths=[str(path) for path in paths], codes=np.concatenate(parts))
    return len(paths)


def read_codes(path: Path, settings: Settings) -> Named:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > 3 * MOST_CODE_BYTES:
                raise UsageError(f"{path} holds over {MOST_CODE_BYTES >> 30} GiB of codes.")
        with np.load(path) as file:
            codes, names = file["codes"], file.get("paths")
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not an .npz file with the array `codes`: {error}") from None
    if codes.dtype.kind not in "iu" or codes.ndim != 4 or codes.shape[1] != settings.codebooks:
        raise UsageError(
            f"{path} has {codes.dtype} codes of shape {codes.shape}. This model takes integers of "
            f"shape (pictures, {settings.codebooks}, rows, columns)."
        )
    if not codes.size or codes[0, 0].size > MOST_TOKENS:
        raise UsageError(
            f"{path} has codes of shape {codes.shape}, but only 1 to {MOST_TOKENS} tokens fit in "
            "a picture, and there must be at least one picture."
        )
    if codes.min() < 0 or codes.max() >= settings.codes:
        raise UsageError(
            f"{path} has codes from {codes.min()} to {codes.max()}, and this model's run from 0 "
            f"to {settings.codes - 1}."
        )
    if names is None or names.shape != codes.shape[:1]:
        names = [f"{path.stem}-{number}.png" for number in range(len(codes))]
    return [str(name) for name in names], codes.astype(np.int32)


def _targets(names: Sequence[str], output: Path, inputs: Sequence[Path]) -> list[Path]:
    if is_image(output.name):
        if len(names) > 1 or output.suffix != ".png":
            raise UsageError(f"-o {output.name}: give a .png for one picture, or else a folder.")
        targets = [output]
    else:
        stems = [Path(name).stem for name in names]
        unique = len(set(stems)) == len(stems)
        targets = [output / f"{s if unique else f'{n}-{s}'}.png" for n, s in enumerate(stems)]
    if lost := {each.resolve() for each in targets} & {each.resolve() for each in inputs}:
        raise UsageError(f"-o {output} would overwrite the input {listing(sorted(lost))}.")
    return targets
