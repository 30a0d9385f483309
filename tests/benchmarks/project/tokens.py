"""Random text for the transformers."""

import numpy as np


class Tokens:
    def __init__(self, split, vocabulary, length):
        shape = 4096 if split == "train" else 8, length
        self.tokens = np.random.default_rng(shape).integers(vocabulary, size=shape)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"tokens": self.tokens[index]}
