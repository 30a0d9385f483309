"""Turns a config into data, a model, a timeline and a trainer. No other package does so."""
