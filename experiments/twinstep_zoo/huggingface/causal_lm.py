"""Defines `model=causal_lm`, which learns to predict each next token."""

import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from twinstep import Batch, Data, Draws, Evaluation, Evaluator, Facts, Predictor, UsageError
from twinstep.settings import OPERATIONAL, Count
from twinstep_zoo.huggingface import prompts
from twinstep_zoo.huggingface.configuration import Settings
from twinstep_zoo.huggingface.definition import NETWORK, Transformer
from twinstep_zoo.huggingface.generation import Generation, Generator
from twinstep_zoo.huggingface.hub import check_length, context_of, located
from twinstep_zoo.huggingface.stored import KEY
from twinstep_zoo.huggingface.tokenizer import (
    trained_tokenizer,
    with_text_settings,
    with_vocabulary,
)

_LARGEST_EXPONENT = 80
_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True, kw_only=True)
class CausalLM(Transformer):
    """Trains a causal language model on `dataset=text`."""

    samples: Annotated[Count | tuple[str, ...], OPERATIONAL] = 2
    """Lists the prompts that each evaluation continues, or says how many held-out rows to use."""
    generation: Annotated[Generation, OPERATIONAL] = field(default_factory=Generation)
    """Describes how prompts are continued."""

    task = "CausalLM"
    small: ClassVar[Mapping[str, Any]] = {
        "model_type": "llama",
        "hidden_size": 96,
        "intermediate_size": 256,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
    }

    def methods(self, facts: Facts) -> Mapping[str, Any]:
        from twinstep_zoo.huggingface.torch_methods import next_token, next_token_loss

        return {"__call__": next_token_loss, "next_token": next_token}

    def check(self, facts: Facts) -> None:
        if facts and "length" not in facts:
            raise UsageError("model=causal_lm needs tokens. Use dataset=text.")
        if self.pretrained and facts.get("tokenizer", self.pretrained) is None:
            raise UsageError(
                f"dataset.tokenizer=null makes a token of each byte, which {self.pretrained} has "
                "not learnt. Leave it out."
            )

    def fitted(self, config: Settings, facts: Facts) -> Settings:
        if _looks_ahead(config.get("text_config") or config):
            raise UsageError(
                f"This {config['model_type']} is an encoder, whose tokens see those that follow. "
                "Use a causal model, or model=text_classifier."
            )
        is_chosen = bool(self.pretrained) or "vocab_size" in self.config
        size = facts.get("vocab_size", 0) if is_chosen else facts["vocab_size"]
        config = with_vocabulary(config, size, is_chosen, "dataset.tokenizer")
        if not self.pretrained:
            ends = {"bos_token_id": None, "pad_token_id": None}
            config = with_text_settings(config, eos_token_id=facts.get("eos_token_id"), **ends)
        if not self.pretrained and not {"model_type", "max_position_embeddings"} & {*self.config}:
            config = config | {"max_position_embeddings": facts["length"]}
        check_length(context_of(config), facts["length"], "dataset.length")
        return config

    def prepare_data(self, data: Data, backend: str = "lightning") -> Data:
        if not hasattr(data.train, "tokenizer"):
            raise UsageError("model=causal_lm needs tokens with their tokenizer. Use dataset=text.")
        tokenizer = data.train.tokenizer()
        if NETWORK in data.facts:
            if tokenizer.get_vocab() != trained_tokenizer(data.facts[NETWORK]).get_vocab():
                raise UsageError(
                    "dataset.tokenizer is not the one that the model was trained with."
                )
            context = context_of(data.facts[NETWORK]["config"])
            check_length(context, data.facts["length"], "dataset.length")

        def save(folder: Path) -> None:
            tokenizer.save_pretrained(folder)
            if (
                self.pretrained
                and (own := located(self.pretrained, KEY) / _GENERATION_CONFIG).exists()
            ):
                shutil.copyfile(own, folder / own.name)

        data = self.with_network(data, save)
        self._given_samples(tokenizer, data.facts)  # A bad one shows now, and not after hours.
        return data

    def outline(self, facts: Facts, draws: Draws) -> tuple[Facts, Batch]:
        tokens = np.zeros((1, facts["length"]), np.int32)
        return self.outlined(facts), {"input_ids": tokens, "labels": tokens}

    def summarise(self, metrics: dict[str, float], mode: str) -> dict[str, float]:
        if "loss" not in metrics:
            return metrics
        return metrics | {"perplexity": math.exp(min(metrics["loss"], _LARGEST_EXPONENT))}

    def evaluators(self) -> list[Evaluator]:
        return [self._continued_samples] if self.samples else []

    def predict(self, predictor: Predictor, inputs: Sequence[str], output: Path) -> None:
        prompts.check_output(output)
        given, generator = prompts.read_prompts(inputs), self._generator(predictor)
        facts = predictor.facts
        rows = [prompts.encoded(p, generator.tokenizer, facts, generator.context) for p in given]
        completions = generator.continued(rows)
        if predictor.writes:
            answers = bool(facts.get("chat") or facts.get("after_prompt"))
            prompts.write(output, [each.text for each in given], completions, answers)

    def _generator(self, predictor: Predictor) -> Generator:
        network = predictor.facts[NETWORK]
        tokenizer, context = trained_tokenizer(network), context_of(network["config"])
        return Generator(self.generation, predictor, tokenizer, context)

    def _given_samples(self, tokenizer: Any, facts: Facts) -> list[list[int]]:
        texts = () if isinstance(self.samples, int) else self.samples
        context = context_of(facts[NETWORK]["config"])
        return [prompts.encoded(prompts.Prompt(t), tokenizer, facts, context) for t in texts]

    def _continued_samples(self, evaluation: Evaluation) -> dict[str, str]:
        generator, data = self._generator(evaluation.predictor()), evaluation.data
        rows = self._given_samples(generator.tokenizer, data.facts)
        if isinstance(self.samples, int) and data.val:
            rows = prompts.held_out(data.val, self.samples)
        texts = [generator.tokenizer.decode(each, skip_special_tokens=True) for each in rows]
        pairs = zip(texts, generator.continued(rows), strict=True)
        return {"samples": "\n\n".join(f"[{prompt}]{added}" for prompt, added in pairs)}


def _looks_ahead(config: Settings) -> bool:
    """Says whether attention goes both ways. Each family of encoders has its own key for that."""
    return (
        (config.get("is_decoder") is False and "add_cross_attention" in config)
        or False in (config.get("causal"), config.get("is_causal"))
        or config.get("attn_type") == "bi"
        or config.get("use_bidirectional_attention") in (True, "all")
    )
