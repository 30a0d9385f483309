"""Implements the tokenizer, a convolutional autoencoder with a multi-scale residual bit code."""
