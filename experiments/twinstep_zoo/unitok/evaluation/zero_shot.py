"""Classifies pictures zero-shot, by their similarity to prompts that name each class."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from twinstep import Data, Evaluation, Facts, UsageError, terminal
from twinstep.datasets import Arrays
from twinstep_zoo import bpe
from twinstep_zoo.unitok.evaluation.protocols import ZeroShotFolder
from twinstep_zoo.unitok.settings import Scoring, Settings
from twinstep_zoo.unitok.texts import TextFile

_PROMPTS = Path(__file__).with_name("prompts")
_IMAGENET_CLASSES = 1000


def class_names(facts: Facts, scoring: Scoring) -> list[str]:
    """Returns the class names for prompts, or none if the data has fewer than two classes.

    ImageNet's folders are WordNet ids and ImageNet-V2's are numbers, so their names are looked up.
    """
    folders = list(facts.get("zero_shot_classes") or facts.get("class_names") or ())
    if len(folders) < 2:
        return []
    numbered = set(folders) == {str(number) for number in range(len(folders))}
    imagenet = len(folders) == _IMAGENET_CLASSES and (numbered or _are_wordnet_ids(folders))
    if not scoring.class_names and not imagenet:
        return [each.replace("_", " ") for each in folders]
    names = _lines(Path(scoring.class_names or _PROMPTS / "imagenet.txt"), "class_names")
    if len(names) != len(folders):
        raise UsageError(
            f"model.scoring.class_names={scoring.class_names} has {len(names)} names, and the "
            f"data has {len(folders)} classes."
        )
    return [names[int(each)] for each in folders] if numbered else names


def problem_with_names(facts: Facts, scoring: Scoring) -> str | None:
    """Says so if the prompts for a zero-shot folder would have WordNet ids in place of names."""
    names = class_names(facts, scoring) if "zero_shot_classes" in facts else []
    if not names or scoring.class_names or not _are_wordnet_ids(names):
        return None
    return (
        f"Folders such as {names[0]} have known names only if all {_IMAGENET_CLASSES:,} of "
        f"ImageNet's are there, and the data has {len(names)}. Add model.scoring.class_names=FILE, "
        "with a name on each line, in the folders' sorted order."
    )


def _are_wordnet_ids(names: list[str]) -> bool:
    return all(re.fullmatch(r"n\d{8}", each) for each in names)


def _lines(path: Path, key: str) -> list[str]:
    try:
        return list(TextFile(path))
    except UsageError as error:
        raise UsageError(f"model.scoring.{key}={error}") from None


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
            # A model that was trained on such folders has learned their ids as the names.
            if problem := problem_with_names(self._folder(name, 16).facts, self._scoring):
                terminal.warn(f"model.scoring.zero_shot.{name} is prompted with ids. {problem}")

    def __call__(self, evaluation: Evaluation) -> dict[str, float]:
        results = self.of_held_out(evaluation)
        for name in self._scoring.zero_shot:
            data = self._folder(name, tuple(evaluation.data.facts["image_size"]))
            data = evaluation.definition.prepare_data(replace(data, only_held_out=True))
            results |= self._score(f"zero_shot_{name}", replace(evaluation, data=data))
        return results

    def of_held_out(self, evaluation: Evaluation) -> dict[str, float]:
        return {} if evaluation.data.val_lacks_labels else self._score("zero_shot", evaluation)

    def _folder(self, name: str, size: int | tuple[int, int]) -> Data:
        root = self._scoring.zero_shot[name]
        try:
            return ZeroShotFolder(root=root, image_size=size).open()
        except UsageError as error:
            raise UsageError(f"model.scoring.zero_shot.{name}={root}: {error}") from None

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
