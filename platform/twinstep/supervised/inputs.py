"""Reads the pictures and arrays that `twinstep predict` is given, as the run's own columns."""

import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from twinstep.contracts.data import Batch, Facts, Source
from twinstep.contracts.trees import flattened
from twinstep.data.columns import MappedArray
from twinstep.data.feeds import in_order
from twinstep.data.images.pixels import Pixels
from twinstep.data.images.prediction import find_images, read_for_prediction
from twinstep.data.images.transforms import Preprocessing
from twinstep.errors import UsageError, listing
from twinstep.model.examples import COLUMNS, TEXT, example_batch
from twinstep.supervised.columns import is_pictures, select
from twinstep.supervised.settings import Settings

_AT_ONCE = 256

Named = Iterator[tuple[list[str], Batch]]
"""Yields batches of the network's input columns, each with a name for every row."""


def read_split(source: Source, split: str, settings: Settings, facts: Facts) -> Named:
    """Reads a split in its own order. Its examples need no targets."""
    wanted, first = _input_columns(settings, facts), 0
    for batch in in_order(source, _AT_ONCE):
        count = len(batch.pop("weight"))
        if len(batch) == len(wanted) == 1:
            batch = dict(zip(wanted, batch.values(), strict=True))
        if not wanted.keys() <= batch.keys():
            raise UsageError(f"The examples of the split {split} differ in form from training's.")
        yield (
            [f"{split}[{first + n}]" for n in range(count)],
            {name: batch[name] for name in wanted},
        )
        first += count


def read_inputs(inputs: Sequence[str], settings: Settings, facts: Facts) -> Named:
    wanted = _input_columns(settings, facts)
    paths = find_images(inputs)
    while paths:
        if _is_arrays(paths[0]):
            yield from _batches_of(paths.pop(0), wanted, facts)
            continue
        count = next((n for n, path in enumerate(paths[:_AT_ONCE]) if _is_arrays(path)), _AT_ONCE)
        pictures, paths = paths[:count], paths[count:]
        yield [str(path) for path in pictures], _pictures(pictures, wanted, facts)


def _is_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def _input_columns(settings: Settings, facts: Facts) -> Batch:
    """Returns an example of each column that the network takes, in the order of its arguments."""
    example = example_batch(facts)
    args, kwargs, _ = select(example, settings.input, settings.target)
    names = {id(column): name for name, column in example.items()}
    return {names[id(each)]: each for each in flattened((*args, *kwargs.values())).values()}


def _described(wanted: Batch) -> str:
    return listing(f"{each.dtype} of shape {each.shape[1:]}" for each in wanted.values())


def _preprocessing(like: np.ndarray, facts: Facts) -> Facts | None:
    """Returns the facts that say how to resize a picture, or None if `like` is not pictures."""
    if not is_pictures(like) or like.shape[3] not in (1, 3):
        return None
    return {**facts, "image_size": like.shape[1:3], "channels": like.shape[3]}


def _pictures(paths: Sequence[Path], wanted: Batch, facts: Facts) -> Batch:
    (name, like), *others = wanted.items()
    if others or not (sized := _preprocessing(like, facts)):
        raise UsageError(
            f"{paths[0]} is not a .npy or .npz file. The network was trained on "
            f"{_described(wanted)}, so prepare the input as the dataset does, and save the arrays."
        )
    return {name: read_for_prediction(paths, sized)}


def _batches_of(path: Path, wanted: Batch, facts: Facts) -> Iterator[tuple[list[str], Batch]]:
    arrays = _arrays(path, list(wanted))
    for name, like in wanted.items():
        is_text = facts[COLUMNS][name] == [TEXT]
        arrays[name] = _with_rows(arrays[name], () if is_text else like.shape[1:])
    if len(counts := {len(each) for each in arrays.values()}) > 1 or 0 in counts:
        raise UsageError(f"The arrays in {path} have {listing(sorted(counts))} rows.")
    for first in range(0, count := counts.pop(), _AT_ONCE):
        rows = range(first, min(first + _AT_ONCE, count))
        parts = {name: each[first : rows.stop] for name, each in arrays.items()}
        columns = {n: _fitted(parts[n], like, n, path, facts) for n, like in wanted.items()}
        yield [f"{path}[{row}]" for row in rows], columns


def _arrays(path: Path, names: list[str]) -> dict[str, np.ndarray]:
    """Reads an array for each column: by its name or, as `np.savez` numbers them, its place."""
    stored: Mapping[str, np.ndarray]
    try:
        if path.suffix.lower() == ".npy":
            stored = {"one array": MappedArray(path).array}
        else:
            stored = np.lib.npyio.NpzFile(io.BytesIO(path.read_bytes()), allow_pickle=False)
        numbered = [f"arr_{n}" for n in range(len(names))]
        unnamed = numbered if len(stored) > 1 else list(stored)
        keys = names if set(names) <= set(stored) else unnamed
        if keys is names or (len(keys) == len(names) and set(keys) == set(stored)):
            return {name: np.asarray(stored[key]) for name, key in zip(names, keys, strict=True)}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{path} is not a whole .npz file of numbers or text ({error}). Pickles are never "
            "loaded."
        ) from None
    raise UsageError(
        f"{path} holds {listing(stored) or 'nothing'}, but the network takes {listing(names)}. "
        "Save a .npz file with those names, or with only those arrays, unnamed and in that order."
    )


def _with_rows(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Takes an array with the shape of one example for a batch of one."""
    is_single = array.ndim <= len(shape) and _sides(array.shape) == _sides(shape)
    return array[None] if is_single or not array.ndim else array


def _sides(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _fitted(array: np.ndarray, like: np.ndarray, name: str, path: Path, facts: Facts) -> np.ndarray:
    """Returns an array in the type and the form that the network was trained on."""
    if sized := _preprocessing(like, facts):
        target, pixels = Preprocessing.from_facts(sized), Pixels(str(path), array)
        if (ready := pixels.ready(rows := np.arange(len(pixels)), target)) is not None:
            return ready
        images = (pixels.image(row, target) for row in rows.tolist())
        return np.stack([target.pixels(target.centre_crop(image)) for image in images])
    if facts[COLUMNS][name] == [TEXT]:
        if array.dtype.kind != "U" or array.ndim != 1:
            raise UsageError(f"{path} should hold one text for each example.")
        return array
    if _sides(array.shape[1:]) == _sides(like.shape[1:]):
        array = array.reshape(len(array), *like.shape[1:])
    found = f"{path} has examples that are {array.dtype} of shape {array.shape[1:]}"
    # Only a sequence, of tokens or of vectors, may have another length.
    is_sequence = like.ndim == 3 or (like.ndim == 2 and like.dtype.kind != "f")
    varies = is_sequence and array.ndim == like.ndim and array.shape[2:] == like.shape[2:]
    are_raw_pictures = array.dtype == np.uint8 and like.dtype.kind == "f" and like.ndim > 2
    fits = varies or array.shape[1:] == like.shape[1:]
    if not fits or array.dtype.kind not in "biuf" or are_raw_pictures:
        raise UsageError(f"{found}, but the network was trained on {_described({name: like})}.")
    if not np.isfinite(array).all():
        raise UsageError(f"{path} holds values that are not finite.")
    if like.dtype.kind != "f" and (array.astype(like.dtype) != array).any():
        raise UsageError(f"{found}, with values that the network's {like.dtype} cannot hold.")
    return array.astype(like.dtype)
