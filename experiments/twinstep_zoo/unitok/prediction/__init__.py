"""Implements `predict` for UniTok, which encodes and embeds its inputs, or makes pictures."""

from collections.abc import Sequence
from pathlib import Path

from twinstep import Predictor, UsageError, terminal
from twinstep.images import find_images
from twinstep_zoo.unitok.prediction.codes import read_codes
from twinstep_zoo.unitok.prediction.decoding import write_pictures
from twinstep_zoo.unitok.prediction.encoding import write_arrays
from twinstep_zoo.unitok.settings import Settings
from twinstep_zoo.unitok.texts import TextFile

__all__ = ["predict", "read_codes"]


def predict(settings: Settings, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
    stored, texts = (_files(inputs, suffix) for suffix in (".npz", ".txt"))
    paths = find_images([each for each in inputs if Path(each).expanduser() not in stored + texts])
    encodes, asked = output.suffix.lower() == ".npz", settings.prediction
    if asked.beside and (encodes or stored):
        raise UsageError("model.prediction.beside needs pictures as input, and as output.")
    if not paths and (asked.preprocessing != "trained" or (asked.size and not stored)):
        terminal.warn("model.prediction has no effect, since no input is a picture.")
    if encodes:
        if stored:
            raise UsageError(f"{stored[0]} holds codes already. Give -o a folder for pictures.")
        write_arrays(settings, predictor, paths, [TextFile(each) for each in texts], output)
    elif texts:
        raise UsageError(f"{texts[0]} holds texts. Give -o a .npz file for their embeddings.")
    else:
        codes = [read_codes(each, settings) for each in stored]
        write_pictures(settings, predictor, paths, codes, output)


def _files(inputs: Sequence[str], suffix: str) -> list[Path]:
    paths = (Path(each).expanduser() for each in inputs)
    return [each for each in paths if each.suffix.lower() == suffix and not each.is_dir()]
