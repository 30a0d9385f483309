# @package _global_
# MAE-ResNet on scikit-learn's digits: masked pretraining, then a classifier phase.
#   python -m platform +experiment=mae_resnet
# About a minute on two CPU cores; an eval_nomask/accuracy of 0.981 on held-out digits.
defaults:
  - override /model: mae_resnet
  - override /dataset: digits
  - override /schedule: pretrain_finetune

main_metrics: [eval_nomask/accuracy, eval/recon_loss]
schedule:
  steps: 1200
  batch_size: 32
  phases:
    finetune:
      knobs: {lambda_cls: {to: 0.15, over: 5%}}
optimizer: {lr: 4e-3, weight_decay: 0.01, clip: 2.0, ema: 0.98}
log: {every: 10}
