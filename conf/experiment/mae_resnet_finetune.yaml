# @package _global_
# Finetunes a pretrained MAE-ResNet as a classifier. Without init_from=RUN, it pretrains first.
#   python -m platform +experiment=mae_resnet_finetune
defaults:
  - override /model: mae_resnet
  - override /dataset: digits
  - override /schedule: warmup_cosine

main_metrics: [eval_nomask/accuracy]
needs:
  pretrained: {experiment: mae_resnet, overrides: [schedule.phases.finetune.length=0]}
init_from: needs://pretrained
init: {skip: [fc]}
model: {mask_ratio: [0.0, 0.0]}
schedule:
  steps: 400
  batch_size: 32
  phases:
    warmup: {freeze: [decoder], knobs: {lambda_cls: 1.0}}
    train: {freeze: [decoder]}
optimizer: {lr: 2e-3, weight_decay: 0.01, clip: 2.0}
log: {every: 10}
