"""Finetunes models of the transformers library, or trains them from a configuration."""
