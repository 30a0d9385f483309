"""Classifies pictures zero-shot, by their similarity to prompts that name each class."""

import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from twinstep import Data, Evaluation, Facts, UsageError, terminal
from twinstep.datasets import Arrays
from twinstep.files import encoding_of
from twinstep.images import Damaged, ImageFolder, read_bytes
from twinstep_zoo import bpe
from twinstep_zoo.unitok.settings import Scoring, Settings

_PROMPTS = Path(__file__).with_name("prompts")


def class_names(facts: Facts, scoring: Scoring) -> list[str]:
    """Returns the class names for prompts, or none if the data has fewer than two classes.

    ImageNet's folders are WordNet ids and ImageNet-V2's are numbers, so their names are looked up.
    """
    folders = list(facts.get("class_names") or ())
    if len(folders) < 2:
        return []
    numbered = set(folders) == {str(number) for number in range(len(folders))}
    imagenet = len(folders) == 1000 and (
        numbered or all(re.fullmatch(r"n\d{8}", f) for f in folders)
    )
    if not scoring.class_names and not imagenet:
        return [each.replace("_", " ") for each in folders]
    names = _lines(Path(scoring.class_names or _PROMPTS / "imagenet.txt"), "class_names")
    if len(names) != len(folders):
        raise UsageError(
            f"model.scoring.class_names={scoring.class_names} has {len(names)} names, and the "
            f"data has {len(folders)} classes."
        )
    return [names[int(each)] for each in folders] if numbered else names


def _lines(path: Path, key: str) -> list[str]:
    try:
        encoding = encoding_of(io.BytesIO(content := read_bytes(path)))
        text = content.decode(encoding).replace("\N{NO-BREAK SPACE}", " ")
    except Damaged as error:
        raise UsageError(f"model.scoring.{key}={path} {error}.") from None
    except UnicodeError:
        raise UsageError(f"model.scoring.{key}={path} is not text. Save it as UTF-8.") from None
    if not encoding.startswith("utf"):
        terminal.warn(f"{path} is read as {encoding}. If that is wrong, save it as UTF-8.")
    if not (lines := [line.strip() for line in text.splitlines() if line.strip()]):
        raise UsageError(f"model.scoring.{key}={path} is empty.")
    return lines


def logits(images: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """Returns class logits, given image features and (class, template, width) text features."""
    classes = prompts.mean(1)
    return 100 * images @ (classes / np.linalg.norm(classes, axis=1, keepdims=True)).T


class ZeroShot:
    """Measures zero-shot accuracy.

    It scores the held-out data if that has classes, and each folder of `model.scoring.zero_shot`.
    """

    def __init__(self, settings: Settings) -> None:
        self._tower, self._scoring = settings.text, settings.scoring
        path = Path(self._scoring.templates or _PROMPTS / "templates.txt")
        self._templates = _lines(path, "templates")
        if blind := [each for each in self._templates if "{}" not in each]:
            raise UsageError(f"model.scoring.templates={path}: {blind[0]!r} has no {{}}.")
        for name in self._scoring.zero_shot:
            class_names(self._folder(name, 16).facts, self._scoring)

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        results = self._score("zero_shot", evaluation)
        for name in self._scoring.zero_shot:
            data = self._folder(name, tuple(evaluation.data.facts["image_size"]))
            data = evaluation.definition.prepare_data(data)
            results |= self._score(f"zero_shot_{name}", replace(evaluation, data=data))
        return results

    def _folder(self, name: str, size: int | tuple[int, int]) -> Data:
        root = self._scoring.zero_shot[name]
        try:
            data = ImageFolder(
                root=root, image_size=size, resize="bicubic", augment=False, val_fraction=0
            ).open()
        except UsageError as error:
            raise UsageError(f"model.scoring.zero_shot.{name}={root}: {error}") from None
        if data.facts["num_classes"] < 2:
            raise UsageError(f"model.scoring.zero_shot.{name}={root} has no class folders.")
        return replace(data, val=data.val or data.train)

    def _score(self, name: str, evaluation: Evaluation) -> dict[str, float]:
        if not (names := class_names(evaluation.data.facts, self._scoring)):
            return {}
        prompts = self._embedded(evaluation, names).reshape(len(names), len(self._templates), -1)
        prompts, ranks = prompts.mean(1, keepdims=True), []
        for batch in evaluation.outputs("classify"):
            scores = logits(batch["image_features"], prompts)
            right = np.take_along_axis(scores, batch["label"][:, None], 1)
            ranks.append((~(scores < right)).sum(1)[batch["weight"] > 0])
        return {f"{name}_top{k}": float(np.mean(np.concatenate(ranks) <= k)) for k in (1, 5)}

    def _embedded(self, evaluation: Evaluation, names: list[str]) -> np.ndarray:
        """Embeds the prompts as a held-out set of their own, so that the ranks share the work."""
        prompts = [each.replace("{}", name) for name in names for each in self._templates]
        ids = bpe.encode(prompts, self._tower.context, self._tower.vocabulary)
        source, config = Arrays({"text": ids, "row": np.arange(len(ids))}), evaluation.config
        evaluation = replace(
            evaluation,
            config=replace(config, eval=replace(config.eval, samples=None)),
            data=replace(evaluation.data, val=source),
        )
        batches = list(evaluation.outputs("embed_text"))
        rows, features = (np.concatenate([b[k] for b in batches]) for k in ("row", "text_features"))
        return features[np.argsort(rows)]
