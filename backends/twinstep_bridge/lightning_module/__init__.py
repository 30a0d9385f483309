"""Trains a `LightningModule` on JAX: its step and its optimizer on the devices, its hooks here."""
