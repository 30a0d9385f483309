"""Implements Infinity, which turns text into an image by predicting ever finer grids of bits.

The paper is Han et al., *Infinity: Scaling Bitwise AutoRegressive Modeling for High-Resolution
Image Synthesis*, arXiv:2412.04431.
"""

from twinstep_zoo.infinity.definition import Infinity
from twinstep_zoo.infinity.tokenizer.definition import BitTokenizer

__all__ = ["BitTokenizer", "Infinity"]
