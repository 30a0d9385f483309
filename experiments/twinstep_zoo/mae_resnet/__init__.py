"""Implements MAE-ResNet, a convolutional masked autoencoder with a classifier phase.

Deng, Li, Li, Du and He, *Generative Modeling via Drifting*, arXiv:2602.04770.
"""

from twinstep_zoo.mae_resnet.definition import MaeResNet

__all__ = ["MaeResNet"]
