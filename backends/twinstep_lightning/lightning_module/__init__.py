"""Trains a `LightningModule` as `Trainer.fit` would."""

from torch.utils.data import default_collate

from twinstep_lightning.lightning_module.adapter import ModuleAdapter
from twinstep_lightning.lightning_module.refusals import check_class

__all__ = ["ModuleAdapter", "check_class", "default_collate"]
