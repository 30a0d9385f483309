"""Defines what the transformer's twins share: buckets, text features and every random draw."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from twinstep import (
    Batch,
    Converted,
    Data,
    Definition,
    Draws,
    Evaluator,
    Facts,
    Predictor,
    UsageError,
    terminal,
)
from twinstep.caching import cache_folder
from twinstep.datasets import decode_captions
from twinstep.images import in_buckets
from twinstep.weights import Tensors
from twinstep_zoo.infinity import sampling, weights
from twinstep_zoo.infinity.captions import captions_of
from twinstep_zoo.infinity.codes import with_cached_codes
from twinstep_zoo.infinity.metrics import with_tail
from twinstep_zoo.infinity.original import write_transformer
from twinstep_zoo.infinity.released import read_original
from twinstep_zoo.infinity.scales import SIDES, Grid, Scales
from twinstep_zoo.infinity.settings import Settings
from twinstep_zoo.infinity.text import BUILT_IN, Encoder, padded, t5, t5_weights
from twinstep_zoo.infinity.text.cache import IN_STEP, Cached
from twinstep_zoo.infinity.text.hashed import HashedWords
from twinstep_zoo.infinity.tokenizer.released import TOKENIZER

_EVAL_FLIP_RATE = 0.2
_STREAMED_CAPTIONS = (
    "A stream's captions cannot be cached ahead, so the loader encodes each new one, WHICH IS "
    f"SLOW. To encode them inside the step, add {IN_STEP}."
)
_UNCACHED_CAPTIONS = (
    "The loader encodes every step's captions one at a time, WHICH IS SLOW. To encode them in "
    "batches on the run's devices, add model.text_device=auto."
)


@dataclass(frozen=True, kw_only=True)
class Infinity(Settings, Definition):
    variants: ClassVar[tuple[str, ...]] = ("flipped",)
    frozen: ClassVar[tuple[str, ...]] = (TOKENIZER,)
    start_only: ClassVar[tuple[str, ...]] = ("tokenizer_from",)
    export_formats: ClassVar[tuple[str, ...]] = ("original",)

    @property
    def fixed(self) -> tuple[str, ...]:  # type: ignore[override]
        return (t5_weights.PART,) if self.t5_in_step else ()

    def fixed_weights(self) -> Tensors:
        shape = self.t5_in_step
        return t5_weights.weights_of(self.text_encoder, shape) if shape else {}

    def flax(self, facts: Facts, rngs: Any) -> Any:
        from twinstep_zoo.infinity.flax_twin import Transformer

        return Transformer(self, rngs)

    def torch(self, facts: Facts) -> Any:
        from twinstep_zoo.infinity.torch_twin import Transformer

        return Transformer(self)

    def check(self, facts: Facts) -> None:
        if "image_size" not in facts or facts.get("channels") != 3:
            raise UsageError("Infinity needs a dataset of captioned pictures with 3 channels.")
        if len(set(facts["image_size"])) > 1:
            raise UsageError(
                f"dataset.image_size={facts['image_size']} should be one number, the side of a "
                "square picture. Other shapes follow from model.ratios."
            )
        self._buckets(facts)
        sampling.size_of(self, facts)

    def _buckets(self, facts: Facts) -> dict[float, Grid]:
        side = facts["image_size"][0]
        return {ratio: self.pixels(ratio, side, "dataset.image_size") for ratio in self.ratios}

    def initial(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return weights.drawn(self, name, shape, rng)

    def initial_weights(self) -> Tensors:
        location = self.tokenizer_from
        return weights.trained_tokenizer(location, self.tokenizer) if location else {}

    def adopt(self, offered: Tensors, fresh: Tensors) -> Tensors:
        return weights.warm_started(self, offered, fresh)

    @functools.cached_property
    def encoder(self) -> Encoder:
        if self.text_encoder == BUILT_IN:
            return HashedWords(self.text_width, self.text_length)
        if (width := t5.width_of(self.text_encoder)) != self.text_width:
            raise UsageError(
                f"model.text_encoder={self.text_encoder} gives features of width {width}, but "
                f"model.text_dim is {self.text_dim}."
            )
        if self.t5_in_step:
            return t5.Tokens(self.text_encoder, self.text_length)
        return t5.T5(self.text_encoder, self.text_length, self.text_device)

    @functools.cached_property
    def cached_encoder(self) -> Encoder:
        if not (self.text_cache and isinstance(self.encoder, t5.T5)):
            return self.encoder
        folder = cache_folder(self.text_cache_dir) / "text" / self.encoder.identity
        return Cached(self.encoder, folder)

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        data, first = in_buckets(data, self._buckets(data.facts)), np.zeros(1, np.int64)
        if "caption" not in data.train.read(first, draws := Draws(0, "eval", 0, first)):
            raise UsageError("Infinity needs captions, as dataset=captioned and twemoji have.")
        sampling.check_prompts(self, self.encoder, self.sampling.prompts)
        if isinstance(self.cached_encoder, Cached):
            self.cached_encoder.fill(data)
            if data.stream and not data.only_held_out:
                terminal.warn(_STREAMED_CAPTIONS)
        else:  # Encode one caption now, so that a broken encoder stops the run before it begins.
            self.encoder.encode(captions_of(data.train, first, draws)[0])
            if isinstance(self.encoder, t5.T5):
                terminal.warn(_UNCACHED_CAPTIONS)
        if self.code_cache and not data.only_held_out:
            return with_cached_codes(self, data, backend)
        return data

    def prepare(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        """Replaces the captions by `text`, their features or tokens, and adds the bit `flips`.

        In training it also adds the draws for caption dropout (`unconditional`) and for drop-path
        (`paths`).
        """
        captions = decode_captions(batch["caption"])
        rest = {name: column for name, column in batch.items() if name != "caption"}
        if mode == sampling.SAMPLED:
            size = batch["image"].shape[1:3]
            return rest | sampling.request(self, self.cached_encoder, captions, size, draws)
        text, lengths = padded(self.cached_encoder, captions, self.text_length)
        return self._with_draws(rest | {"text": text, "text_length": lengths}, draws, mode)

    def _with_draws(self, batch: Batch, draws: Draws, mode: str) -> Batch:
        scales = self.scales_of(batch)
        if mode != "train":
            # Each example draws its own rates, so that metrics do not depend on eval.batch_size.
            highest = _EVAL_FLIP_RATE if mode == "flipped" else 0
            return batch | {"flips": self._flips(scales, highest, draws, draws)}
        skipping = np.linspace(0, self.drop_path, self.depth, dtype=np.float32)[:, None]
        return batch | {
            "flips": self._flips(scales, self.flip_rate, draws.shared(), draws),
            "unconditional": draws.uniform("caption dropout") < self.caption_dropout,
            "paths": (draws.uniform("paths", self.depth, 2) >= skipping) / (1 - skipping),
        }

    def _flips(self, scales: Scales, highest: float, for_rates: Draws, draws: Draws) -> np.ndarray:
        rates = for_rates.integers("flip rates", round(100 * highest) + 1, len(SIDES)) / 100
        rates[:, self.flip_scales :] = 0
        levels = scales.levels
        return draws.uniform("flips", len(levels), self.token_bits) < rates[:, levels, None]

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        sizes = self._buckets(facts).values()
        longest = max(sizes, key=lambda size: sum(self.trained_scales(size).lengths))
        batch: Batch = {"text_length": np.ones(1, np.int32)}
        if self.code_cache:
            cells = (side // self.tokenizer.stride for side in longest)
            batch["code"] = np.zeros((1, *cells, self.tokenizer.bits), np.float32)
        else:
            batch["image"] = np.zeros((1, *longest, 3), np.uint8)
        if self.t5_in_step:
            batch["text"] = np.zeros((1, self.text_length), np.int32)
        else:
            batch["text"] = np.zeros((1, self.text_length, self.text_width), np.float32)
        return facts, self._with_draws(batch, draws, "train")

    def summarise(self, metrics: dict[str, float], mode: str) -> dict[str, float]:
        return with_tail(metrics)

    def evaluators(self) -> list[Evaluator]:
        return [functools.partial(sampling.sample_sheet, self, self.cached_encoder)]

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        sampling.predict(self, self.encoder, predictor, inputs, output)

    @classmethod
    def convert(cls, file: Path) -> Converted:
        return Converted(*read_original(cls, file))

    def export_as(self, format: str, weights: Tensors, facts: Facts, folder: Path) -> None:
        write_transformer(self, weights, facts, folder)
