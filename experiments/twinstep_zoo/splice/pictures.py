"""Plots the predictions along one held-out gene.

Acceptors' bars point up, donors' bars point down, and rings mark the annotated sites.
"""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from twinstep import Evaluation
from twinstep.datasets import Arrays
from twinstep_zoo.splice.data.genes import SITES

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _MIDDLE, _BAR = 1200, 340, 90, 1170, 175, 110
_LOOKS = {"acceptor": ("#0072b2", -1), "donor": ("#d55e00", 1)}


def along_a_gene(evaluation: Evaluation) -> dict[str, np.ndarray]:
    if not (showcase := getattr(evaluation.data.val, "showcase", None)):
        return {}
    title, windows = showcase()
    gene = Arrays(windows | {"order": np.arange(len(windows["labels"]), dtype=np.int32)})
    config = replace(evaluation.config, eval=replace(evaluation.config.eval, samples=None))
    only_the_gene = replace(evaluation, config=config, data=replace(evaluation.data, val=gene))
    batches = list(only_the_gene.outputs("classify"))
    order, scores = (np.concatenate([b[k] for b in batches]) for k in ("order", "probabilities"))
    scores, labels = scores[np.argsort(order)].reshape(-1, 3), windows["labels"].reshape(-1, 3)
    length = np.count_nonzero(labels.any(1)) or len(labels)
    return {"gene": draw(title, np.nan_to_num(scores[:length]), labels[:length])}


def draw(title: str, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    pen = ImageDraw.Draw(image)
    pen.font = ImageFont.load_default(14)
    xs = np.linspace(_LEFT, _RIGHT, len(labels)).round().tolist()
    pen.text((_LEFT, 10), title, "black")
    pen.text((_RIGHT, 10), "bars: predicted probability    rings: annotated", "gray", anchor="ra")
    for kind, (colour, sign) in _LOOKS.items():
        scores, true = probabilities[:, SITES[kind]], labels[:, SITES[kind]]
        for level in (0.5, 1.0):
            y = _MIDDLE + sign * _BAR * level
            pen.line([_LEFT, y, _RIGHT, y], "#e4e4e4")
            pen.text((_LEFT - 10, y), f"{level:g}", "gray", anchor="rm")
        pen.text((8, _MIDDLE + sign * _BAR * 0.75), kind, colour, anchor="lm")
        for at in np.flatnonzero(scores * _BAR >= 1):
            pen.line([xs[at], _MIDDLE, xs[at], _MIDDLE + sign * _BAR * scores[at]], colour, 2)
        for at in np.flatnonzero(true):
            pen.circle((xs[at], _MIDDLE + sign * (_BAR + 12)), 4, outline=colour, width=2)
    pen.line([_LEFT, _MIDDLE, _RIGHT, _MIDDLE], "black")
    pen.text((_LEFT, _HEIGHT - 24), "5' end", "gray")
    pen.text((_RIGHT, _HEIGHT - 24), f"{len(labels):,} bases", "gray", anchor="ra")
    return np.asarray(image)
