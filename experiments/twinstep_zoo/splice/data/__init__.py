"""Turns a genome and its annotation into labelled windows."""
