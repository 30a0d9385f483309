"""Turns documents and chats into rows of tokens, for language models."""
