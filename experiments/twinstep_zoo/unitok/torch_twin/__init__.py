"""Implements UniTok in torch.

Feature maps are (batch, height, width, channel), and tokens are (batch, token, channel).
"""
