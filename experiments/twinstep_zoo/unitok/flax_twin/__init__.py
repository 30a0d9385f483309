"""Implements UniTok in Flax NNX.

Feature maps are (batch, height, width, channel), and tokens are (batch, token, channel).
"""
