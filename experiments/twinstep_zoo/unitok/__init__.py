"""Implements UniTok, an image tokenizer that reconstructs pictures and matches them with captions.

Ma, Jiang, Wu, Yang, Yu, Yuan, Peng and Qi, *UniTok: A Unified Tokenizer for Visual Generation and
Understanding*, arXiv:2502.20321.
"""

from twinstep_zoo.unitok.definition import UniTok

__all__ = ["UniTok"]
