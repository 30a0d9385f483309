"""The tokenizer: a convolutional autoencoder around a multi-scale residual code of bits."""
