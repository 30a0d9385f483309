# @package _global_
model:
  _target_: classifier.Classifier
  net: {_target_: classifier.Dense}
  optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.02, weight_decay: 0.01}
  scheduler:
    _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
    _partial_: true
    factor: 0.5
    patience: 0
    threshold: 0.35
dataset: {_target_: classifier.Digits}
schedule: {steps: 4epochs}
log: {every: 1}
