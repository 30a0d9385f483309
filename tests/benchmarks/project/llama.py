"""A small Llama from transformers, as a plain torch module, and random text for it."""

import numpy as np
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class Tokens:
    def __init__(self, split, vocabulary, length):
        shape = 4096 if split == "train" else 8, length
        self.tokens = np.random.default_rng(shape).integers(vocabulary, size=shape)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"tokens": self.tokens[index]}


class Llama(nn.Module):
    def __init__(self, vocabulary, width, depth):
        super().__init__()
        config = LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=width * 11 // 4,
            num_hidden_layers=depth,
            num_attention_heads=4,
            num_key_value_heads=2,
            use_cache=False,
        )
        self.llama = LlamaForCausalLM(config)

    def forward(self, batch, knobs):
        return {"loss": self.llama(batch["tokens"], labels=batch["tokens"]).loss}
