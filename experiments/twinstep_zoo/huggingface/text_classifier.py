"""Defines `model=text_classifier`, which learns a table's target from one or two of its texts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from twinstep import Batch, Data, Draws, Facts, Predictor, UsageError, files
from twinstep.errors import listing
from twinstep.settings import NameOrFolder, Positive, SettingError
from twinstep_zoo.huggingface.configuration import Settings
from twinstep_zoo.huggingface.definition import NETWORK, Transformer
from twinstep_zoo.huggingface.hub import check_length, context_of
from twinstep_zoo.huggingface.inputs import cells_in_json, is_json, is_table, texts_in
from twinstep_zoo.huggingface.labels import with_labels
from twinstep_zoo.huggingface.texts import Labelled, Texts
from twinstep_zoo.huggingface.tokenizer import (
    trained_tokenizer,
    with_text_settings,
    with_vocabulary,
)
from twinstep_zoo.table.prediction import check_output, read_cells, write_predictions
from twinstep_zoo.text.tokenizer import load_tokenizer

_AT_ONCE = 256
_SEE_PADDING = ("fnet", "xlnet")
_COLUMNS = "tokenised_columns"


@dataclass(frozen=True, kw_only=True)
class TextClassifier(Transformer):
    """Trains a text classifier, or a regressor, on `dataset=table`."""

    columns: str | tuple[str, ...] = ()
    """Names the column of text, or the two of a pair. By default it is the table's only text."""
    length: Positive = 128
    """Limits a text's tokens. A longer one is cut, and counted."""
    tokenizer: NameOrFolder | None = None
    """Names the tokenizer. The default is `pretrained`'s, or else has a token for each byte."""

    task = "SequenceClassification"
    ensemble_methods = ("predict",)
    settled = (*Transformer.settled, "columns", "tokenizer")
    small: ClassVar[Mapping[str, Any]] = {
        "model_type": "bert",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.columns, str) and len(self.columns) > 2:
            raise SettingError("columns names more than the two texts of a pair.")

    def methods(self, facts: Facts) -> Mapping[str, Any]:
        from twinstep_zoo.huggingface.torch_methods import classifier, text_logits

        return classifier(text_logits, facts)

    def check(self, facts: Facts) -> None:
        if facts and "text_columns" not in facts and "num_classes" not in facts:
            raise UsageError("model=text_classifier needs labelled texts. Use dataset=table.")

    def fitted(self, config: Settings, facts: Facts) -> Settings:
        if config["model_type"] in _SEE_PADDING:
            raise UsageError(
                f"{config['model_type']} is not supported, as its result depends on the padding."
            )
        tokenizer, key = self._tokenizer(), "model.tokenizer"
        is_chosen = bool(self.pretrained) or "vocab_size" in self.config
        config = with_vocabulary(config, len(tokenizer), is_chosen, key)
        # RoBERTa has two positions more than it can use, which only its tokenizer knows.
        context = min(context_of(config) or math.inf, tokenizer.model_max_length)
        check_length(int(context), self.length, "model.length")
        return with_labels(with_text_settings(config, pad_token_id=tokenizer.pad_token_id), facts)

    def _tokenizer(self) -> Any:
        key = "model.tokenizer" if self.tokenizer else "model.pretrained"
        tokenizer = load_tokenizer(self.tokenizer or self.pretrained, key=key)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if tokenizer.pad_token is None:
            raise UsageError(f"The tokenizer of {key} has neither a padding nor an end token.")
        tokenizer.padding_side, length = "right", tokenizer.num_special_tokens_to_add(pair=True)
        if self.length <= length:
            raise UsageError(
                f"model.length={self.length} leaves no room beside the special tokens."
            )
        return tokenizer

    def _columns(self, facts: Facts) -> list[str]:
        given = [self.columns] if isinstance(self.columns, str) else list(self.columns)
        if files.Column("", [facts["target"]]).find(given) is not None:
            raise UsageError(f"model.columns has the target {facts['target']}, the answer itself.")
        if given:
            return given
        if len(found := facts["text_columns"]) != 1:
            raise UsageError(
                f"The table has {len(found)} columns of text{': ' * bool(found)}{listing(found)}. "
                "Name one with model.columns=NAME, or a pair with 'model.columns=[FIRST,SECOND]'."
            )
        return list(found)

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        if not hasattr(data.train, "cells"):
            raise UsageError("model=text_classifier needs labelled texts. Use dataset=table.")
        if NETWORK not in data.facts:
            columns = self._columns(data.facts)
            data = replace(data, facts={**data.facts, _COLUMNS: columns})
            data = self.with_network(data, self._save_tokenizer)
        tokenizer = trained_tokenizer(data.facts[NETWORK])

        def tokenised(source: Any, name: str) -> Labelled:
            cells = [source.cells(each) for each in data.facts[_COLUMNS]]
            return Labelled(Texts.of(cells, tokenizer, self.length, name), source.labels)

        train = data.train if data.only_held_out else tokenised(data.train, "training texts")
        return replace(data, train=train, val=data.val and tokenised(data.val, "held-out texts"))

    def _save_tokenizer(self, folder: Path) -> None:
        tokenizer = self._tokenizer()
        tokenizer.model_max_length = self.length
        tokenizer.save_pretrained(folder)

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        tokens = np.ones((1, self.length), np.int32)
        label = np.zeros(1, np.float32 if facts.get("task") == "regression" else np.int32)
        return self.outlined(facts), {"input_ids": tokens, "attention_mask": tokens, "label": label}

    def summarise(self, metrics: dict[str, float], mode: str) -> dict[str, float]:
        kept = {name: value for name, value in metrics.items() if name != "mse"}
        return kept | ({"rmse": math.sqrt(metrics["mse"])} if "mse" in metrics else {})

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        check_output(output)
        facts = predictor.facts
        parts = [self._cells_in(each, facts[_COLUMNS]) for each in inputs]
        names = dict.fromkeys(name for part in parts for name in part)
        blanks = [[""] * len(part[facts[_COLUMNS][0]]) for part in parts]
        cells = {
            name: [
                cell for p, blank in zip(parts, blanks, strict=True) for cell in p.get(name, blank)
            ]
            for name in names
        }
        tokenizer = trained_tokenizer(facts[NETWORK])
        check_length(context_of(facts[NETWORK]["config"]), self.length, "model.length")
        texts = Texts.of([cells[name] for name in facts[_COLUMNS]], tokenizer, self.length, "texts")
        groups = np.split(np.arange(len(texts)), range(_AT_ONCE, len(texts), _AT_ONCE))
        outputs = [predictor.call("predict", texts.padded(rows))["outputs"] for rows in groups]
        if predictor.writes:
            write_predictions(output, cells, np.concatenate(outputs), facts)

    def _cells_in(self, argument: str, columns: Sequence[str]) -> dict[str, list[str]]:
        if is_json(argument):
            return cells_in_json(argument, columns)
        if is_table(argument):
            return read_cells(argument, columns)
        if len(columns) > 1:
            raise UsageError(f"The model reads pairs. Give a table with {' and '.join(columns)}.")
        return {columns[0]: texts_in(argument)}
