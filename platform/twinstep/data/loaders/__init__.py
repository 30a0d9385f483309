"""Trains on datasets, `DataLoader`s and datamodules that were written for torch."""
